"""The public functions of the sparse ridge op."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.plan import plan_call
from dpr_kernels.dispatch.route import call
from dpr_kernels.ridge.checks import check_k
from dpr_kernels.ridge.function import OP
from dpr_kernels.ridge.launch import Options


def sparse_ridge_solve(
    gram: Tensor, rhs: Tensor, k: int, ridge: Tensor | float = 0.0, backend: str = "auto"
) -> Tensor:
    """Solve a batch of small quadratic problems exactly, over sparse convex weights.

        minimise    w @ (gram + ridge * I) @ w - 2 * rhs @ w
        subject to  w >= 0,  sum(w) = 1,  at most k non-zeros

    Only gram's symmetric part counts. It may be singular, and also indefinite unless k >= E >= 24. A problem
    that holds a NaN or an inf gives NaN. Gradients are those of the solution on its support. To mix experts
    whose values you have, use `sparse_ridge_fit`: an fp32 Gram matrix of raw data loses the answer.

    The test of semi-definiteness allows each entry a relative error of 4e-6 if all of gram's entries are
    fp32 numbers, and 6e-14 otherwise. An entry under 1e-250 of its problem's largest may count as zero.

    Args:
        gram: [..., E, E], fp32 or fp64, with E <= 1024.
        rhs: [..., E], of gram's dtype.
        k: the most non-zeros. Any k works if E <= 23, and so does any k >= E. Otherwise k may be at most 7
            at E = 32, 5 at E = 64 and 3 at E = 256.
        ridge: a number, or a tensor [...]. The batch axes of all three broadcast.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        w, [..., E], of gram's dtype.
    """
    each, shift = _split_ridge(ridge)
    if each is None and torch.compiler.is_dynamo_compiling():  # as a number, each new value would recompile
        each, shift = gram.new_ones((), dtype=torch.float64) * shift, 0.0
    return call(OP, (gram, rhs, each), Options(shift, check_k(k)), backend)[0]


def ridge_backend_for(
    gram: Tensor, rhs: Tensor, k: int, ridge: Tensor | float = 0.0, backend: str = "auto"
) -> str:
    """Name the back end that `sparse_ridge_solve` would use for these arguments, without running it."""
    each, shift = _split_ridge(ridge)
    return plan_call(OP, (gram, rhs, each), Options(shift, check_k(k)), backend).backend


def _split_ridge(ridge: Any) -> tuple[Tensor | None, float]:
    if type(ridge) is float:
        return None, ridge
    if isinstance(ridge, Tensor):
        return ridge, 0.0
    if not isinstance(ridge, Real):
        raise TypeError(f"ridge is a {type(ridge).__name__}, but should be a number or a tensor")
    return None, float(ridge)
