"""The solver as a PyTorch user would write it: every support of each size in one batch, in fp64.

One form hands the optimality conditions to LAPACK; the other eliminates by hand, with the batch innermost,
which compiles best. Neither guards against singular or badly scaled problems.
"""

import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# (gram, rhs, supports [S, s]) -> weights [N, S, s] and objectives [N, S], which are inf unless feasible
Solve = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def all_supports(experts: int, k: int, device: torch.device) -> list[Tensor]:
    """Made once, outside the timed call."""
    sizes = range(1, min(k, experts) + 1)
    return [torch.tensor(list(itertools.combinations(range(experts), n)), device=device) for n in sizes]


def _bordered_solve(gram: Tensor, rhs: Tensor, border: Tensor) -> Tensor:
    """The weights, then the multiplier of border'w = 1."""
    system = torch.cat([torch.cat([gram, border[..., None]], -1), F.pad(border, (0, 1))[..., None, :]], -2)
    return torch.linalg.solve_ex(system, F.pad(rhs, (0, 1), value=1.0)[..., None]).result[..., 0]


def by_lapack(gram: Tensor, rhs: Tensor, supports: Tensor) -> tuple[Tensor, Tensor]:
    rhs = rhs[:, supports]
    if supports.shape[1] == 1:
        return torch.ones_like(rhs), gram.diagonal(dim1=1, dim2=2) - 2 * rhs[..., 0]
    solution = _bordered_solve(gram[:, supports[:, :, None], supports[:, None]], rhs, torch.ones_like(rhs))
    w = solution[..., :-1]
    return w, torch.where(w.amin(-1) >= 0, -(w * rhs).sum(-1) - solution[..., -1], math.inf)


def by_elimination(gram: Tensor, rhs: Tensor, supports: Tensor) -> tuple[Tensor, Tensor]:
    """The first weight is 1 less the others, which leaves them the unconstrained system h w = g."""
    gram, rhs = gram.permute(1, 2, 0).contiguous(), rhs.T.contiguous()
    first, *rest = supports.T
    corner, base = gram[first, first], rhs[first]
    sides = [gram[i, first] for i in rest]
    g = [rhs[i] - base - side + corner for i, side in zip(rest, sides, strict=True)]
    h = [[gram[i, rest[t]] - sides[n] - sides[t] + corner for t in range(n + 1)] for n, i in enumerate(rest)]
    objective = corner - 2 * base
    for i in range(len(rest)):
        objective = objective - g[i] * g[i] / h[i][i]
        for j in range(i + 1, len(rest)):
            ratio = h[j][i] / h[i][i]
            g[j] = g[j] - ratio * g[i]
            for t in range(i + 1, j + 1):
                h[j][t] = h[j][t] - ratio * h[t][i]
    first_weight, feasible = torch.ones_like(corner), objective < math.inf
    for i in reversed(range(len(rest))):
        for j in range(i + 1, len(rest)):
            g[i] = g[i] - h[j][i] * g[j]
        g[i] = g[i] / h[i][i]
        first_weight, feasible = first_weight - g[i], feasible & (g[i] >= 0)
    weights = torch.stack([first_weight, *g]).permute(2, 1, 0)
    return weights, torch.where(feasible & (first_weight >= 0), objective, math.inf).T


def search(solve: Solve, supports: list[Tensor], gram: Tensor, rhs: Tensor, ridge: float) -> Tensor:
    gram = gram + ridge * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    best, least = torch.zeros_like(rhs), torch.full_like(rhs[:, 0], math.inf)
    for of_size in supports:
        weights, objectives = solve(gram, rhs, of_size)
        objective, at = objectives.min(1)
        winner = weights.gather(1, at[:, None, None].expand(-1, 1, of_size.shape[1]))[:, 0]
        spread = torch.zeros_like(rhs).scatter(1, of_size[at], winner)
        best, least = torch.where((objective < least)[:, None], spread, best), objective.minimum(least)
    return best


def solve_with(search: Callable[..., Tensor], gram: Tensor, rhs: Tensor, k: int, ridge: float) -> Tensor:
    """Autograd sees only one solve, on the winning support."""
    dtype, gram, rhs = gram.dtype, gram.double(), rhs.double()
    with torch.no_grad():
        w = search(gram.detach(), rhs.detach(), ridge)
    if torch.is_grad_enabled():
        used = (w > 0).double()
        gram = (gram + gram.mT) / 2 * (used[:, None] * used[..., None])
        diagonal = 1 - used + ridge * used  # an unused expert gets the equation w = 0
        w = _bordered_solve(gram + torch.diag_embed(diagonal), rhs * used, used)[:, :-1]
    return w.to(dtype)
