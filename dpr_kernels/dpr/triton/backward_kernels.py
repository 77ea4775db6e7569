"""The three launches of the backward pass.

Each has a main job over the tokens, and gives its first programs a side job on the parameters, which would
otherwise cost a launch of its own. A job needs only what earlier launches wrote.

    launch              main job          side job
    routing_kernel      route_backward    fold
    correlation_kernel  correlate         sum_partials
    dx_kernel           input_gradient    unfold
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dpr_kernels.dpr.triton.folded_gradients import correlate, fold, input_gradient, unfold
from dpr_kernels.dpr.triton.routing_gradients import route_backward, sum_partials

_X_STRIDES = ["x_sequence", "x_position", "x_channel"]
_DY_STRIDES = ["dy_sequence", "dy_position", "dy_channel"]


class Workspace(NamedTuple):
    """What one launch leaves for a later one. None marks what no wanted gradient needs."""

    partials: Tensor  # [routers, plan.partials]
    pi: Tensor | None  # [T, K]
    dpreact: Tensor | None  # [T, padded_context], rounded
    folded: Tensor | None  # [d, window], rounded
    dbias: Tensor | None  # [d_c], the gradient of proj_bias in fp32
    correlation: Tensor | None  # [splits, window, d]


@triton.jit(do_not_specialize=[*_X_STRIDES, *_DY_STRIDES, "count", "length"])
def routing_kernel(
    x_data: tl.tensor,
    x_sequence: tl.int64,
    x_position: tl.int64,
    x_channel: tl.int64,
    dy_data: tl.tensor,
    dy_sequence: tl.int64,
    dy_position: tl.int64,
    dy_channel: tl.int64,
    mask: tl.tensor,
    saved: tl.tensor,
    drouting: tl.tensor,
    parameters: tl.tuple,
    grads: tl.tuple,
    work: tl.tuple,
    count: tl.int32,
    length: tl.int32,
    side: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program >= side:
        x = (x_data, x_sequence, x_position, x_channel, length)
        dy = (dy_data, dy_sequence, dy_position, dy_channel, length)
        routers = tl.num_programs(0) - side
        route_backward(
            program - side, routers, x, dy, mask, saved, drouting, parameters, grads, work, count, plan
        )
    elif side > 0:
        fold(program, parameters, work.folded, plan)


@triton.jit(do_not_specialize=[*_X_STRIDES, "count", "length", "routers", "splits"])
def correlation_kernel(
    x_data: tl.tensor,
    x_sequence: tl.int64,
    x_position: tl.int64,
    x_channel: tl.int64,
    mask: tl.tensor,
    grads: tl.tuple,
    work: tl.tuple,
    count: tl.int32,
    length: tl.int32,
    routers: tl.int32,
    splits: tl.int32,
    side: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < side:
        sum_partials(program, routers, grads, work, plan)
    elif work.correlation is not None:
        x = (x_data, x_sequence, x_position, x_channel, length)
        correlate(program - side, splits, x, mask, work, count, length, plan)


@triton.jit(do_not_specialize=[*_DY_STRIDES, "count", "length", "splits"])
def dx_kernel(
    dy_data: tl.tensor,
    dy_sequence: tl.int64,
    dy_position: tl.int64,
    dy_channel: tl.int64,
    mask: tl.tensor,
    parameters: tl.tuple,
    grads: tl.tuple,
    dx: tl.tensor,
    work: tl.tuple,
    count: tl.int32,
    length: tl.int32,
    splits: tl.int32,
    side: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < side:
        for branch in tl.static_range(tl.constexpr(plan.branches)):
            if program % plan.branches == branch:
                unfold(program // plan.branches, branch, splits, parameters, grads, work, plan)
    elif dx is not None:
        dy = (dy_data, dy_sequence, dy_position, dy_channel, length)
        input_gradient(program - side, dy, mask, parameters, dx, work, count, length, plan)
