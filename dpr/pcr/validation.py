"""Score corrections on the validation windows, and give each channel its strength.

A channel's error is |y|^2 - 2 alpha y.d + alpha^2 |d|^2, a parabola in its strength alpha. The sums are kept
apart for the earlier and the later half of the windows, so that each half can judge the other's choice.
Errors are compared as ratios to the backbone's, so that channels count equally whatever their units.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpr.pcr import coverage
from dpr.pcr.batches import NotFiniteError, Quantiles, Rows, Source
from dpr.pcr.correction import Correction
from dpr.pcr.moments import sum_moments

_ALPHA_STEPS = 20  # the quantile loss is summed at alpha = 0, 1/20, ..., 1
_POOL_WINDOWS = 100  # with this many windows, a channel's own best strength counts as much as the pool's


class Score(NamedTuple):
    """One correction's sums for each channel, [C] in fp64."""

    windows: Tensor  # that have a target
    targets: Tensor
    error: Tensor  # |y|^2
    agreement: Tensor  # y.d
    size: Tensor  # |d|^2
    quantile_losses: Tensor  # [C, steps of alpha]; zeros for a point forecast

    def pooled(self) -> "Score":
        """As if all the rows were of one channel."""
        return Score(*(sums.sum(0, keepdim=True) for sums in self))

    def only(self, kept: Tensor) -> "Score":
        """As if the channels that are not `kept` had no rows."""
        *sums, losses = self
        return Score._make([*(each.where(kept, 0) for each in sums), losses.where(kept[:, None], 0)])

    def strengths(self) -> Tensor:
        """Each channel's best strength, shrunk towards the median channel's as far as that does no harm."""
        known = (self.size > 0) & self.size.isfinite()
        best = (self.agreement / self.size).where(known, torch.nan)
        trust = self.windows / (self.windows + _POOL_WINDOWS)
        shrunk = torch.lerp(best.clamp(0, 1).nanquantile(0.5), best, trust)
        # The squared error is no worse up to twice the best strength. Stopping where the quantile loss is
        # least, and not where it is merely no worse, leaves a margin for new data.
        falling = self.quantile_losses.diff(dim=1) <= 0  # the loss is convex, so it falls and then rises
        limit = falling.sum(1).double() / _ALPHA_STEPS
        return shrunk.minimum(2 * best).minimum(limit).clamp(min=0).nan_to_num()

    def quantile_loss_at(self, alpha: Tensor) -> Tensor:
        return self.quantile_losses.gather(1, (alpha * _ALPHA_STEPS).round().long()[:, None])[:, 0]

    def error_at(self, alpha: Tensor) -> Tensor:
        gain = alpha * (2 * self.agreement - alpha * self.size)
        return (self.error - gain.where(alpha > 0, 0)).clamp(min=0)


class Scores(NamedTuple):
    earlier: Score
    later: Score

    @property
    def whole(self) -> Score:
        return Score(*map(torch.add, self.earlier, self.later))


class HeldOut(NamedTuple):
    """The errors on windows that had no say in the choice of the round or the strengths."""

    error: Tensor  # [C]
    mse_ratio: float
    quantile_loss_ratio: float  # 1 for a point forecast

    @property
    def harms(self) -> bool:
        return max(self.mse_ratio, self.quantile_loss_ratio) > 1


class Judge(NamedTuple):
    """Chooses and compares for each channel, or as the paper does for all channels as one."""

    per_series: bool

    def strengths(self, score: Score) -> Tensor:
        return score.strengths() if self.per_series else score.pooled().strengths().expand_as(score.error)

    def least_error(self, score: Score) -> Tensor:
        return score.error_at(self.strengths(score))

    def ratio(self, error: Tensor, frozen: Tensor) -> float:
        """The mean over the channels of error / frozen. Channels without an error are left out."""
        if not frozen.any():
            return 1.0
        ratio = (error / frozen)[frozen > 0].mean() if self.per_series else error.sum() / frozen.sum()
        return ratio.item()

    def best_round(self, rounds: Sequence[Score]) -> int:
        """The first round's backbone is the frozen one."""
        ratios = [self.ratio(self.least_error(score), rounds[0].error) for score in rounds]
        return ratios.index(min(ratios))

    def held_out(self, rounds: Sequence[Scores]) -> HeldOut:
        """Let each half take the round and the strengths that the other half chooses."""
        earlier, later = zip(*rounds, strict=True)
        frozen = rounds[0].whole
        error, loss = torch.zeros_like(frozen.error), torch.zeros_like(frozen.error)
        for tuning, judging in ((earlier, later), (later, earlier)):
            best = self.best_round(tuning)
            strengths = self.strengths(tuning[best])
            error += judging[best].error_at(strengths)
            loss += judging[best].quantile_loss_at(strengths)
        return HeldOut(error, self.ratio(error, frozen.error), self.ratio(loss, frozen.quantile_losses[:, 0]))


