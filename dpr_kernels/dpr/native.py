"""The limit that both native modules share."""

from dpr_kernels.dpr.operands import Sizes

MAX_BRANCHES = 8  # kMaxBranches in csrc/dpr/problem.h


def refusal(sizes: Sizes) -> str | None:
    if len(sizes.widths) > MAX_BRANCHES:
        return f"it takes at most {MAX_BRANCHES} convolutions"
    return None
