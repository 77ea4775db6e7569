"""Which calls the Triton kernels take."""

import torch
from torch import Tensor

from dpr_kernels.dpr.operands import Sizes
from dpr_kernels.runtime.triton import INTERPRETED, device_refusal

# These three keep offsets into parameters and workspaces within 32 bits.
MAX_CHANNELS = 4096
MAX_CONTEXT = 1024
MAX_WIDTH = 32
MAX_PATTERNS = 64  # a token's logits stay in registers
MAX_BRANCHES = 4  # each is unrolled
MAX_TOKENS = 2**31 - 2**16  # a token's index has 32 bits, also in the last tile; its address has 64
MULTIPLIES_BF16 = not INTERPRETED  # the interpreter takes its bits for an integer


def refusal(x: Tensor, sizes: Sizes) -> str | None:
    if not MULTIPLIES_BF16 and x.dtype is torch.bfloat16:
        return "x has dtype torch.bfloat16, which Triton's interpreter multiplies wrongly"
    for name, size, most in (
        ("d", sizes.channels, MAX_CHANNELS),
        ("d_c", sizes.context, MAX_CONTEXT),
        ("K", sizes.patterns, MAX_PATTERNS),
        ("the number of convolutions", len(sizes.widths), MAX_BRANCHES),
        *(("a convolution's width", width, MAX_WIDTH) for width in sizes.widths),
        ("the number of tokens", x.numel() // sizes.channels, MAX_TOKENS),
    ):
        if size > most:
            return f"{name} is {size}, but should be at most {most}"
    return device_refusal(x.device)
