"""The two fits whose loss is not quadratic, so that they take Adam's steps: a gate, and the joint fit."""

import contextlib
import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dpr.common.adam import adam
from dpr.pcr.batches import Rows, Source
from dpr.pcr.correction import GATE_TENSORS, Correction
from dpr.pcr.routing import Bank

_HIDDEN = 32
_SAMPLE_VALUES = 2**26  # 256 MB of rows
_STEP_ROWS, _MOST_STEPS, _MOST_EPOCHS = 1024, 1500, 40
_GATE_RATE = 3e-3


def offsets_from(weights: Tensor) -> Tensor:
    """Logits that favour a channel's solved experts, and leave the gate able to choose others."""
    return (weights + 0.1).log()  # a small weight stays clear of none, or noise in the gate swaps the two


def train_gate(
    training: Source,
    units: Tensor,
    basis: Tensor,
    pooled: Tensor,
    bank: Bank,
    start: Correction,
    ridge: float,
    rounds: int,
) -> Iterator[Correction]:
    """Train a gate and `start`'s experts on a sample of rows, and yield them after ever longer rounds.

    Features are whitened and residuals have unit size, so that one learning rate suits all data.
    """
    variances, axes = torch.linalg.eigh(pooled)
    deviations = (variances.clamp(min=0) + ridge).sqrt().to(basis)
    axes = basis @ axes.to(basis)
    features, scale, residual, observed, channels = _sample(training, units, axes / deviations)
    unit, scale_unit = (t.square().mean().sqrt().item() or 1.0 for t in (residual, scale))
    features, scale, residual = features.mul_(scale_unit), scale / scale_unit, residual.div_(unit)

    identity, kept = bank.routing == "identity-input", len(deviations)
    model = Correction(
        bank.k,
        down=start.down @ axes * deviations / unit,
        up=start.up.clone(),
        weights=start.weights,
        gate_in=torch.randn(_HIDDEN, kept) / kept**0.5,
        gate_bias=torch.zeros(_HIDDEN),
        gate_out=torch.randn(bank.experts, _HIDDEN) / _HIDDEN,
        offsets=offsets_from(start.weights) * identity,
    ).to(features)
    optimiser = adam(enable_gradients(model, bank), _GATE_RATE)
    steps = max(min(_MOST_STEPS, _MOST_EPOCHS * math.ceil(len(features) / _STEP_ROWS)), rounds)
    done = 0
    for number in range(1, rounds + 1):
        while done < max(number, steps * (number / rounds) ** 3):
            optimiser.param_groups[0]["lr"] = _GATE_RATE * (1 - done / steps)
            some = torch.randint(len(features), (min(_STEP_ROWS, len(features)),), device=features.device)
            with torch.enable_grad():
                change = model(features[some], scale[some], channels[some]) * observed[some]
                (change - residual[some]).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            done += 1
        result = detached(model)
        result.down = result.down @ (axes / deviations).T * unit
        result.gate_in = result.gate_in @ (axes / deviations).T * scale_unit
        yield result


def _sample(training: Source, units: Tensor, projection: Tensor) -> list[Tensor]:
    """Projected features, scales, residuals, masks and channel numbers, a row each, of random batches."""

    def flat(rows: Rows) -> list[Tensor]:
        rows = rows.times(1 / rows.of_rows(units))
        assert rows.scale is not None
        observed = rows.masked(torch.ones_like(rows.residual, dtype=torch.bool))
        numbers = rows.of_rows(torch.arange(len(units), device=units.device))
        parts = rows.features @ projection, rows.scale, rows.residual, observed, numbers
        return [part.flatten(0, 1) for part in parts]

    values = sum(t.numel() for t in flat(next(iter(training))))
    batches = [flat(training.read(batch)) for batch in training.sample(max(1, _SAMPLE_VALUES // values))]
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def train_jointly(
    training: Source, units: Tensor, correction: Correction, optimiser: torch.optim.Optimizer
) -> None:
    """One epoch on the squared error. The backbone stays in evaluation mode, as the experts know it."""
    with torch.enable_grad(), _differentiable_rnns(training.backbone):
        for rows in training:
            if rows.quantiles is not None:
                raise ValueError(
                    "a joint fit trains on the squared error, which would spoil this model's quantiles"
                )
            change = rows.masked(correction(rows.features, rows.scale, rows.series))
            ((change - rows.residual) / rows.of_rows(units)[..., None]).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()


@contextlib.contextmanager
def _differentiable_rnns(backbone: nn.Module) -> Iterator[None]:
    """cuDNN has a backward pass only for an RNN in training mode, which without dropout computes the same."""
    dropouts = {module: module.dropout for module in backbone.modules() if isinstance(module, nn.RNNBase)}
    for rnn in dropouts:
        rnn.training, rnn.dropout = True, 0.0
    try:
        yield
    finally:
        for rnn, dropout in dropouts.items():
            rnn.training, rnn.dropout = False, dropout


def enable_gradients(correction: Correction, bank: Bank) -> list[Tensor]:
    """Make the tensors that take gradient steps require gradients, and return them."""
    names = ["down", "up", *(GATE_TENSORS if bank.gated else ())]
    if bank.routing == "input":
        names.remove("offsets")
    return [correction.get_buffer(name).requires_grad_() for name in names]


def detached(correction: Correction) -> Correction:
    result = copy.deepcopy(correction)
    for tensor in result.buffers():
        tensor.requires_grad_(False)
    return result
