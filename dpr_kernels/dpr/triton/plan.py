"""Everything a kernel is compiled for. Nothing here depends on the batch size or the length."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from dpr_kernels.dpr.operands import Options, left_padding

MIN_TILE = 16  # the shortest axis that tl.dot takes
STRIP = tl.constexpr(4)  # tokens; longer strips load less, and waste more where they do not divide L
# Each tap rounds a half-precision sum. Up to this width that costs less accuracy than eager's own roundings.
_WIDEST_HALF_SUM = 8
_MOST_HELD_SUMS = 32  # registers of each thread
_HALF_TYPES = {"bf16": tl.bfloat16, "fp16": tl.float16}


class Tile(NamedTuple):
    """The extents of one program's work along the axes that it has, and its launch options."""

    tokens: int
    channels: int
    features: int  # along the context axis, or along the window in a folded product
    warps: int = 4
    stages: int = 1
    wgmma: bool = False  # a plain bf16 product, which sm_90 may run on its own instructions


@dataclass(frozen=True, eq=False)  # plans are cached, so Triton may hash them by identity
class Plan:
    channels: int
    context: int
    patterns: int
    branches: int
    widths: tuple[int, ...]
    lefts: tuple[int, ...]
    top_k: int
    history: int
    precision: tl.constexpr  # of the forward projection's operands: "bf16", "fp16", "tf32" or "tf32x3"
    wide_precision: tl.constexpr  # of all other products; never "fp16", whose range they could leave
    operand_dtype: tl.constexpr
    wide_dtype: tl.constexpr
    conv_dtype: tl.constexpr
    x_layout: tl.constexpr  # "contiguous", "packed" (each row is contiguous and aligned) or "strided"
    dy_layout: tl.constexpr

    padded_patterns: int
    padded_context: int
    padded_width: int
    lookback: int  # the most earlier positions that any branch sees
    lookahead: int  # the most later positions that any branch sees
    window: int  # padded_context values for each distinct shift of a tap

    # The packed parameters: their padded sizes, each branch's first row of taps, and offsets in floats.
    packed_channels: int
    packed_context: int
    tap_rows: tuple[int, ...]
    projection_at: int
    packed_floats: int
    pack_across: int  # programs along the channels

    # What the routing kernel holds in registers.
    holds_context: bool  # all of a tile's context, and the sums that have a context axis
    held_channel_blocks: int  # of the basis's gradient: all of them, or none

    # Where each gradient starts in a row of partial sums; that of the basis starts at 0.
    centroids_at: int
    bias_at: int
    tau_at: int
    gamma_at: int
    partials: int

    pack: Tile
    forward: Tile
    routing: Tile
    correlate: Tile
    dx: Tile
    modulated_channels: int
    unfold_features: int

    def strip(self, length: int) -> int:
        return 1 if length == 1 or self.lookback + self.lookahead == 0 else STRIP.value


def _fit(size: int, most: int) -> int:
    return max(MIN_TILE, min(most, triton.next_power_of_2(size)))


