"""Everything a kernel is compiled for. Nothing here depends on the batch size or the length."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from dpr_kernels.dpr.operands import left_padding

MIN_TILE = 16  # the shortest axis that tl.dot takes


class Tile(NamedTuple):
    """The extents of one program's work along the axes that it has, and its launch options."""

    tokens: int
    channels: int
    features: int  # along the context axis, or along the window in a folded product
    warps: int
    stages: int
    wgmma: bool = False  # a plain bf16 product, which sm_90 may run on its own instructions


@dataclass(frozen=True, eq=False)  # plans are cached, so Triton may hash them by identity
class Plan:
    channels: int
    context: int
    patterns: int
    branches: int
    widths: tuple[int, ...]
    lefts: tuple[int, ...]
    precision: tl.constexpr  # of the large products' operands: "bf16", "tf32" or "tf32x3"
    x_layout: tl.constexpr  # "contiguous", "packed" (each row is contiguous and aligned) or "strided"
    dy_layout: tl.constexpr

    padded_patterns: int
    padded_context: int
    padded_width: int
    lookahead: int  # the most later positions that any branch sees
    window: int  # padded_context values for each distinct shift of a tap

    # Where each gradient starts in a row of partial sums; that of the basis starts at 0.
    centroids_at: int
    bias_at: int
    tau_at: int
    gamma_at: int
    partials: int

    forward: Tile
    routing: Tile
    correlate: Tile
    dx: Tile
    unfold_features: int


def _fit(size: int, most: int) -> int:
    return max(MIN_TILE, min(most, triton.next_power_of_2(size)))


def _tiles(
    channels: int, context: int, patterns: int, window: int, bf16: bool, wide: bool
) -> dict[str, Tile]:
    """Tiles that keep within a thread's 255 registers and the 99 KB of shared memory of the smallest card.

    32-bit operands take more registers than `bf16`, and element-wise loads more than `wide` ones.
    Only the two plain products are pipelined: elsewhere each tap's load would need buffers of its own.
    Four warps share 64 rows of a `wgmma`, so only tiles of 128 rows get eight: Triton would split or
    duplicate a shorter one, and has a record of miscompiling that.
    """
    rows, depth = _fit(window, 128), _fit(window, 32 if bf16 else 16)
    warps = 8 if rows == 128 else 4
    if patterns > MIN_TILE:  # several [tokens, K] tiles are live at once, so these are short
        return {
            "forward": Tile(32, 16, _fit(context, 64), warps=8, stages=1),
            "routing": Tile(1024 // patterns, _fit(channels, 32), 16, warps=4, stages=1),
            "correlate": Tile(32, _fit(channels, 64), rows, warps, stages=3),
            "dx": Tile(64, _fit(channels, 32), depth, warps=4, stages=4),
        }
    if bf16 and wide:
        return {
            "forward": Tile(64, _fit(channels, 32), _fit(context, 64), warps=4, stages=1),
            "routing": Tile(64, _fit(channels, 128), _fit(context, 32), warps=4, stages=1),
            "correlate": Tile(32, _fit(channels, 128), rows, warps, stages=4, wgmma=True),
            "dx": Tile(128, _fit(channels, 64), depth, warps=8, stages=4, wgmma=True),
        }
    return {
        "forward": Tile(64, 16, _fit(context, 64), warps=4, stages=1),
        "routing": Tile(64, _fit(channels, 32), _fit(context, 32), warps=4, stages=1),
        "correlate": Tile(32, _fit(channels, 64), rows, warps, stages=3),
        "dx": Tile(128, _fit(channels, 64), depth, warps=8, stages=4),
    }


@functools.cache
def make_plan(
    channels: int,
    context: int,
    patterns: int,
    widths: tuple[int, ...],
    causal: bool,
    precision: str,
    x_layout: str,
    dy_layout: str,
    token_tile: int | None,
) -> Plan:
    lefts = tuple(left_padding(width, causal) for width in widths)
    lookahead = max(width - 1 - left for width, left in zip(widths, lefts, strict=True))
    padded_context = triton.cdiv(context, MIN_TILE) * MIN_TILE
    padded_patterns = max(MIN_TILE, triton.next_power_of_2(patterns))
    padded_width = triton.next_power_of_2(max(widths))
    window = (max(lefts) + 1 + lookahead) * padded_context
    centroids_at = patterns * channels
    bias_at = centroids_at + patterns * context

    wide = "strided" not in (x_layout, dy_layout) and channels % 8 == 0
    tiles = _tiles(channels, context, padded_patterns, window, precision == "bf16", wide)
    if token_tile:
        tiles = {name: tile._replace(tokens=token_tile) for name, tile in tiles.items()}
    return Plan(
        channels=channels,
        context=context,
        patterns=patterns,
        branches=len(widths),
        widths=widths,
        lefts=lefts,
        precision=tl.constexpr(precision),
        x_layout=tl.constexpr(x_layout),
        dy_layout=tl.constexpr(dy_layout),
        padded_patterns=padded_patterns,
        padded_context=padded_context,
        padded_width=padded_width,
        lookahead=lookahead,
        window=window,
        centroids_at=centroids_at,
        bias_at=bias_at,
        tau_at=bias_at + context,
        gamma_at=bias_at + context + 1,
        partials=triton.cdiv(bias_at + context + 2, MIN_TILE) * MIN_TILE,
        unfold_features=min(_fit(context, 64), 256 // padded_width),  # 4096 sums a program
        **tiles,
    )
