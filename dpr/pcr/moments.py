"""One pass over the windows, after which no step of the fit depends on their number.

With u = a * (z @ basis) and residual y, a channel's squared error under a map W [D, H] is, up to a constant,
tr(W^T S W) - 2 tr(W^T M), where S = sum u u^T and M = sum u y^T.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpr.pcr.batches import Rows, Source
from dpr.pcr.outliers import with_huber_weights

_MOMENT_VALUES = 2**27  # 512 MB: past this, fewer features are kept, down to the least
_LEAST_KEPT, _MOST_KEPT = 128, 256
_SAMPLE_BATCHES, _SAMPLE_ROWS = 32, 8192  # 32 rows for each principal component
_KEPT_VALUES = 2**25  # 128 MB: features that fit are kept, so that the backbone need not run twice
_MOST_ERROR = 4  # a channel's mean squared error, in its unit
_EVEN = 100  # mean over median variance: up to this, fp32 rounding is well below the weakest ridge
_BLOCK_VALUES = 2**23  # 32 MB of rows wait for one product...
_LEAST_BLOCK, _MOST_BLOCK = 32, 512  # ...which is bound by the moments' traffic if it has fewer windows


class Moments(NamedTuple):
    basis: Tensor  # [F, D], orthonormal
    second: Tensor  # [C, D, D]: S
    cross: Tensor  # [C, D, H]: M
    counts: Tensor  # [C]: the windows that have a target
    errors: Tensor  # [C]: sum |y|^2

    def equalise(self) -> Tensor:
        """Divide each channel's rows by a unit of its own, so that channels count equally. Return those, [C].

        The unit is the error that the median channel has for features of that size. Unlike the channel's own
        error, it gives no great weight to one that is forecast almost exactly. Only an error far above it
        takes its place, since a flat window has next to no scale, whatever follows it.
        """
        features = self.second.diagonal(dim1=1, dim2=2).sum(1).double()
        usual = (self.errors / features)[(self.errors > 0) & (features > 0)].median().nan_to_num()
        squares = (usual * features).maximum(self.errors / _MOST_ERROR) / (self.counts * self.cross.shape[2])
        squares = squares.where(squares > 0, 1)
        for sums in (self.second, self.cross):
            sums.div_(squares.to(sums)[:, None, None])
        self.errors.div_(squares)
        return squares.sqrt().to(self.basis)

    def pooled(self) -> Tensor:
        """[D, D]: the mean of u u^T over all rows, in fp64."""
        return self.second.sum(0).double() / self.counts.sum()

    def normal_equations(self, down: Tensor, up: Tensor, ridge: float = 0.0) -> tuple[Tensor, Tensor]:
        """G [C, E, E] and b [C, E] in fp64: weights w on these experts add w^T G w - 2 b^T w to the loss."""
        left, right, pair = pairs_of(len(down), down.device)
        overlaps = down[left].mT @ (up[left] @ up[right].mT @ down[right])  # [pairs, D, D]: A_e A_f^T
        gram = (self.second.flatten(1) @ overlaps.flatten(1).T).double()
        gram.addr_(self.counts, overlaps.diagonal(dim1=1, dim2=2).sum(1).double(), alpha=ridge)
        return gram[:, pair], (self.cross.flatten(1) @ (down.mT @ up).flatten(1).T).double()


@functools.cache
def pairs_of(experts: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair e <= f, and the pairs' numbers [E, E]. What is symmetric in (e, f) is computed once."""
    left, right = torch.triu_indices(experts, experts, device=device)
    pair = left.new_empty(experts, experts)
    pair[left, right] = pair[right, left] = torch.arange(len(left), device=device)
    return left, right, pair


def collect_moments(training: Source, max_features: int | None) -> Moments:
    basis, batches = _on_basis(training, max_features)
    moments = sum_moments(basis, with_huber_weights(batches))
    if moments is None or not moments.counts.any():
        raise ValueError("every training target is missing")
    if not all(sums.sum(0).isfinite().all() for sums in (moments.second, moments.cross, moments.errors)):
        raise ValueError("the squares of the training windows overflow; standardise the data")
    return moments