@torch.no_grad()
def validate(
    source: Source, corrections: Sequence[Correction], basis: Tensor | None = None, start: float = 0.0
) -> list[Scores]:
    """Score each correction, whose strengths are 1, and record in it the conditions that it was scored under.

    A step of the horizon that had no target is taken out of each correction, which changes no score.
    This takes one pass over each channel's windows, from the share `start` of them on.
    """
    channels, device = len(source.channels), source.device
    halves = [[_no_score(channels, device) for _ in corrections] for _ in range(2)]
    ranges = coverage.empty_ranges(channels, device)
    tested_steps = torch.zeros(corrections[0].up.shape[2], dtype=torch.bool, device=device)

    def recorded(rows: Rows) -> Rows:
        if rows.observed is None:
            tested_steps.fill_(True)
        else:
            tested_steps.logical_or_(rows.observed.flatten(0, 1).any(0))
        if rows.conditions is not None:
            present, numbers = rows.counts() > 0, rows.of_rows(torch.arange(channels, device=device))
            coverage.widen(ranges, rows.conditions[present], numbers[present])
        return rows

    for half, parts in itertools.groupby(source.parts(start, (start + 1) / 2, 1), key=lambda part: part[0]):
        _add(halves[half], (recorded(rows) for _, rows in parts), corrections, basis)
    for correction in corrections:
        correction.validated = ranges
        correction.up.masked_fill_(~tested_steps, 0)
    scores = list(map(Scores, *halves))
    if not scores[0].whole.error.isfinite().all():
        raise NotFiniteError("the squares of the validation errors overflow; standardise the data")
    return scores


def _no_score(channels: int, device: torch.device) -> Score:
    sums = torch.zeros(5, channels, dtype=torch.float64, device=device)
    return Score._make([*sums, sums.new_zeros(channels, _ALPHA_STEPS + 1)])


def _add(
    scores: Sequence[Score], batches: Iterable[Rows], corrections: Sequence[Correction], basis: Tensor | None
) -> None:
    """Add the batches to each correction's score.

    If the corrections are linear maps on a `basis`, one set of moments scores them all, where that takes
    fewer products. Moments know nothing of gaps or quantiles, so such a batch is scored as it comes. So is
    the first, since a lone batch does not repay their fixed cost.
    """
    by_moments = basis is not None and basis.shape[1] < sum(c.up.shape[:2].numel() for c in corrections)

    def unscored() -> Iterator[Rows]:
        for number, rows in enumerate(batches):
            plain = rows.observed is None and rows.quantiles is None and rows.series is None
            if by_moments and plain and number:
                yield rows
            else:
                _add_rows(scores, rows, corrections)

    if moments := sum_moments(torch.empty(0) if basis is None else basis, unscored()):
        for score, correction in zip(scores, corrections, strict=True):
            gram, rhs = moments.normal_equations(correction.down @ moments.basis, correction.up)
            weights = correction.weights.double()
            score.windows.add_(moments.counts)
            score.targets.add_(moments.counts * moments.cross.shape[2])
            score.error.add_(moments.errors)
            score.agreement.add_((weights * rhs).sum(1))
            score.size.add_((weights[:, None] * gram * weights[..., None]).sum((1, 2)))


def _add_rows(scores: Sequence[Score], rows: Rows, corrections: Sequence[Correction]) -> None:
    def total(values: Tensor) -> Tensor:
        """[B, C, H] -> [channels]"""
        return rows.by_channel(values.sum((0, 2)))

    # In fp64, because the error that a good correction leaves is a small difference of these sums.
    residual = rows.residual.double()
    windows = rows.by_channel(rows.counts().sum(0))
    targets = windows * residual.shape[2] if rows.observed is None else total(rows.observed)
    error = total(residual.square())
    for score, correction in zip(scores, corrections, strict=True):
        change = rows.masked(correction(rows.features, rows.scale, rows.series))
        score.windows.add_(windows)
        score.targets.add_(targets)
        score.error.add_(error)
        score.agreement.add_(total(residual * change))
        score.size.add_(total(change.double().square()))
        if rows.quantiles is not None:
            score.quantile_losses.add_(rows.by_channel(_quantile_losses(rows.quantiles, change)))


def _quantile_losses(quantiles: Quantiles, change: Tensor) -> Tensor:
    """[C, steps of alpha]: the pinball loss, as level * error + relu(-error), summed over the quantiles."""
    errors, levels = quantiles
    losses = []
    for step in range(_ALPHA_STEPS + 1):
        left = errors - step / _ALPHA_STEPS * change[:, :, None]
        losses.append((levels[:, None] * left + (-left).relu()).sum(-1).double().sum((0, 2)))
    return torch.stack(losses, 1)
