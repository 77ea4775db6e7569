"""The public face of the sparse ridge op."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpr_kernels.availability import warn_once
from dpr_kernels.checks import check_storages
from dpr_kernels.choice import choose
from dpr_kernels.library import define_composite
from dpr_kernels.modes import compile_cache_tag, needs_plain_pytorch, undisturbed, with_memory
from dpr_kernels.ordinary import recall
from dpr_kernels.ridge.checks import NAMES, check, check_k
from dpr_kernels.ridge.function import run_kernels
from dpr_kernels.ridge.operands import Problems
from dpr_kernels.ridge.ops import OPERANDS
from dpr_kernels.ridge.reference import reference


def sparse_ridge_solve(
    gram: Tensor, rhs: Tensor, k: int, ridge: Tensor | float = 0.0, backend: str = "auto"
) -> Tensor:
    """Solve a batch of small quadratic problems exactly, over sparse convex weights.

        minimise    w @ (gram + ridge * I) @ w - 2 * rhs @ w
        subject to  w >= 0,  sum(w) = 1,  at most k non-zeros

    Only gram's symmetric part counts, and it need not be definite. A problem that holds a NaN or an inf
    gives NaN. Gradients are those of the solution on its support.

    Args:
        gram: [..., E, E], fp32 or fp64, with E <= 64.
        rhs: [..., E], of gram's dtype.
        k: the most non-zeros. Any k up to E = 23; at most 7 at E = 32 and 5 at E = 64.
        ridge: a number, or a tensor [...]. The batch axes of all three broadcast.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        w, [..., E], of gram's dtype.
    """
    each, shift = _split_ridge(ridge)
    if torch.compiler.is_dynamo_compiling() and not needs_plain_pytorch():
        if each is None:  # as a number, each new value would recompile
            each = gram.new_ones((), dtype=torch.float64) * shift
        return torch.ops.dpr_kernels.sparse_ridge_solve(gram, rhs, each, 0.0, k, backend, compile_cache_tag())
    return undisturbed(_run, gram, rhs, each, shift, k, backend)


def ridge_backend_for(
    gram: Tensor, rhs: Tensor, k: int, ridge: Tensor | float = 0.0, backend: str = "auto"
) -> str:
    """Name the back end that `sparse_ridge_solve` would use for these arguments, without running it."""
    return _plan((gram, rhs, _split_ridge(ridge)[0]), check_k(k), backend, ordinary=False).backend


def _split_ridge(ridge: Any) -> tuple[Tensor | None, float]:
    if type(ridge) is float:
        return None, ridge
    if isinstance(ridge, Tensor):
        return ridge, 0.0
    if not isinstance(ridge, Real):
        raise TypeError(f"ridge is a {type(ridge).__name__}, but should be a number or a tensor")
    return None, float(ridge)


class _Plan(NamedTuple):
    batch: torch.Size
    k: int  # at most E
    flat: bool  # the tensors are known to have the one batch axis that kernels take
    backend: str
    passed_over: str | None  # why `auto` did not take a faster one


def _plan(tensors: Sequence[Any], k: int, backend: str, ordinary: bool = True) -> _Plan:
    gram, rhs, ridge = tensors
    batch = check(gram, rhs, ridge, k)
    flat = ordinary and len(batch) == 1 and gram.shape[:-2] == rhs.shape[:-1] == batch
    flat = flat and (ridge is None or ridge.shape == batch)
    k, plain = min(k, int(gram.shape[-1])), not ordinary and needs_plain_pytorch()
    return _Plan(batch, k, flat, *choose("ridge", backend, gram, k, plain))


def _flatten(tensor: Tensor, batch: torch.Size, axes: int) -> Tensor:
    each = tensor.shape[tensor.dim() - axes :]
    return tensor.expand((*batch, *each)).reshape(-1, *each)


def _run(gram: Tensor, rhs: Tensor, ridge: Tensor | None, shift: float, k: int, backend: str) -> Tensor:
    tensors, k = (gram, rhs, ridge), check_k(k)
    ordinary = recall(_plan, tensors, k, backend)
    batch, k, flat, backend, passed_over = ordinary or _plan(tensors, k, backend, ordinary=False)
    if passed_over:
        warn_once(f"sparse_ridge_solve takes the slower back end {backend!r}, because {passed_over}")
    if not ordinary:
        check_storages(NAMES, with_memory(tensors))
    if not flat:
        gram, rhs = _flatten(gram, batch, 2), _flatten(rhs, batch, 1)
        ridge = None if ridge is None else _flatten(ridge, batch, 0)
    problems = Problems(gram, rhs, ridge, shift, k)
    w = reference(problems) if backend == "reference" else run_kernels(problems, backend, bool(ordinary))
    return w if flat else w.view(*batch, w.shape[1])


define_composite(
    f"sparse_ridge_solve({OPERANDS}, str backend, str cache_tag='') -> Tensor",
    lambda *arguments: _run(*arguments[:6]),
)
