"""The sparse ridge solve from the experts' own values, for those who have no Gram matrix yet."""

import math

import torch
from torch import Tensor

from dpr_kernels.dispatch.tensor_checks import check_tensor, wrong_shape
from dpr_kernels.dispatch.torch_compat import without_modes
from dpr_kernels.ridge.api import sparse_ridge_solve
from dpr_kernels.ridge.checks import broadcast, check_k, check_sizes

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ELEMENTS_AT_ONCE = 2**20  # of errors in fp64: 8 MiB


def sparse_ridge_fit(
    experts: Tensor, target: Tensor, k: int, ridge: Tensor | float = 0.0, backend: str = "auto"
) -> Tensor:
    """Find the mixture of at most k experts that is closest to a target, exactly, for a batch of problems.

        minimise    sum((w @ experts - target) ** 2) + ridge * sum(w ** 2)
        subject to  w >= 0,  sum(w) = 1,  at most k non-zeros

    The data need no centring or scaling, and neither autocast nor TF32 changes the result. A problem that
    holds a NaN or an inf gives NaN. Gradients are those of the solution on its support.
    Each expert's difference from the target is kept in fp64 for the backward pass. Its square must fit in
    fp64, so those differences should lie between 1e-150 and 1e150.

    Args:
        experts: [..., E, T], of any floating dtype from fp16 to fp64.
        target: [..., T], likewise.
        k: the most non-zeros, within the limits of `sparse_ridge_solve`. Any k >= E will do.
        ridge: a number, or an fp32 or fp64 tensor [...]. The batch axes of all three broadcast.
        backend: as for `sparse_ridge_solve`.

    Returns:
        w, [..., E], of experts' dtype.
    """
    batch = without_modes(_check, experts, target, k)
    first, *rest = _pieces(experts, target, batch)
    gram = _gram_of_errors(*first)
    for piece in rest:
        gram = gram + _gram_of_errors(*piece)
    return sparse_ridge_solve(gram, gram.new_zeros(gram.shape[:-1]), k, ridge, backend).to(experts.dtype)


def _gram_of_errors(experts: Tensor, target: Tensor) -> Tensor:
    """As the weights sum to 1, a mixture's error is the mixture of these, in which a common mean has gone."""
    errors = experts - target.double()[..., None, :]  # autocast and TF32 leave fp64 alone
    return errors @ errors.mT


def _check(experts: Tensor, target: Tensor, k: int) -> torch.Size:
    """Raise unless the arguments are valid, and return the shape of their batch."""
    shape = check_tensor("experts", experts, _FLOATS, None)
    if len(shape) < 2 or shape[-2] == 0:
        raise wrong_shape("experts", shape, "[..., E, T] with E >= 1")
    steps = check_tensor("target", target, _FLOATS, experts.device)
    if not steps or steps[-1] != shape[-1]:
        raise wrong_shape("target", steps, f"[..., T] = [..., {shape[-1]}]")
    if not torch.compiler.is_compiling():  # the solver checks again; this is before the long product
        check_sizes("experts", int(shape[-2]), check_k(k))
    return broadcast("target", steps[:-1], shape[:-2])


def _pieces(experts: Tensor, target: Tensor, batch: torch.Size) -> list[tuple[Tensor, Tensor]]:
    """Cut along T, so that the errors stay in cache. A traced graph serves any T, and so cannot."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return [(experts, target)]
    count = experts.shape[-2]
    steps = max(4 * count, 256, _ELEMENTS_AT_ONCE // max(1, math.prod(batch) * count))
    return list(zip(experts.split(steps, -1), target.split(steps, -1), strict=True))