def _tiles(
    channels: int,
    context: int,
    patterns: int,
    taps: int,
    window: int,
    precision: str,
    wide: bool,
    half_x: bool,
) -> dict[str, Tile]:
    """Tiles that keep within a thread's 255 registers and the 99 KB of shared memory of the smallest card.

    32-bit operands take more registers than half ones, and element-wise loads more than `wide` ones.
    Only the two plain products are pipelined: elsewhere each row's load would need buffers of its own.
    Four warps share 64 rows of a `wgmma`, so only tiles of 128 rows get eight: Triton would split or
    duplicate a shorter one, and has a record of miscompiling that.
    """
    bf16, few_patterns = precision == "bf16", patterns == MIN_TILE
    fast = bf16 and wide and few_patterns

    if precision not in _HALF_TYPES or not wide:
        forward = Tile(64, 16, _fit(context, 64), warps=4 if few_patterns else 8)
    elif half_x and few_patterns and context <= 64 and taps <= 32:
        forward = Tile(128, _fit(channels, 32), _fit(context, 64))
    else:
        forward = Tile(64, _fit(channels, 32), _fit(context, 128 if few_patterns else 64))

    if not few_patterns:  # several [tokens, K] tiles are live at once, so these are short
        routing = Tile(1024 // patterns, _fit(channels, 32), _fit(context, 64 if bf16 else 16))
    elif fast and half_x and context <= 64 and 128 < channels <= 256:
        routing = Tile(128, 128, _fit(context, 64), warps=8)
    elif fast:
        routing = Tile(64 if context <= 64 else 32, _fit(channels, 64), _fit(context, 128))
    elif precision == "tf32x3":
        routing = Tile(32, _fit(channels, 32), _fit(context, 32))
    else:
        routing = Tile(32, _fit(channels, 64 if wide else 32), _fit(context, 64))

    rows, depth = _fit(window, 128), _fit(window, 32 if bf16 else 16)
    warps, wgmma = 8 if rows == 128 else 4, fast and half_x
    correlate = Tile(32, _fit(channels, 128 if fast else 64), rows, warps, 4 if wgmma else 3, wgmma)
    if few_patterns and precision != "tf32x3":
        dx = Tile(128, _fit(channels, 64), depth, warps=8, stages=4, wgmma=wgmma)
    else:
        dx = Tile(64, _fit(channels, 64 if few_patterns else 32), depth, stages=4)
    return {"forward": forward, "routing": routing, "correlate": correlate, "dx": dx}


@functools.cache
def make_plan(
    channels: int,
    context: int,
    patterns: int,
    widths: tuple[int, ...],
    options: Options,
    precision: str,
    half_x: bool,
    x_layout: str,
    dy_layout: str,
    token_tile: int | None,
) -> Plan:
    lefts = tuple(left_padding(width, options.causal) for width in widths)
    lookahead = max(width - 1 - left for width, left in zip(widths, lefts, strict=True))
    padded_context = triton.cdiv(context, MIN_TILE) * MIN_TILE
    padded_patterns = max(MIN_TILE, triton.next_power_of_2(patterns))
    padded_width = triton.next_power_of_2(max(widths))
    window = (max(lefts) + 1 + lookahead) * padded_context
    centroids_at = patterns * channels
    bias_at = centroids_at + patterns * context

    wide = "strided" not in (x_layout, dy_layout) and channels % 8 == 0
    tiles = _tiles(channels, context, padded_patterns, sum(widths), window, precision, wide, half_x)
    if token_tile:
        tiles = {name: tile._replace(tokens=token_tile) for name, tile in tiles.items()}
    forward, routing = tiles["forward"], tiles["routing"]
    packed_channels = triton.cdiv(channels, forward.channels) * forward.channels
    packed_context = triton.cdiv(context, forward.features) * forward.features
    *tap_rows, all_rows = itertools.accumulate([1 + width for width in widths], initial=0)
    operand_dtype = _HALF_TYPES.get(precision, tl.float32)
    pack = Tile(0, _fit(packed_channels, 128), MIN_TILE)
    channel_blocks = triton.cdiv(channels, routing.channels)
    sums_each = channel_blocks * routing.channels * padded_patterns // (32 * routing.warps)
    return Plan(
        channels=channels,
        context=context,
        patterns=patterns,
        branches=len(widths),
        widths=widths,
        lefts=lefts,
        top_k=options.top_k or patterns,
        history=options.history,
        precision=tl.constexpr(precision),
        wide_precision=tl.constexpr("tf32" if precision == "fp16" else precision),
        operand_dtype=tl.constexpr(operand_dtype),
        wide_dtype=tl.constexpr(tl.bfloat16 if precision == "bf16" else tl.float32),
        conv_dtype=tl.constexpr(operand_dtype if max(widths) <= _WIDEST_HALF_SUM else tl.float32),
        x_layout=tl.constexpr(x_layout),
        dy_layout=tl.constexpr(dy_layout),
        padded_patterns=padded_patterns,
        padded_context=padded_context,
        padded_width=padded_width,
        lookback=max(lefts),
        lookahead=lookahead,
        window=window,
        packed_channels=packed_channels,
        packed_context=packed_context,
        tap_rows=tuple(tap_rows),
        projection_at=all_rows * packed_channels,
        packed_floats=(all_rows + len(widths) * packed_context) * packed_channels,
        pack_across=triton.cdiv(packed_channels, pack.channels),
        holds_context=context <= routing.features,
        held_channel_blocks=channel_blocks if sums_each <= _MOST_HELD_SUMS else 0,
        centroids_at=centroids_at,
        bias_at=bias_at,
        tau_at=bias_at + context,
        gamma_at=bias_at + context + 1,
        partials=triton.cdiv(bias_at + context + 2, MIN_TILE) * MIN_TILE,
        unfold_features=min(_fit(context, 64), 256 // padded_width),  # 4096 sums a program
        modulated_channels=_fit(channels, 2 * forward.channels),
        pack=pack,
        **tiles,
    )
