"""The sparse ridge solve in plain PyTorch: the definition that every kernel is tested against.

Some global minimiser has a support on which the objective is strictly convex.
So solve on every support, and keep the best solution that is positive. csrc/ridge/search.h has the numerics.
Experts come first in every shape here, so that each step is one elementwise op over the batch.
"""

import math

import torch
from torch import Tensor

from dpr_kernels.dispatch.torch_compat import needs_reference
from dpr_kernels.ridge.active_set import solve_dense
from dpr_kernels.ridge.operands import (
    MAX_SEARCHED_K,
    RESCALE,
    ROUNDING,
    SMALLEST_PIVOT,
    Problems,
    count_supports,
)

_ELEMENTS_AT_ONCE = 2**21  # in the largest temporary: 16 MiB
# For one problem where the batch is out of sight: a traced graph serves any size, and vmap hides its own.
_ELEMENTS_FOR_ONE = 2**15


def reference(problems: Problems, solution: Tensor | None = None) -> Tensor:
    """Return the weights, [N, E]. Given a solution, keep its support and skip the search."""
    gram, rhs, order, finite, scale = _prepare(problems)
    known = None if solution is None else solution.double().gather(1, order.T)
    if problems.k > MAX_SEARCHED_K:
        single = (problems.gram.float() == problems.gram).flatten(1).all(1)
        weights, experts = solve_dense(gram.permute(2, 0, 1), rhs.T, single, scale, known).T, order
    else:
        support = _search(gram.detach(), rhs.detach(), problems.k) if known is None else _support_of(known.T)
        used, places = _pad(support[: problems.k], rhs.shape[0])
        weights = _solve(_select(gram, places), rhs.gather(0, places), used)[0]
        experts = order.gather(0, places)
    w = torch.zeros_like(rhs).scatter_add(0, experts, weights)
    return (w * torch.where(finite, 1.0, math.nan)).T.to(problems.rhs.dtype).contiguous()


def _support_of(w: Tensor) -> Tensor:
    places = torch.arange(w.shape[0], device=w.device)[:, None]
    return torch.where(w > 0, places, w.shape[0]).sort(0).values


def _prepare(problems: Problems) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """In fp64: symmetric, with the ridge added, clear of overflow, and with the smallest expert first."""
    gram, rhs = problems.gram.double().permute(1, 2, 0), problems.rhs.double().T
    ridge = problems.shift if problems.ridge is None else problems.ridge.double() + problems.shift
    places = torch.arange(rhs.shape[0], device=rhs.device)[:, None]
    on_diagonal = places[:, None] == places
    gram = torch.where(on_diagonal, gram + ridge, 0.5 * gram + 0.5 * gram.transpose(0, 1))

    finite = gram.isfinite().flatten(0, 1).all(0) & rhs.isfinite().all(0)
    largest = torch.maximum(gram.detach().abs().amax((0, 1)), rhs.detach().abs().amax(0))
    one = torch.ones_like(largest)
    scale = torch.where(largest > RESCALE, one / RESCALE, torch.where(largest < 1 / RESCALE, RESCALE, one))

    norms = _diagonal(gram.detach()).abs()  # sorted by counting, as ONNX has no stable sort
    earlier = (norms < norms[:, None]) | ((norms == norms[:, None]) & (places < places[:, None]))
    order = earlier.sum(1).argsort(0)
    return _select(gram, order) * scale, rhs.gather(0, order) * scale, order, finite, scale


def _diagonal(gram: Tensor) -> Tensor:
    return gram.flatten(0, 1)[:: gram.shape[0] + 1]


def _select(gram: Tensor, places: Tensor) -> Tensor:
    """Each problem's own rows and columns: [E, E, N], [k, N] -> [k, k, N]."""
    pairs = places[:, None] * gram.shape[0] + places
    return gram.flatten(0, 1).gather(0, pairs.flatten(0, 1)).reshape(pairs.shape)