def sum_moments(basis: Tensor, batches: Iterable[Rows]) -> Moments | None:
    """The moments of these batches, if there are any."""
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        return None
    channels, horizon, kept = first.channels, first.residual.shape[2], basis.shape[1]
    second, cross = basis.new_zeros(channels, kept, kept), basis.new_zeros(channels, kept, horizon)
    counts, errors = basis.new_zeros(2, channels, dtype=torch.float64)
    missed = basis.new_zeros(channels, horizon, dtype=torch.float64)
    turned = not torch.equal(basis, torch.eye(kept).to(basis))

    size = min(max(_BLOCK_VALUES // (channels * (kept + horizon)), _LEAST_BLOCK), _MOST_BLOCK)
    u, y = basis.new_empty(channels, size, kept), basis.new_empty(channels, size, horizon)
    filled = 0

    def add_block() -> None:
        second.baddbmm_(u[:, :filled].mT, u[:, :filled])
        cross.baddbmm_(u[:, :filled].mT, y[:, :filled])

    for rows in itertools.chain([first], batches):
        projected, present = rows.scaled(rows.features @ basis if turned else rows.features), rows.counts()
        counts += rows.by_channel(present.sum(0))
        errors += rows.by_channel(torch.linalg.vector_norm(rows.residual, dim=2).double().square().sum(0))
        if rows.observed is not None:
            projected = projected * present[..., None]
            missed += rows.by_channel((present[..., None] * ~rows.observed).sum(0))
        if rows.series is not None:
            for channel in rows.series.unique().tolist():
                own = rows.series == channel
                features = projected[0, own]
                second[channel].addmm_(features.T, features)
                cross[channel].addmm_(features.T, rows.residual[0, own])
            continue
        for features, residual in zip(projected.split(size), rows.residual.split(size), strict=True):
            if filled + len(features) > size:
                add_block()
                filled = 0
            u[:, filled : filled + len(features)].transpose(0, 1).copy_(features)
            y[:, filled : filled + len(features)].transpose(0, 1).copy_(residual)
            filled += len(features)
    add_block()

    if missed.any():  # a step's observed residuals stand in for its missing ones, or gaps would shrink W
        cross *= (counts[:, None] / (counts[:, None] - missed).clamp(min=1))[:, None].to(cross.dtype)
    return Moments(basis, second, cross, counts, errors)


def _on_basis(training: Source, max_features: int | None) -> tuple[Tensor, Iterator[Rows]]:
    """Return the features' principal axes, and a whole pass.

    On those axes, fp32 sums keep a small direction beside a large one. Where no direction is that small,
    the features' own axes serve, which saves a third of the products.
    """
    batches = iter(training)
    first = next(batches)
    windows, channels, width = first.features.shape
    half = first.residual.shape[2] / 2
    affordable = int(math.sqrt(_MOMENT_VALUES / first.channels + half**2) - half)  # C * D * (D + H) values
    kept = max_features or min(max(affordable, _LEAST_KEPT), _MOST_KEPT)
    if width <= kept:  # nothing is dropped, so any batch will do
        sample = _directions(first, slice(_SAMPLE_ROWS)).double()
        variances, axes = torch.linalg.eigh(sample.T @ sample)
        basis = torch.eye(width) if variances.mean() < _EVEN * variances.median() else axes
        return basis.to(first.features), itertools.chain([first], batches)

    wanted = max(_SAMPLE_ROWS, 4 * kept)
    rows = sum(len(batch.targets) for batch in training.unread()) * (1 if training.named_rows else channels)
    if rows * width <= _KEPT_VALUES:
        held = [first, *batches]
        count, drawn, batches = len(held), iter(held), iter(held)
    else:
        unread = training.sample(max(_SAMPLE_BATCHES, wanted // (windows * channels)))
        count, drawn, batches = len(unread), map(training.read, unread), iter(training)
    share = math.ceil(wanted / count)
    sample = torch.cat([_directions(each, torch.randperm(each.counts().numel())[:share]) for each in drawn])
    return torch.svd_lowrank(sample, min(kept, len(sample)), niter=2)[2], batches


def _directions(rows: Rows, chosen: Tensor | slice) -> Tensor:
    """These rows' features at length 1, so that a channel in large units does not choose the axes."""
    return F.normalize(rows.features.flatten(0, 1)[chosen], dim=1)
