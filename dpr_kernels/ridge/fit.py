"""The sparse ridge solve from the experts' own values, for those who have no Gram matrix yet."""

import math

import torch
from torch import Tensor

from dpr_kernels.dispatch.tensor_checks import check_tensor, wrong_shape
from dpr_kernels.dispatch.torch_compat import is_tracing, without_modes
from dpr_kernels.ridge.api import sparse_ridge_solve
from dpr_kernels.ridge.checks import broadcast, check_k, check_sizes

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ELEMENTS_AT_ONCE = 2**20  # of errors in fp64: 8 MiB


def sparse_ridge_fit(
    experts: Tensor,
    target: Tensor,
    k: int,
    ridge: Tensor | float = 0.0,
    backend: str = "auto",
    sample_weight: Tensor | None = None,
) -> Tensor:
    """Find the mixture of at most k experts that is closest to a target, exactly, for a batch of problems.

        minimise    sum(sample_weight * (w @ experts - target) ** 2) + ridge * sum(w ** 2)
        subject to  w >= 0,  sum(w) = 1,  at most k non-zeros

    The data need no centring or scaling, and neither autocast nor TF32 changes the result. A problem that
    holds a NaN or an inf gives NaN. Gradients are those of the solution on its support.
    Each expert's difference from the target is kept in fp64 for the backward pass. Its square must fit in
    fp64, so those differences should lie between 1e-150 and 1e150.

    Args:
        experts: [..., E, T], of any floating dtype from fp16 to fp64.
        target: [..., T], likewise.
        k: the most non-zeros, within the limits of `sparse_ridge_solve`. Any k >= E will do.
        ridge: a number, or an fp32 or fp64 tensor [...]. The batch axes of all the tensors broadcast.
        backend: as for `sparse_ridge_solve`.
        sample_weight: [..., T], floating or bool. A step of weight 0 counts for nothing, in every gradient
            too, even if it holds NaN. A negative weight gives NaN for its problem.

    Returns:
        w, [..., E], of experts' dtype.
    """
    batch = without_modes(_check, experts, target, sample_weight, k)
    first, *rest = _pieces(experts, target, sample_weight, batch)
    gram = _gram_of_errors(*first)
    for piece in rest:
        gram = gram + _gram_of_errors(*piece)
    return sparse_ridge_solve(gram, gram.new_zeros(gram.shape[:-1]), k, ridge, backend).to(experts.dtype)


def _gram_of_errors(experts: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """As the weights sum to 1, a mixture's error is the mixture of these, in which a common mean has gone."""
    errors = experts - target.double()[..., None, :]  # autocast and TF32 leave fp64 alone
    if weight is None:
        return errors @ errors.mT
    weight = weight.double()[..., None, :]
    errors = errors.where(weight != 0, 0.0)  # before any product, as 0 * NaN is NaN
    return (errors * weight.masked_fill(weight < 0, torch.nan)) @ errors.mT


def _check(experts: Tensor, target: Tensor, weight: Tensor | None, k: int) -> torch.Size:
    """Raise unless the arguments are valid, and return the shape of their batch."""
    shape = check_tensor("experts", experts, _FLOATS, None)
    if len(shape) < 2 or shape[-2] == 0:
        raise wrong_shape("experts", shape, "[..., E, T] with E >= 1")
    batch = _check_steps("target", target, _FLOATS, experts, shape[:-2])
    if weight is not None:
        batch = _check_steps("sample_weight", weight, (*_FLOATS, torch.bool), experts, batch)
    if not torch.compiler.is_compiling():  # the solver checks again; this is before the long product
        check_sizes("experts", int(shape[-2]), check_k(k))
    return batch


def _check_steps(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], experts: Tensor, batch: torch.Size
) -> torch.Size:
    """Check a tensor with one value a step, and return `batch` broadcast with its own."""
    shape = check_tensor(name, tensor, dtypes, experts.device)
    if not shape or shape[-1] != experts.shape[-1]:
        raise wrong_shape(name, shape, f"[..., T] = [..., {experts.shape[-1]}]")
    return broadcast(name, shape[:-1], batch)


def _pieces(
    experts: Tensor, target: Tensor, weight: Tensor | None, batch: torch.Size
) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """Cut along T, so that the errors stay in cache. A traced graph serves any T, and so cannot."""
    if torch.compiler.is_compiling() or is_tracing():
        return [(experts, target, weight)]
    count = experts.shape[-2]
    steps = max(4 * count, 256, _ELEMENTS_AT_ONCE // max(1, math.prod(batch) * count))
    targets = target.split(steps, -1)
    weights = [None] * len(targets) if weight is None else weight.split(steps, -1)
    return list(zip(experts.split(steps, -1), targets, weights, strict=True))
