"""The five methods. Each returns its test errors, its fit's CPU time, and the size of what it would save.

The head and DPR, and PCR on Chronos-Bolt, reuse one pass of the frozen model, and each is charged for it.
Validation chose the lowest or highest rate of the head or DPR in about a quarter of the recorded cases.
"""

import copy
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from benchmarks.pcr.pretrained.problem import BATCH_ROWS, Problem
from dpr import PCR, attach_dpr

Result = dict[str, Any]
Forward = Callable[[Any, str, Tensor], Tensor]  # a model, a split and the numbers of its rows -> forecasts

RATES = {
    "head": (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2),
    "dpr": (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1),
    "lora": (3e-4, 1e-3, 3e-3),
}


def zero_shot(problem: Problem) -> Result:
    errors = _errors(problem, problem.model(), problem.through_head, "test")
    rows = {split: len(targets) for split, (_, targets) in problem.rows.items()}
    return {"test": errors, "seconds": 0.0, "bytes": 0, "channels": problem.channels, "rows": rows}


@torch.no_grad()
def pcr(problem: Problem) -> Result:
    model = problem.model()
    saved = problem.replay(model)
    training, validation, test = map(problem.batches, ("training", "validation", "test"))
    started = time.process_time()
    corrected = PCR(model)
    report = corrected.fit(training, validation)
    seconds = time.process_time() - started
    outputs = (corrected(x, series=series[0]) if series else corrected(x) for x, _, *series in test)
    forecast = torch.cat(list(map(problem.backbone.forecast, outputs)))
    with tempfile.TemporaryDirectory() as folder:
        corrected.save_correction(path := Path(folder, "pcr.safetensors"))
        size = path.stat().st_size
    return {
        "test": problem.backbone.errors(forecast, problem.rows["test"][1]),
        "seconds": seconds + saved,
        "bytes": size,
        **{
            name: report[name]
            for name in ("alpha", "frozen_validation_mse", "validation_mse", "held_out_mse")
        },
    }


def head(problem: Problem) -> Result:
    model = problem.model()
    model.get_submodule(problem.backbone.head).requires_grad_()
    return _train_on_features(problem, model, RATES["head"])


def dpr(problem: Problem) -> Result:
    model = problem.model()
    torch.manual_seed(0)
    attach_dpr(model)
    return _train_on_features(problem, model, RATES["dpr"])


def lora(problem: Problem, rates: Sequence[float] = RATES["lora"]) -> Result:
    """Its time is that of one rate."""
    import peft  # type: ignore[import-not-found, unused-ignore]

    def forward(model: Any, split: str, rows: Tensor) -> Tensor:
        return problem.call(model, problem.rows[split][0][rows])

    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(problem.backbone.lora_targets))
    result = _train(problem, peft.inject_adapter_in_model(config, problem.model()).eval(), forward, rates)
    return result | {"seconds": result["seconds"] / len(rates)}


def _train_on_features(problem: Problem, model: Any, rates: Sequence[float]) -> Result:
    result = _train(problem, model, problem.through_head, rates)
    return result | {"seconds": result["seconds"] + problem.frozen_seconds}


def _train(problem: Problem, start: Any, forward: Forward, rates: Sequence[float]) -> Result:
    """One pass of Adam for each rate. Validation chooses among the results and the frozen model, rate 0."""
    models, targets = {0.0: start}, problem.rows["training"][1]
    losses = {0.0: _errors(problem, problem.model(), problem.through_head, "validation")["loss"]}
    batches = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0)).split(BATCH_ROWS)
    started = time.process_time()
    for rate in rates:
        models[rate] = model = copy.deepcopy(start)
        optimiser = torch.optim.Adam(_trained(model).values(), fused=True)
        for step, rows in enumerate(batches):
            optimiser.param_groups[0]["lr"] = rate * (1 - step / len(batches))
            problem.backbone.loss(forward(model, "training", rows), targets[rows]).backward()
            torch.nn.utils.clip_grad_norm_(_trained(model).values(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
        losses[rate] = _errors(problem, model, forward, "validation")["loss"]
    seconds, best = time.process_time() - started, min(losses, key=losses.__getitem__)
    return {
        "test": _errors(problem, models[best], forward, "test"),
        "seconds": seconds,
        "bytes": len(safetensors.torch.save(_trained(models[best]))),
        "rate": best,
        "validation_losses": losses,
    }


def _trained(model: Any) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def _errors(problem: Problem, model: Any, forward: Forward, split: str) -> dict[str, float]:
    targets = problem.rows[split][1]
    forecasts = [forward(model, split, rows) for rows in torch.arange(len(targets)).split(BATCH_ROWS)]
    return problem.backbone.errors(torch.cat(forecasts), targets)
