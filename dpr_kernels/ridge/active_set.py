"""The reference for a dense call, with k = E too large to search: an active-set method in plain PyTorch.

csrc/ridge/active_set.h and convexity.h explain the method and its constants. Here all problems step together,
and each step factors afresh. gram is [N, E, E], in fp64, symmetric, and in order of rising norm.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.ridge.operands import SMALLEST_PIVOT, not_semidefinite

_DENSE_RIDGE = 2.0**-47
_SMALLEST_WEIGHT = 2.0**-23
_SMALLEST_INVERTIBLE = 2.0**-1000
_SINGLE_ROUNDOFF, _DOUBLE_ROUNDOFF = 2.0**-18, 2.0**-44


def solve_dense(gram: Tensor, rhs: Tensor, single: Tensor, scale: Tensor, w: Tensor | None) -> Tensor:
    """The weights, [N, E], unless `w` gives them already, with the derivatives of their support's solution.

    `single` marks the problems whose entries are fp32 numbers, and `scale` is what each was multiplied by.
    """
    if w is None:
        w = torch.ops.dpr_kernels.ridge_active_set(gram.detach(), rhs.detach(), single, scale)
    gram = _add_dense_ridge(gram)
    slope = (gram * w[:, None]).sum(2) - rhs
    # A Newton step from the solution is zero, and has the solution's derivatives of every order.
    change = slope - slope.detach()
    step = _newton_step(gram, w > 0, change[..., None], gram.shape[1])[..., 0]
    return w + step + 0 * change  # the last term lets a NaN reach the gradients of a lone expert


def _add_dense_ridge(gram: Tensor) -> Tensor:
    return gram + torch.diag_embed(_DENSE_RIDGE * gram.diagonal(0, 1, 2))


def _newton_step(gram: Tensor, basis: Tensor, slopes: Tensor, size: int) -> Tensor:
    """For each column of `slopes`, the step that levels it within a basis of at most `size`: [N, E, M]."""
    places = (~basis).byte().argsort(dim=1, stable=True)[:, :size, None]  # the anchor first
    free = basis[..., None].gather(1, places)[:, 1:]
    gram = gram.gather(1, places.expand(-1, -1, gram.shape[2])).gather(2, places.mT.expand(-1, size, -1))
    hessian = (gram[:, 1:, 1:] - gram[:, 1:, :1]) - (gram[:, :1, 1:] - gram[:, :1, :1])
    identity = torch.eye(size - 1, dtype=gram.dtype, device=gram.device)
    hessian = torch.where(free & free.mT, hessian, identity)
    # A basis that was barely definite in the order in which it grew may not be in this one.
    failed = torch.linalg.cholesky_ex(hessian.detach()).info[:, None, None] > 0
    shift = size * _DOUBLE_ROUNDOFF * gram.detach()[:, 1:, 1:].abs() + _SMALLEST_INVERTIBLE
    factor = torch.linalg.cholesky_ex(hessian + torch.where(failed, identity * shift, 0.0)).L
    places = places.expand(-1, -1, slopes.shape[2])
    on_basis = slopes.gather(1, places)
    x = torch.cholesky_solve(torch.where(free, on_basis[:, :1] - on_basis[:, 1:], 0.0), factor)
    return torch.zeros_like(slopes).scatter(1, places, torch.cat([-x.sum(1, keepdim=True), x], 1))


def _check_semidefinite(gram: Tensor, single: Tensor, scale: Tensor) -> None:
    tiny = torch.finfo(torch.float64).tiny
    underflow = torch.where(single, torch.finfo(torch.float32).tiny * scale, tiny * scale).clamp(min=tiny)
    unit = (gram.diagonal(0, 1, 2).abs() + underflow[:, None]).rsqrt()
    correlations = gram * unit[:, None] * unit[..., None]
    sums = 1 + correlations.abs().sum(2)
    slack = torch.where(single[:, None], _SINGLE_ROUNDOFF * sums, _DOUBLE_ROUNDOFF * sums)
    failed = torch.linalg.cholesky_ex(correlations + torch.diag_embed(slack)).info > 0
    refused = (failed | ~sums.isfinite().all(1)).nonzero()
    if len(refused):
        raise not_semidefinite(int(refused[0]), gram.shape[1])


def _step(gram: Tensor, slope: Tensor, w: Tensor, basis: Tensor, entering: Tensor) -> tuple[Tensor, Tensor]:
    """Move towards the minimiser on the basis and at most one entering expert. Return w, and who leaves."""
    anchor = basis & (basis.cumsum(1) == 1)
    enters = entering.any(1, keepdim=True)
    swap = (entering.double() - anchor.double()) * enters
    pull = (gram @ swap[..., None])[..., 0]
    steps = _newton_step(gram, basis, torch.stack([slope, pull], 2), int(basis.sum(1).max()))
    newton, edge = steps[..., 0], swap + steps[..., 1]  # along the edge, the basis stays level
    pivot, descent = (
        (edge * (values - (values * anchor).sum(1, keepdim=True))).sum(1, keepdim=True)
        for values in (pull, -slope)
    )
    norm = (gram.diagonal(0, 1, 2).abs() * swap.abs()).amax(1, keepdim=True)
    flat = enters & (
        pivot <= (_DENSE_RIDGE / 4 * norm).clamp(min=_SMALLEST_INVERTIBLE).maximum(descent.abs())
    )
    newton = newton + edge * torch.where(enters, descent / pivot, 0.0)
    direction = torch.where(flat, torch.where(descent > 0, edge, -edge), newton)
    reach, blocking = torch.where(direction < 0, w / -direction, math.inf).min(1, keepdim=True)
    blocked = flat | (reach <= 1)
    moved = (w + torch.where(blocked, reach, 1.0) * direction).clamp(min=0)
    return moved, torch.zeros_like(basis).scatter(1, blocking, blocked)


def _minimise(gram: Tensor, rhs: Tensor) -> Tensor:
    result, unsolved = torch.empty_like(rhs), torch.arange(len(rhs), device=rhs.device)
    places = torch.arange(rhs.shape[1], device=rhs.device)
    basis = places == (gram.diagonal(0, 1, 2) - 2 * rhs).argmin(1, keepdim=True)
    w, entering, sizes = basis.double(), torch.zeros_like(basis), gram.abs()
    arrived = torch.ones_like(basis[:, :1])  # at the minimiser on the basis
    tolerance = torch.full_like(rhs, SMALLEST_PIVOT)
    least = polished_terms = torch.full_like(rhs[:, :1], math.inf)
    while len(unsolved):
        w = w / w.sum(1, keepdim=True)
        slope, terms = (gram @ w[..., None])[..., 0] - rhs, (sizes @ w[..., None])[..., 0] + rhs.abs()
        level, level_terms, objective = ((w * t).sum(1, keepdim=True) for t in (slope, terms, slope - rhs))
        fall = torch.where(w > 0, (level - slope).abs(), level - slope)
        most, steepest = torch.where(fall > tolerance * (terms + level_terms), fall, 0.0).max(1, keepdim=True)
        chosen, optimal = arrived & (most > 0) & (places == steepest), arrived & (most == 0)
        tolerance = torch.where(chosen & ~(objective < least), 2 * tolerance, tolerance)
        least = torch.where(optimal, math.inf, torch.where(arrived, least.minimum(objective), least))
        entering = entering | (chosen & ~basis)
        done = (optimal & ~(level_terms < polished_terms / 2))[:, 0]
        polished_terms = torch.where(optimal, level_terms, polished_terms)
        result[unsolved[done]] = w[done]

        # An optimal problem spends this turn on pruning, and is polished in the next.
        moved, blocking = _step(gram, slope, w, basis, entering)
        leaving = torch.where(optimal, w < _SMALLEST_WEIGHT, blocking)
        w, arrived = torch.where(optimal, w, moved) * ~leaving, ~optimal & ~blocking.any(1, keepdim=True)
        basis, entering = basis & ~leaving, entering & ~leaving
        joins = arrived | ~basis.any(1, keepdim=True)
        basis, entering = basis | (entering & joins), entering & ~joins
        if done.any():
            unsolved, gram, sizes, rhs = (t[~done] for t in (unsolved, gram, sizes, rhs))
            w, basis, entering, arrived = (t[~done] for t in (w, basis, entering, arrived))
            tolerance, least, polished_terms = (t[~done] for t in (tolerance, least, polished_terms))
    return result


def _active_set(gram: Tensor, rhs: Tensor, single: Tensor, scale: Tensor) -> Tensor:
    finite = gram.isfinite().flatten(1).all(1) & rhs.isfinite().all(1)  # the caller gives the others NaN
    gram, rhs = torch.where(finite[:, None, None], gram, 0.0), torch.where(finite[:, None], rhs, 0.0)
    _check_semidefinite(gram, single, scale)
    return _minimise(_add_dense_ridge(gram).contiguous(), rhs.contiguous()).contiguous()


def _under_vmap(info: Any, axes: tuple[int | None, ...], *tensors: Tensor) -> tuple[Tensor, int]:
    stacked = [
        t.expand(info.batch_size, *t.shape) if axis is None else t.movedim(axis, 0)
        for t, axis in zip(tensors, axes, strict=True)
    ]
    w = torch.ops.dpr_kernels.ridge_active_set(*[t.flatten(0, 1) for t in stacked])
    return w.view(stacked[1].shape), 0


# The number of steps depends on the data, so tracers and transforms must see the loop as one op.
_library = torch.library.Library("dpr_kernels", "FRAGMENT")
_name = _library.define("ridge_active_set(Tensor gram, Tensor rhs, Tensor single, Tensor scale) -> Tensor")
_library.impl(_name, _active_set, "CompositeExplicitAutograd")
torch.library.register_fake(
    f"dpr_kernels::{_name}", lambda _, rhs, *rest: rhs.new_empty(rhs.shape), lib=_library
)
torch.library.register_vmap(f"dpr_kernels::{_name}", _under_vmap, lib=_library)
