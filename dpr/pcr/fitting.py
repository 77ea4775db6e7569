"""A whole fit: its rounds, and the choice among them. Also the fit of channels that come later."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpr.common.deepcopy import copy_module
from dpr.pcr.alternating import alternate
from dpr.pcr.batches import NotFiniteError, Rows, Source
from dpr.pcr.channel_order import depends_on_channel_order
from dpr.pcr.correction import Correction
from dpr.pcr.gradient_descent import detached, enable_gradients, offsets_from, train_gate, train_jointly
from dpr.pcr.moments import collect_moments
from dpr.pcr.outliers import with_huber_weights
from dpr.pcr.record import FitRecord, Round
from dpr.pcr.routing import Bank, random_weights, solve_weights, zero_unobserved
from dpr.pcr.validation import Judge, Score, Scores, validate

_JOINT_PATIENCE = 3  # epochs
_SOLVED_SHARE = 2 / 3  # of a new channel's windows; the rest are held out to test its weights
_LEAST_HELD_OUT = 4  # windows, so that each half has more than one
LEAST_NEW_WINDOWS = 3 * _LEAST_HELD_OUT


class Candidate(NamedTuple):
    backbone: nn.Module
    correction: Correction  # with strengths of 1


class Fit:
    """Fits a correction to the frozen backbone, and holds the round that is best on validation so far."""

    kept: Candidate
    kept_round: int  # counted from 0

    def __init__(
        self,
        training: Source,
        validation: Source,
        bank: Bank,
        judge: Judge,
        rounds: int,
        max_features: int | None,
    ) -> None:
        self.training, self.validation, self.bank, self.judge = training, validation, bank, judge
        self.rounds: list[Round] = []
        self.scores: list[Scores] = []

        moments = collect_moments(training, max_features)
        self.trained = moments.counts > 0
        self.units = moments.equalise() if judge.per_series else moments.basis.new_ones(len(self.trained))
        ridges, corrections = zip(*alternate(moments, bank, rounds), strict=True)
        self.basis, pooled = moments.basis, moments.pooled()
        del moments  # validation's are as large
        scores = validate(validation, corrections, self.basis)
        if not scores[0].whole.targets.any():
            raise ValueError("every validation target is missing")
        if bank.gated:
            best = judge.best_round([each.whole for each in scores])
            start, ridge = corrections[best], ridges[best]
            corrections = tuple(
                train_gate(training, self.units, self.basis, pooled, bank, start, ridge, rounds)
            )
            ridges, scores = (ridge,) * rounds, validate(validation, corrections)
        for correction, score, ridge in zip(corrections, scores, ridges, strict=True):
            self._offer(Candidate(training.backbone, correction), score, ridge, joint=False)
        self._without_joint = self.kept, self.kept_round

    def continue_jointly(self, epochs: int, learning_rate: float) -> None:
        """Train a copy of the backbone together with the experts. Each epoch is one more round."""
        backbone, correction = copy_module(self.kept.backbone), copy.deepcopy(self.kept.correction)
        training, validation = (
            dataclasses.replace(source, backbone=backbone) for source in (self.training, self.validation)
        )
        start, best = len(self.rounds), self.rounds[self.kept_round]
        correction.up *= best.alpha
        tensors = [p.requires_grad_() for p in backbone.parameters() if p.is_floating_point()]
        optimiser = torch.optim.Adam(tensors + enable_gradients(correction, self.bank), learning_rate)
        for _ in range(epochs):
            epochs_without_gain = len(self.rounds) - max(self.kept_round + 1, start)
            if epochs_without_gain >= _JOINT_PATIENCE:
                break
            try:
                train_jointly(training, self.units, correction, optimiser)
                if self.bank.routing == "persistent":
                    correction.weights = solved_weights(
                        training, correction, self.bank, best.ridge, self.judge
                    )
                (score,) = validate(validation, [correction])
            except NotFiniteError as error:  # the same batches were finite for the frozen backbone
                raise RuntimeError("the joint fit diverged; try a lower learning_rate") from error
            self._offer(Candidate(copy_module(backbone), detached(correction)), score, best.ridge, joint=True)

    def finish(self) -> FitRecord:
        """Give the kept correction its strengths, or zeros if it fails on held-out rows."""
        judge, frozen = self.judge, self.scores[0].whole
        held_out = judge.held_out(self.scores)
        if held_out.harms and self.rounds[self.kept_round].joint:
            self.kept, self.kept_round = self._without_joint
            held_out = judge.held_out(self.scores[: sum(not each.joint for each in self.rounds)])

        (backbone, correction), score = self.kept, self.scores[self.kept_round].whole
        strengths = torch.zeros_like(score.error) if held_out.harms else judge.strengths(score)
        correction.alpha = strengths.to(correction.up).contiguous()
        training = dataclasses.replace(self.training, backbone=backbone.requires_grad_(False))
        if self.bank.gated:
            correction.weights = _mean_mixture(training, correction)
        error = score.error_at(strengths)
        return FitRecord(
            rounds=self.rounds,
            best_round=self.kept_round + 1,
            head_features=self.basis.shape[0],
            kept_features=self.basis.shape[1],
            by_position=depends_on_channel_order(training),
            by_row=training.named_rows,
            frozen_validation_mse=_mse(frozen.error, frozen),
            validation_mse=_mse(error, frozen),
            held_out_mse=_mse(held_out.error, frozen),
            mse_ratio=judge.ratio(error, frozen.error),
            held_out_mse_ratio=held_out.mse_ratio,
            per_series=judge.per_series,
            series_mse=_series_mse(training.channels, frozen, error),
        )

    def untested(self) -> list[str]:
        """The channels that had training targets, and are left uncorrected for want of validation targets."""
        missing = self.trained & (self.scores[0].whole.targets == 0) & (self.kept.correction.alpha == 0)
        return list(itertools.compress(self.training.channels, missing.tolist()))

    def _offer(self, candidate: Candidate, scores: Scores, ridge: float, joint: bool) -> None:
        whole = scores.whole
        strengths = self.judge.strengths(whole)
        self.scores.append(scores)
        self.rounds.append(
            Round(_mse(whole.error_at(strengths), whole), strengths.mean().item(), ridge, joint)
        )
        best = self.judge.best_round([each.whole for each in self.scores])
        if best == len(self.rounds) - 1:
            self.kept, self.kept_round = candidate, best


def solved_weights(
    batches: Iterable[Rows], correction: Correction, bank: Bank, ridge: float, judge: Judge
) -> Tensor:
    """[C, E]: the best weights for these experts, from one pass and one solve."""
    maps = (correction.down.mT @ correction.up).flatten(1).double()
    channels, experts = len(correction.alpha), len(maps)
    gram, rhs = maps.new_zeros(channels, experts, experts), maps.new_zeros(channels, experts, 1)
    counts, errors = maps.new_zeros(2, channels)
    for rows in with_huber_weights(batches):
        codes = correction.codes(rows.scaled(rows.features))
        outputs = torch.einsum("bcer,erh->ebch", codes, correction.up)
        outputs = rows.masked(outputs).permute(2, 0, 1, 3).flatten(2).double()  # [C, E, B * H]
        gram += rows.by_channel(outputs @ outputs.mT)
        rhs += rows.by_channel(outputs @ rows.residual.transpose(0, 1).flatten(1)[..., None].double())
        counts += rows.by_channel(rows.counts().sum(0))
        errors += rows.by_channel(rows.residual.double().square().mean(2).sum(0))
    # The fit's ridge is for each window, in a unit that is about the size of the channel's error.
    penalties = ridge * (errors if judge.per_series else counts)
    gram += penalties[:, None, None] * (maps @ maps.T)
    return zero_unobserved(solve_weights(gram, rhs[..., 0], bank.k), counts, bank).to(correction.up)


class Newcomers(NamedTuple):
    correction: Correction  # of the new channels alone
    series_mse: dict[str, list[float]]
    untested: list[str]  # those with too few windows


def fit_newcomers(
    source: Source, new: Sequence[int], fitted: Correction, bank: Bank, record: FitRecord
) -> Newcomers:
    """Fit the batches' channels at positions `new` on their first windows, and test them on the rest."""
    channels, judge = len(source.channels), Judge(per_series=True)
    correction = fitted.with_channels([0] * channels)
    correction.alpha.fill_(1)
    if bank.drawn:
        correction.weights = random_weights(channels, bank).to(correction.up)
    else:
        first = (rows for _, rows in source.parts(0, _SOLVED_SHARE))
        correction.weights = solved_weights(
            first, correction, bank, record.kept.ridge, Judge(record.per_series)
        )
    if bank.routing == "identity-input":
        correction.offsets = offsets_from(correction.weights)
    if bank.gated:
        correction.weights = _mean_mixture(source, correction)

    (scores,) = validate(source, [correction], start=_SOLVED_SHARE)
    has_every_step = torch.equal(correction.up, fitted.up)  # `validate` takes out a step without a target
    enough = (scores.whole.windows >= _LEAST_HELD_OUT) & has_every_step
    tested = enough & torch.isin(torch.arange(channels), torch.tensor(new)).to(enough)
    scores = Scores(*(half.only(tested) for half in scores))
    whole, held_out = scores.whole, judge.held_out([scores])
    helps = held_out.mse_ratio < 1 and not held_out.harms
    strengths = judge.strengths(whole) if helps else torch.zeros_like(whole.error)
    correction.alpha = strengths.to(correction.up)
    errors = _series_mse(source.channels, whole, whole.error_at(strengths))
    untested = [source.channels[index] for index in new if not enough[index]]
    return Newcomers(correction.with_channels(new), errors, untested)


def _mse(errors: Tensor, score: Score) -> float:
    return (errors.sum() / score.targets.sum()).item()


def _series_mse(channels: Sequence[str], frozen: Score, error: Tensor) -> dict[str, list[float]]:
    """The MSE before and after, of each channel that had a target."""
    pairs = torch.stack([frozen.error, error], 1) / frozen.targets[:, None]
    counts = frozen.targets.tolist()
    return {name: pair for name, pair, count in zip(channels, pairs.tolist(), counts, strict=True) if count}


def _mean_mixture(source: Source, correction: Correction) -> Tensor:
    batches = map(source.read, source.sample(64))
    total = sum(rows.by_channel(correction.mixture(rows.features, rows.series).sum(0)) for rows in batches)
    assert isinstance(total, Tensor)
    return (total / total.sum(1, keepdim=True)).nan_to_num()  # a named series may have no row among these
