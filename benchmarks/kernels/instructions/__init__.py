"""Counts the warp instructions that the GPU kernels spend on a token, from their sm_90 code. Needs no GPU."""

# DPRNet on Traffic, in bf16 with fp32 parameters.
SEQUENCES, LENGTH, CHANNELS = 27584, 12, 256
WIDTHS, CONTEXT, PATTERNS = (3, 7), 64, 8
TOKENS = SEQUENCES * LENGTH
MULTIPROCESSORS = 132  # an H100's
