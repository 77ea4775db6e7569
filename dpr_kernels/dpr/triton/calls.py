"""The host side of a call: its plan, workspaces, grids and launches."""

import functools
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.tensor_checks import PACK, layout_of
from dpr_kernels.dispatch.torch_compat import tf32_allowed
from dpr_kernels.dpr.operands import Options, Params, Sizes
from dpr_kernels.dpr.triton.backward_kernels import Workspace, correlation_kernel, dx_kernel, routing_kernel
from dpr_kernels.dpr.triton.folded_gradients import FOLD_TILE, UNFOLD_CHANNELS
from dpr_kernels.dpr.triton.forward_kernel import forward_kernel
from dpr_kernels.dpr.triton.plan import Plan, make_plan
from dpr_kernels.dpr.triton.routing_gradients import SUM_COLUMNS
from dpr_kernels.runtime.triton import INTERPRETED, blocks, launcher_for

# Programs that hold partial sums, for each multiprocessor: once or twice as many as can be resident.
_ROUTERS_EACH = 4
_CORRELATORS_EACH = 2
_SHORTEST_SPLIT = 256  # tokens; a shorter one would cost more to add up than to compute
_MOST_PARTIAL_SUMS = 2**24  # 64 MiB of fp32, which only the largest sizes reach
# The interpreter's time goes by the tile, not by the element, so long inputs get long tiles there.
_INTERPRETED_TILE = 4096


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return 1 if device.type == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count


def _source(tensor: Tensor) -> tuple[tuple[Any, ...], str]:
    """x or dy as `load_tokens` takes it, and its layout."""
    layout = layout_of(tensor)
    (sequence, position, channel), unit = tensor.stride(), PACK if layout == "packed" else 1
    return (tensor, sequence // unit, position // unit, channel), layout


def _plan(x: Tensor, count: int, sizes: Sizes, causal: bool, x_layout: str, dy_layout: str) -> Plan:
    if x.dtype is torch.float32:
        precision = "tf32" if tf32_allowed() else "tf32x3"
    else:
        # TF32 has fp16's digits and fp32's range, so no intermediate overflows or underflows.
        precision = "bf16" if x.dtype is torch.bfloat16 else "tf32"
    token_tile = _INTERPRETED_TILE if INTERPRETED and count > _INTERPRETED_TILE else None
    return make_plan(*sizes[1:], causal, precision, x_layout, dy_layout, token_tile)


def _as_argument(params: Params) -> Params:
    """Triton takes tuples but not lists."""
    weights = tuple(params.conv_weights)
    return Params(weights, tuple(params.conv_biases) or (None,) * len(weights), *params[2:])


def forward(
    x: Tensor,
    mask: Tensor | None,
    params: Params[Tensor],
    sizes: Sizes,
    options: Options,
    y: Tensor,
    routing: Tensor | None,
    preact: Tensor | None,
) -> None:
    count = x.shape[0] * sizes.length
    source, layout = _source(x)
    plan = _plan(x, count, sizes, options.causal, layout, "contiguous")
    params = _as_argument(params)
    launch = launcher_for(plan, x, y, routing, preact, *params.flat())
    arguments = (*source, params, y, routing, preact, count, sizes.length, plan)
    with torch.cuda.device_of(x):
        launch(forward_kernel, blocks(count, plan.forward.tokens), plan.forward, *arguments)


def _any(*gradients: Tensor | None) -> bool:
    return any(gradient is not None for gradient in gradients)


def _sharers(tiles: int, resident: int, sums_each: int) -> int:
    """How many ways to share out the tokens, where each share keeps its own partial sums."""
    return max(1, min(tiles, resident, _MOST_PARTIAL_SUMS // sums_each))


def backward(
    x: Tensor,
    mask: Tensor | None,
    params: Params[Tensor],
    sizes: Sizes,
    options: Options,
    preact: Tensor,
    dy: Tensor,
    drouting: Tensor | None,
    dx: Tensor | None,
    grads: Params[Tensor | None],
) -> None:
    length, d = sizes.length, sizes.channels
    count = x.shape[0] * length
    (x_source, x_layout), (dy_source, dy_layout) = _source(x), _source(dy)
    plan = _plan(x, count, sizes, options.causal, x_layout, dy_layout)

    needs_dx = dx is not None
    needs_correlation = _any(grads.proj_weight, *grads.conv_weights)
    needs_dbias = _any(grads.proj_bias, *grads.conv_biases, grads.proj_weight if params.conv_biases else None)
    needs_sums = needs_dbias or _any(grads.centroids, grads.basis, grads.tau, grads.gamma)
    needs_unfold = needs_correlation or _any(*grads.conv_biases)

    processors = _multiprocessors(x.device)
    routers = _sharers(blocks(count, plan.routing.tokens), _ROUTERS_EACH * processors, plan.partials)
    correlation_tiles = blocks(plan.window, plan.correlate.features) * blocks(d, plan.correlate.channels)
    resident_splits = _CORRELATORS_EACH * processors // correlation_tiles
    splits = _sharers(count // _SHORTEST_SPLIT, resident_splits, plan.window * d)
    dx_tiles = blocks(count, plan.dx.tokens) * blocks(d, plan.dx.channels)

    operands = x if x.dtype is torch.bfloat16 else preact  # for its dtype
    work = Workspace(
        partials=preact.new_empty(routers * plan.partials),
        pi=preact.new_empty(count * plan.patterns) if needs_dx else None,
        dpreact=operands.new_empty(count * plan.padded_context) if needs_dx or needs_correlation else None,
        folded=operands.new_empty(d * plan.window) if needs_dx else None,
        dbias=preact.new_empty(plan.context) if needs_dbias else None,
        correlation=preact.new_empty(splits * plan.window * d) if needs_correlation else None,
    )
    params, grads = _as_argument(params), _as_argument(grads)
    launch = launcher_for(plan, x, dy, preact, drouting, dx, *params.flat(), *grads.flat())

    with torch.cuda.device_of(x):
        side = needs_dx * (plan.window // plan.padded_context) * blocks(d, FOLD_TILE.value)
        arguments = (*x_source, *dy_source, preact, drouting, params, grads, work, count, length, side, plan)
        launch(routing_kernel, side + routers, plan.routing, *arguments)

        side = needs_sums * blocks(plan.partials, SUM_COLUMNS.value)
        if programs := side + needs_correlation * splits * correlation_tiles:
            arguments = (*x_source, grads, work, count, length, routers, splits, side, plan)
            launch(correlation_kernel, programs, plan.correlate, *arguments)

        side = needs_unfold * plan.branches * blocks(d, UNFOLD_CHANNELS.value)
        if programs := side + needs_dx * dx_tiles:
            arguments = (*dy_source, params, grads, dx, work, count, length, splits, side, plan)
            launch(dx_kernel, programs, plan.dx, *arguments)
