"""The rows in order (`timeline`), their `frequency`, and their `placement` on a grid of one row a step."""
