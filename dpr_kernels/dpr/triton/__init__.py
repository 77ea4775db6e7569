"""The `triton` back end: two launches forward and at most three backward. See docs/triton.md."""

from dpr_kernels.dpr.triton.calls import backward, forward
from dpr_kernels.dpr.triton.limits import refusal

__all__ = ["backward", "forward", "refusal"]
