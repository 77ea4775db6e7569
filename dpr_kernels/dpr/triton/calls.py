"""The host side of a call: its plan, workspaces, grids and launches."""

import functools
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch import self_check
from dpr_kernels.dispatch.tensor_checks import PACK, layout_of
from dpr_kernels.dispatch.torch_compat import tf32_allowed
from dpr_kernels.dpr.operands import Flat, Options, Params, Sizes, unflatten
from dpr_kernels.dpr.triton import limits
from dpr_kernels.dpr.triton.backward_kernels import Workspace, correlation_kernel, dx_kernel, routing_kernel
from dpr_kernels.dpr.triton.folded_gradients import FOLD_TILE, UNFOLD_CHANNELS
from dpr_kernels.dpr.triton.forward_kernel import forward_kernel
from dpr_kernels.dpr.triton.packing import pack_kernel
from dpr_kernels.dpr.triton.plan import Plan, make_plan
from dpr_kernels.dpr.triton.routing_gradients import SUM_COLUMNS
from dpr_kernels.runtime.triton import INTERPRETED, blocks, launcher_for

# What holds partial sums, for each multiprocessor: once or twice as much as can be resident.
_ROUTING_WARPS_EACH = 16
_CORRELATORS_EACH = 2
_SHORTEST_SPLIT = 256  # tokens; a shorter one would cost more to add up than to compute
_MOST_PARTIAL_SUMS = 2**24  # 64 MiB of fp32, which only the largest sizes reach
# The interpreter's time goes by the tile, not by the element, so long inputs get long tiles there.
_INTERPRETED_TILE = 4096
_HALF_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return 1 if device.type == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count


