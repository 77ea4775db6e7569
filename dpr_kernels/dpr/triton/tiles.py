"""Loads, stores and products of tiles. Whatever lies outside a tensor reads as zero."""

import triton
import triton.language as tl

from dpr_kernels.dispatch import tensor_checks

PACK = tl.constexpr(tensor_checks.PACK)


@triton.jit
def load_vector(vector: tl.tensor, index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.load(vector + index, index < size, 0.0).to(tl.float32)


@triton.jit
def load_rows(
    matrix: tl.tensor, rows: tl.tensor, wanted: tl.tensor, columns: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """Of a matrix with a row for each token."""
    pointers = matrix + rows.to(tl.int64)[:, None] * width + columns[None, :]
    return tl.load(pointers, wanted[:, None] & (columns < width)[None, :], 0.0).to(tl.float32)


@triton.jit
def store_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    values: tl.tensor,
) -> None:
    pointers = matrix + rows.to(tl.int64)[:, None] * width + columns[None, :]
    tl.store(pointers, values, wanted[:, None] & (columns < width)[None, :])


@triton.jit
def load_matrix(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """Of a matrix whose offsets fit in 32 bits."""
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def is_real(mask: tl.tensor, rows: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Which rows of x exist and are not padding."""
    if mask is not None:
        exists = tl.load(mask + rows, exists, 0) != 0
    return exists


@triton.jit
def load_tokens(
    source: tl.tuple,
    tokens: tl.tensor,
    shift: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    width: tl.constexpr,
    layout: tl.constexpr,
) -> tl.tensor:
    """x or dy, `shift` positions on from `tokens`. `source` is its address, three strides and length."""
    data, sequence_stride, position_stride, channel_stride, length = source
    if layout == "contiguous":
        # Every tap is then a constant offset from one address.
        pointers = data + tokens.to(tl.int64)[:, None] * width + channels[None, :] + shift * width
    else:
        rows = (tokens // length).to(tl.int64) * sequence_stride
        rows += (tokens % length + shift).to(tl.int64) * position_stride
        if layout == "packed":
            # The strides count packs, which proves the alignment without specialising on their values.
            pointers = data + rows[:, None] * PACK + channels[None, :]
        else:
            pointers = data + rows[:, None] + channels.to(tl.int64)[None, :] * channel_stride
    return tl.load(pointers, wanted[:, None] & (channels < width)[None, :], 0.0)


@triton.jit
def load_tap(
    params: tl.tuple, branch: tl.constexpr, tap: tl.tensor, channels: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """One tap of one branch's convolution, as a row."""
    pointers = params.conv_weights[branch] + channels * plan.widths[branch] + tap
    return tl.load(pointers, channels < plan.channels, 0.0).to(tl.float32)[None, :]


@triton.jit
def projection_tile(
    branch: tl.constexpr, features: tl.tensor, channels: tl.tensor, plan: tl.constexpr
) -> tl.tuple:
    """The offsets and mask of a tile of one branch's columns of proj_weight."""
    offsets = (features[:, None] * plan.branches + branch) * plan.channels + channels[None, :]
    return offsets, (features < plan.context)[:, None] & (channels < plan.channels)[None, :]


@triton.jit
def rounded(values: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """`values` as an operand of `dot`."""
    if precision == "bf16":
        operand = values.to(tl.bfloat16)
    elif precision == "fp16":
        operand = values.to(tl.float16)
    elif precision == "tf32" and values.dtype == tl.float32:
        # Tensor cores truncate to TF32, which would bias every sum: add half a last place first.
        # That is done in floating point, as an integer carry would turn a NaN into zero.
        leading = (values.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
        bits = (values + leading * (1.0 / 2048)).to(tl.int32, bitcast=True)
        operand = (bits & -(1 << 13)).to(tl.float32, bitcast=True)
    else:
        operand = values.to(tl.float32)
    return operand


@triton.jit
def pinned(tile: tl.tensor) -> tl.tensor:
    """`tile` itself, computed before it moves into the layout of a `dot`'s operand.

    Left alone, the compiler makes that move at the loads instead, which sends every tap of a convolution
    through shared memory. It does not look past a reduction, and one over a single element is free.
    """
    return tl.sum(tl.reshape(tile, tile.shape + (1,)), -1)  # noqa: RUF005


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """total + a @ b on tensor cores, summed in fp32, for operands that are already `rounded`."""
    return tl.dot(a, b, total, input_precision="tf32x3" if precision == "tf32x3" else "tf32")


@triton.jit
def long_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """`dot`, for a sum over all the tokens."""
    if precision == "tf32":
        # Tensor cores truncate their running sum, so a long one shrinks. bf16 is too coarse to show
        # that, and tf32x3 adds outside them already. A plain + would be folded back into the dot.
        total = tl.fma(dot(a, b, None, precision), 1.0, total)
    else:
        total = dot(a, b, total, precision)
    return total
