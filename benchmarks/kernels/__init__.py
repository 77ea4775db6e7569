"""How fast the kernels are, and whether they are right on a GPU."""