def _source(tensor: Tensor) -> tuple[tuple[Any, ...], str]:
    """x or dy as `load_tokens` takes it, and its layout."""
    layout = "strided" if tensor.data_ptr() % 16 else layout_of(tensor)  # either way, one element a load
    (sequence, position, channel), unit = tensor.stride(), PACK if layout == "packed" else 1
    return (tensor, sequence // unit, position // unit, channel), layout


def _plan(x: Tensor, sizes: Sizes, options: Options, x_layout: str, dy_layout: str) -> Plan:
    dtype = options.autocast or x.dtype
    if dtype is torch.bfloat16 and not limits.MULTIPLIES_BF16:
        dtype = x.dtype
    precision = _HALF_PRECISIONS.get(dtype) or ("tf32" if tf32_allowed() else "tf32x3")
    token_tile = _INTERPRETED_TILE if INTERPRETED and x.shape[0] * sizes.length > _INTERPRETED_TILE else None
    return make_plan(*sizes[1:], options, precision, x.itemsize == 2, x_layout, dy_layout, token_tile)


def _as_argument(flat: Flat, branches: int) -> Params:
    """Triton takes tuples but not lists."""
    weights, biases, *rest = unflatten(tuple(flat), branches)
    return Params(weights, biases or (None,) * branches, *rest)


def forward(
    x: Tensor,
    mask: Tensor | None,
    flat_params: Flat,
    sizes: Sizes,
    options: Options,
    y: Tensor,
    routing: Tensor | None,
    preact: Tensor | None,
) -> None:
    source, layout = _source(x)
    plan = _plan(x, sizes, options, layout, "contiguous")
    params = _as_argument(flat_params, options.branches)
    packed = x.new_empty(plan.packed_floats, dtype=torch.float32)
    launch = launcher_for(plan, x, mask, y, routing, preact, *params.flat())
    strip = plan.strip(sizes.length)
    programs = blocks(x.shape[0] * blocks(sizes.length, strip), plan.forward.tokens // strip)
    arguments = (*source, mask, params, packed, y, routing, preact, x.shape[0], sizes.length, plan)
    with torch.cuda.device_of(x):
        packers = plan.pack_across * plan.packed_context // plan.pack.features
        launch(pack_kernel, packers, plan.pack, params, packed, plan)
        launch(forward_kernel, programs, plan.forward, *arguments)


def _any(*tensors: Tensor | None) -> bool:
    return any(tensor is not None for tensor in tensors)


def _sharers(tiles: int, resident: int, sums_each: int) -> int:
    """How many ways to share out the tokens, where each share keeps its own partial sums."""
    return max(1, min(tiles, resident, _MOST_PARTIAL_SUMS // sums_each))


def backward(
    x: Tensor,
    mask: Tensor | None,
    flat_params: Flat,
    sizes: Sizes,
    options: Options,
    preact: Tensor,
    dy: Tensor,
    drouting: Tensor | None,
    dx: Tensor | None,
    flat_grads: Flat,
) -> None:
    length, d = sizes.length, sizes.channels
    count = x.shape[0] * length
    (x_source, x_layout), (dy_source, dy_layout) = _source(x), _source(dy)
    plan = _plan(x, sizes, options, x_layout, dy_layout)

    params, grads = _as_argument(flat_params, options.branches), _as_argument(flat_grads, options.branches)
    needs_dx = dx is not None
    needs_correlation = _any(grads.proj_weight, *grads.conv_weights)
    has_conv_biases = _any(*params.conv_biases)
    needs_dbias = _any(grads.proj_bias, *grads.conv_biases, grads.proj_weight if has_conv_biases else None)
    needs_sums = needs_dbias or _any(grads.centroids, grads.basis, grads.tau, grads.gamma)
    needs_unfold = needs_correlation or _any(*grads.conv_biases)

    processors = _multiprocessors(x.device)
    resident_routers = (
        _ROUTING_WARPS_EACH // plan.routing.warps * (1 if self_check.is_running() else processors)
    )
    routers = _sharers(blocks(count, plan.routing.tokens), resident_routers, plan.partials)
    correlation_tiles = blocks(plan.window, plan.correlate.features) * blocks(d, plan.correlate.channels)
    resident_splits = _CORRELATORS_EACH * processors // correlation_tiles
    splits = _sharers(count // _SHORTEST_SPLIT, resident_splits, plan.window * d)
    dx_tiles = blocks(count, plan.dx.tokens) * blocks(d, plan.dx.channels)

    operands = torch.bfloat16 if plan.precision == "bf16" else torch.float32
    work = Workspace(
        partials=preact.new_empty(routers * plan.partials),
        pi=preact.new_empty(count * plan.patterns) if needs_dx else None,
        dpreact=x.new_empty(count * plan.padded_context, dtype=operands)
        if needs_dx or needs_correlation
        else None,
        folded=x.new_empty(d * plan.window, dtype=operands) if needs_dx else None,
        dbias=preact.new_empty(plan.context) if needs_dbias else None,
        correlation=preact.new_empty(splits * plan.window * d) if needs_correlation else None,
    )
    launch = launcher_for(plan, x, dy, mask, preact, drouting, dx, *params.flat(), *grads.flat())

    with torch.cuda.device_of(x):
        side = needs_dx * (plan.window // plan.padded_context) * blocks(d, FOLD_TILE.value)
        arguments = (
            *x_source,
            *dy_source,
            mask,
            preact,
            drouting,
            params,
            grads,
            work,
            count,
            length,
            side,
            plan,
        )
        launch(routing_kernel, side + routers, plan.routing, *arguments)

        side = needs_sums * blocks(plan.partials, SUM_COLUMNS.value)
        if programs := side + needs_correlation * splits * correlation_tiles:
            arguments = (*x_source, mask, grads, work, count, length, routers, splits, side, plan)
            launch(correlation_kernel, programs, plan.correlate, *arguments)

        side = needs_unfold * plan.branches * blocks(d, UNFOLD_CHANNELS.value)
        if programs := side + needs_dx * dx_tiles:
            arguments = (*dy_source, mask, params, grads, dx, work, count, length, splits, side, plan)
            launch(dx_kernel, programs, plan.dx, *arguments)
