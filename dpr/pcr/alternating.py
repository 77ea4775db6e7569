"""Fit the experts and the weights in turn, on the moments alone.

Channel c's map is W_c = sum_e w[c, e] A_e. Both steps lower its squared error plus ridge * windows * |W_c|^2.
With the experts fixed, that is a sparse ridge problem in each channel's weights. With the weights fixed, the
channels sum into T[e, f] = sum_c w[c, e] w[c, f] S_c, and each expert in turn is a reduced-rank regression
on what the others leave, which one step of subspace iteration follows. No step has a learning rate.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from dpr.pcr.clusters import k_means, ridge_solutions
from dpr.pcr.correction import Correction
from dpr.pcr.moments import Moments, pairs_of
from dpr.pcr.routing import Bank, random_weights, solve_weights, zero_unobserved

_HEATS = ((6, 3), (3, 2), (2, 3))  # the best starts that go on, and for how many more alternations
_POOLS_PER_EXPERT = 4
_MOST_ALTERNATIONS = 40  # in a round
_TOLERANCE = 5e-4  # a round ends when an alternation adds less than this share to the training gain
_SWEEPS = 2  # over the experts, for each sum over the channels
_NEGLIGIBLE = 1e-10  # of a typical channel's squared weight


def alternate(moments: Moments, bank: Bank, rounds: int) -> Iterator[tuple[float, Correction]]:
    """Yield each round's ridge and result. A round starts from the last, with a stronger ridge."""
    ridges = _ridges(moments, rounds)
    fit = _start(moments, bank, ridges[0])
    for ridge in ridges:
        fit.run(ridge, _MOST_ALTERNATIONS)
        down, up = fit.down @ moments.basis.T, fit.up.clone()
        weights = zero_unobserved(fit.weights, moments.counts, bank)
        yield ridge, Correction(bank.k, down=down, up=up, weights=weights).to(up)


def _ridges(moments: Moments, rounds: int) -> list[float]:
    """From a ridge that damps next to no direction, to the features' mean variance, which damps most."""
    variances = torch.linalg.eigvalsh(moments.pooled())
    strongest = variances.mean().item() or 1.0
    weakest = max(variances.median().item() / 100, strongest * 1e-8)
    return [weakest * (strongest / weakest) ** (i / max(rounds - 1, 1)) for i in range(rounds)]


def _start(moments: Moments, bank: Bank, ridge: float) -> "_Fit":
    """Sparse weights leave many local optima. So several starts are tried, on pools of similar channels."""
    if bank.routing == "random" or bank.experts == 1:
        return _Fit(moments, bank, random_weights(len(moments.counts), bank))
    points = ridge_solutions(moments)
    groups = F.one_hot(k_means(points, bank.experts), bank.experts).to(moments.basis)
    if not bank.solved:
        return _Fit(moments, bank, groups)

    members = F.one_hot(k_means(points, _POOLS_PER_EXPERT * bank.experts).unique(return_inverse=True)[1]).T
    pools = Moments(moments.basis, *(torch.tensordot(members.to(t), t, 1) for t in moments[1:]))
    members = members.to(groups)
    # From pure clusters, many channels stay with one expert, and so with a k-th of the rank they may have.
    weights = (members @ groups / members.sum(1, keepdim=True) + 1 / bank.experts) / 2
    trials = [_Fit(pools, bank, weights[:, torch.randperm(bank.experts)]) for _ in range(_HEATS[0][0])]
    for count, alternations in _HEATS:
        trials = sorted(trials[:count], key=lambda trial: -trial.run(ridge, alternations))
    best = trials[0]
    best.run(ridge, _MOST_ALTERNATIONS)
    best.moments, best.weights = moments, members.T @ best.weights
    return best


class _Fit:
    """A_e = down[e].T @ up[e], on the moments' basis. The rows of up[e] are orthonormal."""

    def __init__(self, moments: Moments, bank: Bank, weights: Tensor) -> None:
        self.moments, self.bank, self.weights = moments, bank, weights.to(moments.basis)
        _, kept, horizon = moments.cross.shape
        rank = min(bank.rank, kept, horizon)
        self.down = moments.basis.new_zeros(bank.experts, rank, kept)
        self.up = torch.linalg.qr(torch.randn(bank.experts, horizon, rank).to(self.down)).Q.mT.contiguous()

    def run(self, ridge: float, most: int) -> float:
        """Alternate until little changes. Return how much lower the objective is than with no correction."""
        penalties, gain = (ridge * self.moments.counts).to(self.down), -torch.inf
        for _ in range(most):
            self._update_experts(penalties)
            before, gain = gain, self._update_weights(ridge)
            if gain - before <= _TOLERANCE * abs(gain):
                break
        return gain

    def _update_experts(self, penalties: Tensor) -> None:
        left, right, pair = pairs_of(self.bank.experts, self.down.device)
        products = (self.weights[:, left] * self.weights[:, right]).T
        pairs = torch.tensordot(products, self.moments.second, 1)  # [pairs, D, D]: T
        pairs.diagonal(dim1=1, dim2=2).add_((products @ penalties)[:, None])
        targets = torch.tensordot(self.weights.T, self.moments.cross, 1)  # [E, D, H]
        # An expert that no channel uses waits unchanged, and may be taken up again.
        used = (penalties @ self.weights.square() > _NEGLIGIBLE * penalties.mean()).nonzero()[:, 0]
        inverses = torch.cholesky_inverse(_cholesky(pairs[pair[used, used]]))
        ups = self.up.flatten(0, 1)
        for _ in range(_SWEEPS):
            for e, inverse in zip(used.tolist(), inverses, strict=True):
                down, up = self.down[e].zero_(), self.up[e]
                others = self.down.bmm(pairs.index_select(0, pair[e])).flatten(0, 1)
                rest = targets[e].addmm(others.T, ups, alpha=-1)  # [D, H]
                up.copy_(torch.linalg.qr((up @ rest.T @ inverse @ rest).T).Q.T)
                torch.mm(up @ rest.T, inverse, out=down)

    def _update_weights(self, ridge: float) -> float:
        gram, rhs = self.moments.normal_equations(self.down, self.up, ridge)
        if self.bank.solved:
            self.weights = solve_weights(gram, rhs, self.bank.k).to(self.down)
        weights = self.weights.double()
        return (weights * (2 * rhs - (gram @ weights[..., None])[..., 0])).sum().item()


def _cholesky(matrices: Tensor) -> Tensor:
    """Factor them with their diagonals raised enough to undo what fp32 sums took from their definiteness."""
    diagonals = matrices.diagonal(dim1=1, dim2=2).diag_embed()
    for jitter in (1e-5, 1e-4, 1e-3):
        factors, failed = torch.linalg.cholesky_ex(matrices + jitter * diagonals)
        if not failed.any():
            return factors
    return torch.linalg.cholesky(matrices + 0.1 * diagonals)
