"""The DPR op: its reference, checks, autograd Function and back ends."""
