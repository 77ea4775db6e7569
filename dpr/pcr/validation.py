"""Score corrections on the validation windows, each at its best strength.

The error is |y|^2 - 2 alpha y.d + alpha^2 |d|^2, a parabola in alpha, which is kept within [0, 1]. Its sums
are kept apart for the earlier and the later half of the windows, so that each can judge the other's choice.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpr.pcr.batches import NotFiniteError, Rows, Source
from dpr.pcr.correction import Correction
from dpr.pcr.moments import sum_moments

_ALPHA_STEPS = 20  # the quantile loss is summed at alpha = 0, 1/20, ..., 1


class Score(NamedTuple):
    """One correction's sums over some targets, in fp64."""

    targets: float
    error: float  # |y|^2
    agreement: float  # y.d
    size: float  # |d|^2
    quantile_losses: list[float]  # at each step of alpha; zeros for a point forecast

    @property
    def alpha(self) -> float:
        """The strength with the least squared error, of those at which the quantile loss is no worse.

        That loss is convex in alpha, so it is no worse all the way from 0 to the last such step.
        """
        if not (self.agreement > 0 and 0 < self.size < torch.inf):
            return 0.0
        safe = [step for step, loss in enumerate(self.quantile_losses) if loss <= self.quantile_losses[0]]
        return min(self.agreement / self.size, max(safe) / _ALPHA_STEPS)

    @property
    def least_error(self) -> float:
        return self.error_at(self.alpha)

    def error_at(self, alpha: float) -> float:
        return (
            max(self.error - alpha * (2 * self.agreement - alpha * self.size), 0.0) if alpha else self.error
        )


class Scores(NamedTuple):
    whole: Score
    earlier: Score
    later: Score


def held_out_gain(rounds: Sequence[Scores]) -> float:
    """The fall in squared error if each half takes the round and the alpha that the other half chooses.

    The first round's backbone is the frozen one.
    """
    gain = 0.0
    earlier, later = [each.earlier for each in rounds], [each.later for each in rounds]
    for tuning, judging in ((earlier, later), (later, earlier)):
        best = min(range(len(rounds)), key=[score.least_error for score in tuning].__getitem__)
        gain += judging[0].error - judging[best].error_at(tuning[best].alpha)
    return gain


@torch.no_grad()
def validate(
    validation: Source, corrections: Sequence[Correction], basis: Tensor | None = None
) -> list[Scores]:
    """Score each correction, from one pass. Their alphas must be 1."""
    sums = torch.zeros(2, len(corrections), 5 + _ALPHA_STEPS, dtype=torch.float64, device=validation.device)
    for half, parts in itertools.groupby(validation.halves(), key=lambda part: part[0]):
        _add(sums[half], (rows for _, rows in parts), corrections, basis)
    count, error = sums[:, 0, :2].sum(0)
    if not count:
        raise ValueError("every validation target is missing")
    if not error.isfinite():
        raise NotFiniteError("the squares of the validation errors overflow; standardise the data")
    table = torch.cat([sums.sum(0, keepdim=True), sums]).transpose(0, 1).tolist()
    return [Scores(*(Score._make([*values[:4], values[4:]]) for values in parts)) for parts in table]


def _add(
    sums: Tensor, batches: Iterable[Rows], corrections: Sequence[Correction], basis: Tensor | None
) -> None:
    """Add to each correction's row of `sums`, whose columns are as in `Score`.

    If the corrections are linear maps on a `basis`, one set of moments scores them all, where that takes
    fewer products. Moments know nothing of gaps or quantiles, so such a batch is scored as it comes. So is
    the first, since a lone batch does not repay their fixed cost.
    """
    by_moments = basis is not None and basis.shape[1] < sum(c.up.shape[:2].numel() for c in corrections)

    def unscored() -> Iterator[Rows]:
        for number, rows in enumerate(batches):
            residual = rows.residual.flatten()
            sums[:, 0] += len(residual) if rows.observed is None else rows.observed.sum()
            sums[:, 1] += residual.square().sum()
            plain = rows.observed is None and rows.quantiles is None and rows.series is None
            if by_moments and plain and number:
                yield rows
                continue
            for total, correction in zip(sums, corrections, strict=True):
                change = rows.masked(correction(rows.features, rows.scale, rows.series))
                total[2:4] += torch.stack([residual @ change.flatten(), change.flatten() @ change.flatten()])
                if rows.quantiles is not None:
                    total[4:] += _quantile_losses(rows, change)

    if moments := sum_moments(torch.empty(0) if basis is None else basis, unscored()):
        for total, correction in zip(sums, corrections, strict=True):
            gram, rhs = moments.normal_equations(correction.down @ moments.basis, correction.up)
            weights = correction.weights.double()
            total[2] += (weights * rhs).sum()
            total[3] += (weights[:, None] * gram * weights[..., None]).sum()


def _quantile_losses(rows: Rows, change: Tensor) -> Tensor:
    """The pinball loss at each step of alpha, as level * error + relu(-error), summed over the quantiles."""
    assert rows.quantiles is not None
    errors, levels = rows.quantiles
    losses = []
    for step in range(_ALPHA_STEPS + 1):
        left = errors - step / _ALPHA_STEPS * change[:, :, None]
        losses.append((levels[:, None] * left + (-left).relu()).sum(-1).double().sum())
    return torch.stack(losses)