def _pad(support: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """A support is k rising places, of which those past the last expert are unused."""
    used = support < experts
    return used, torch.where(used, support, 0)


def _supports(ranks: Tensor, experts: int, k: int) -> Tensor:
    """Number the supports from 1, in the order of their bit masks with expert 0 highest: [S] -> [k, S]."""
    counts = [torch.ones(experts, dtype=torch.int64, device=ranks.device)]
    for _ in range(k):  # counts[i][c] is the number of sets of at most i experts among the last c
        counts.append(1 + counts[-1].cumsum(0) - counts[-1])
    places = []
    for count in counts[:0:-1]:
        passed = count <= ranks[:, None]
        places.append(experts - passed.sum(1))
        ranks = ranks - (count * passed).amax(1)
    return torch.stack(places)


def _search(gram: Tensor, rhs: Tensor, k: int) -> Tensor:
    """The best support of each problem: [k, N]."""
    experts = int(rhs.shape[0])
    if torch.compiler.is_compiling() or not isinstance(rhs.shape[1], int):  # a traced or symbolic batch
        step = _ELEMENTS_FOR_ONE // (k * k)
    else:
        elements = _ELEMENTS_FOR_ONE if needs_reference([gram, rhs]) else _ELEMENTS_AT_ONCE
        step = max(1, elements // max(experts, k * k * rhs.shape[1]))
    least = torch.full_like(rhs[0], math.inf)
    best = torch.ones_like(least, dtype=torch.int64)
    for first in range(count_supports(experts, k), 0, -step):  # downwards, so that ties go to early experts
        ranks = torch.arange(first, max(first - step, 0), -1, device=rhs.device)
        used, places = _pad(_supports(ranks, experts, k), experts)
        score, at = _score(gram[places[:, None], places], rhs[places], used[..., None]).min(0)
        best = torch.where(score < least, first - at, best)
        least = torch.minimum(score, least)
    return _supports(best, experts, k)


def _score(gram: Tensor, rhs: Tensor, used: Tensor) -> Tensor:
    """The objective on a support, plus a bound on its rounding error; inf where the support is of no use."""
    weights, pivots, objective = _solve(gram, rhs, used)
    norms = _diagonal(gram).abs()
    sound = (weights > 0) & (pivots > SMALLEST_PIVOT * norms)
    spread, edges = (weights * weights * norms).sum(0), (weights * (gram[0] - gram[0, 0]).abs()).sum(0)
    error = ROUNDING * (used.sum(0) * spread + edges)
    return torch.where((sound | ~used).all(0), objective + error, math.inf)


def _solve(gram: Tensor, rhs: Tensor, used: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Minimise subject only to sum(w) = 1, by eliminating w[0]. Return w, the pivots and the objective."""
    edge = gram[0, 1:] - gram[0, 0]
    hessian = torch.where(used[1:, None] & used[1:], gram[1:, 1:] - gram[1:, :1] - edge, 0.0)
    descent = torch.where(used[1:], rhs[1:] - rhs[0] - edge, 0.0)
    objective = gram[0, 0] - 2 * rhs[0]
    pivots, eliminated = [torch.full_like(objective, math.inf)], []
    for i in range(1, gram.shape[0]):
        pivots.append(torch.where(used[i], hessian[0, 0], 1.0))
        row, step = hessian[0, 1:] / pivots[i], descent[0] / pivots[i]
        objective = objective - step * descent[0]
        hessian, descent = hessian[1:, 1:] - row[:, None] * hessian[0, 1:], descent[1:] - row * descent[0]
        eliminated.append((row, step))
    weights: list[Tensor] = []
    for row, step in reversed(eliminated):
        for i, weight in enumerate(weights):  # no sum(), whose order of addition depends on the shape
            step = step - row[i] * weight
        weights.insert(0, step)
    first = 1 + 0 * objective  # keeps a lone expert's weight, whose gradient is zero, in the graph
    for weight in weights:
        first = first - weight
    return torch.stack([first, *weights]), torch.stack(pivots), objective
