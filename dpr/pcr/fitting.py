"""A whole fit: its rounds, and the choice among them. Also the weights of channels that come later."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpr.common.deepcopy import copy_module
from dpr.pcr.alternating import alternate
from dpr.pcr.batches import NotFiniteError, Source
from dpr.pcr.channel_order import depends_on_channel_order
from dpr.pcr.correction import Correction
from dpr.pcr.gradient_descent import detached, enable_gradients, offsets_from, train_gate, train_jointly
from dpr.pcr.moments import collect_moments
from dpr.pcr.outliers import with_huber_weights
from dpr.pcr.routing import Bank, random_weights, solve_weights, zero_unobserved
from dpr.pcr.validation import Scores, held_out_gain, validate

_JOINT_PATIENCE = 3  # epochs


class Fit:
    """Fits a correction to the frozen backbone, and holds the round that is best on validation so far."""

    correction: Correction  # at alpha = 1
    backbone: nn.Module

    def __init__(
        self, training: Source, validation: Source, bank: Bank, rounds: int, max_features: int | None
    ) -> None:
        self.training, self.validation, self.bank = training, validation, bank
        self.rounds: list[dict[str, Any]] = []
        self.scores: list[Scores] = []
        self.kept = 0  # counted from 1

        training.find_series()
        moments = collect_moments(training, max_features)
        validation.channels, validation.names, validation.by_row = (
            training.channels,
            training.names,
            training.by_row,
        )
        ridges, corrections = zip(*alternate(moments, bank, rounds), strict=True)
        basis, pooled = moments.basis, moments.pooled()
        del moments  # validation's are as large
        self.features = basis.shape
        scores = validate(validation, corrections, basis)
        if bank.gated:
            best = min(range(rounds), key=lambda index: scores[index].whole.least_error)
            ridges = (ridges[best],) * rounds
            start = corrections[best]
            corrections = tuple(train_gate(training, basis, pooled, bank, start, ridges[0], rounds))
            scores = validate(validation, corrections)
        for correction, score, ridge in zip(corrections, scores, ridges, strict=True):
            self._offer(training.backbone, correction, score, ridge, joint=False)
        self._without_joint = self.correction, self.kept

    def continue_jointly(self, epochs: int, learning_rate: float) -> None:
        """Train a copy of the backbone together with the experts. Each epoch is one more round."""
        backbone, correction = copy_module(self.backbone), copy.deepcopy(self.correction)
        training, validation = (
            dataclasses.replace(source, backbone=backbone) for source in (self.training, self.validation)
        )
        start, ridge = len(self.rounds), self._best["ridge"]
        correction.up *= self._best["alpha"]
        tensors = [p.requires_grad_() for p in backbone.parameters() if p.is_floating_point()]
        optimiser = torch.optim.Adam(tensors + enable_gradients(correction, self.bank), learning_rate)
        while len(self.rounds) < min(start + epochs, max(self.kept, start) + _JOINT_PATIENCE):
            try:
                train_jointly(training, correction, optimiser)
                if self.bank.routing == "persistent":
                    correction.weights = solved_weights(training, correction, self.bank, ridge)
                (score,) = validate(validation, [correction])
            except NotFiniteError as error:  # the same batches were finite for the frozen backbone
                raise RuntimeError("the joint fit diverged; try a lower learning_rate") from error
            self._offer(copy_module(backbone), detached(correction), score, ridge, joint=True)

    def finish(self) -> dict[str, Any]:
        """Give the kept correction its alpha, or 0 if it fails on held-out rows. Return the report."""
        frozen = self.scores[0].whole
        frozen_mse, gain = frozen.error / frozen.targets, held_out_gain(self.scores) / frozen.targets
        if gain < 0 and self._best["joint"]:
            self.backbone, (self.correction, self.kept) = self.training.backbone, self._without_joint
            joint_rounds = sum(each["joint"] for each in self.rounds)
            gain = held_out_gain(self.scores[:-joint_rounds]) / frozen.targets
        best = self._best if gain >= 0 else self._best | {"alpha": 0.0, "validation_mse": frozen_mse}
        self.backbone.requires_grad_(False)
        self.correction.alpha.fill_(best["alpha"])
        training = dataclasses.replace(self.training, backbone=self.backbone)
        if self.bank.gated:
            self.correction.weights = _mean_mixture(training, self.correction)
        return {
            **best,
            "frozen_validation_mse": frozen_mse,
            "held_out_mse": frozen_mse - gain,
            "best_round": self.kept,
            "rounds": self.rounds,
            "head_features": self.features[0],
            "kept_features": self.features[1],
            "parameters": sum(t.numel() for t in self.correction.buffers()),
            "by_position": depends_on_channel_order(training),
            "by_row": training.by_row,
        }

    @property
    def _best(self) -> dict[str, Any]:
        return self.rounds[self.kept - 1]

    def _offer(
        self, backbone: nn.Module, correction: Correction, scores: Scores, ridge: float, joint: bool
    ) -> None:
        whole = scores.whole
        mse = whole.least_error / whole.targets
        self.scores.append(scores)
        self.rounds.append({"validation_mse": mse, "alpha": whole.alpha, "ridge": ridge, "joint": joint})
        if not self.kept or mse < self._best["validation_mse"]:
            self.backbone, self.correction, self.kept = backbone, correction, len(self.rounds)


def solved_weights(source: Source, correction: Correction, bank: Bank, ridge: float) -> Tensor:
    """[C, E]: the best weights for these experts, from one pass and one solve."""
    maps = (correction.down.mT @ correction.up).flatten(1).double()
    gram = rhs = counts = maps.new_zeros(())
    for rows in with_huber_weights(source):
        codes = correction.codes(rows.scaled(rows.features))
        outputs = torch.einsum("bcer,erh->ebch", codes, correction.up)
        outputs = rows.masked(outputs).permute(2, 0, 1, 3).flatten(2).double()  # [C, E, B * H]
        gram = gram + rows.by_channel(outputs @ outputs.mT)
        rhs = rhs + rows.by_channel(outputs @ rows.residual.transpose(0, 1).flatten(1)[..., None].double())
        counts = counts + rows.by_channel(rows.counts().sum(0))
    gram = gram + ridge * counts[:, None, None] * (maps @ maps.T)
    return zero_unobserved(solve_weights(gram, rhs[..., 0], bank.k), counts, bank).to(correction.up)


def extend(correction: Correction, bank: Bank, source: Source, new: Sequence[int], ridge: float) -> None:
    """Append the rows of the channels at positions `new` in `source`'s batches."""
    if bank.drawn:
        weights = random_weights(source.channels or 0, bank).to(correction.weights)
    else:
        weights = solved_weights(source, correction, bank, ridge)
    if bank.gated:
        newcomers = copy.deepcopy(correction)
        newcomers.offsets = offsets_from(weights) * (bank.routing == "identity-input")
        weights = _mean_mixture(source, newcomers)
        correction.offsets = torch.cat([correction.offsets, newcomers.offsets[list(new)]])
    correction.weights = torch.cat([correction.weights, weights[list(new)]])


def _mean_mixture(source: Source, correction: Correction) -> Tensor:
    batches = map(source.read, source.sample(64))
    total = sum(rows.by_channel(correction.mixture(rows.features, rows.series).sum(0)) for rows in batches)
    assert isinstance(total, Tensor)
    return (total / total.sum(1, keepdim=True)).nan_to_num()  # a named series may have no row among these
