"""The five methods. Each returns its test errors, its fit's CPU time, and the size of what it would save.

The head and DPR, and PCR on Chronos-Bolt, reuse one pass of the frozen model, and each is charged for it.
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

from benchmarks.pcr.pretrained.problem import INFERENCE_ROWS, Problem
from benchmarks.pcr.pretrained.report import mean_ratio
from dpr import PCR, attach_dpr

Result = dict[str, Any]
Forward = Callable[[Any, str, Tensor], Tensor]  # a model, a split and the numbers of its rows -> forecasts

BATCH_ROWS = 64
RATES = {
    "head": (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2),
    "dpr": (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1),
    "lora": (1e-3,),  # the best of 3e-4, 1e-3 and 3e-3 on ETTm2's validation rows, at a context of 256
}


def zero_shot(problem: Problem) -> Result:
    errors = _errors(problem, problem.model(), problem.through_head, "test")
    rows = {split: len(each.targets) for split, each in problem.rows.items()}
    return {"test": errors, "rows": rows, "seconds_per_row": problem.frozen["test"].seconds / rows["test"]}


@torch.no_grad()
def pcr(problem: Problem) -> Result:
    model = problem.model()
    saved = problem.replay(model)
    training, validation, test = map(problem.batches, ("training", "validation", "test"))
    started = time.process_time()
    corrected = PCR(model)
    report = corrected.fit(training, validation)
    seconds = time.process_time() - started
    outputs = (corrected(x, series=series) for x, _, series in test)
    forecast = torch.cat(list(map(problem.backbone.forecast, outputs)))
    with tempfile.TemporaryDirectory() as folder:
        corrected.save_correction(path := Path(folder, "pcr.safetensors"))
        size = path.stat().st_size
    return {
        "test": problem.errors(forecast, "test"),
        "seconds": seconds + saved,
        "bytes": size,
        **{name: report[name] for name in ("alpha", "mse_ratio", "held_out_mse_ratio")},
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


def lora(problem: Problem) -> Result:
    import peft  # type: ignore[import-not-found, unused-ignore]

    def forward(model: Any, split: str, rows: Tensor) -> Tensor:
        return problem.call(model, problem.rows[split].contexts[rows])

    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(problem.backbone.lora_targets))
    model = peft.inject_adapter_in_model(config, problem.model()).eval()
    return _train(problem, model, forward, RATES["lora"])


def _train_on_features(problem: Problem, model: Any, rates: Sequence[float]) -> Result:
    result = _train(problem, model, problem.through_head, rates)
    return result | {"seconds": result["seconds"] + problem.frozen_seconds}


def _train(problem: Problem, start: Any, forward: Forward, rates: Sequence[float]) -> Result:
    """One pass of Adam for each rate. Validation chooses among the results and the frozen model, rate 0."""
    models, losses, (_, targets, series) = {0.0: start}, {0.0: 1.0}, problem.rows["training"]
    frozen = _errors(problem, problem.model(), problem.through_head, "validation")["loss"]
    batches = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0)).split(BATCH_ROWS)
    started = time.process_time()
    for rate in rates:
        models[rate] = model = copy.deepcopy(start)
        optimiser = torch.optim.Adam(_trained(model).values(), fused=True)
        for step, rows in enumerate(batches):
            optimiser.param_groups[0]["lr"] = rate * (1 - step / len(batches))
            units = problem.deviations[series[rows], None]  # so that the series count equally
            forecast = forward(model, "training", rows) / units[..., None]
            problem.backbone.loss(forecast, targets[rows] / units).mean().backward()
            torch.nn.utils.clip_grad_norm_(_trained(model).values(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
        losses[rate] = mean_ratio(_errors(problem, model, forward, "validation")["loss"], frozen)
    seconds, best = time.process_time() - started, min(losses, key=losses.__getitem__)
    return {
        "test": _errors(problem, models[best], forward, "test"),
        "seconds": seconds,
        "bytes": len(safetensors.torch.save(_trained(models[best]))),
        "rate": best,
        "validation_loss_ratios": losses,
    }


def _trained(model: Any) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def _errors(problem: Problem, model: Any, forward: Forward, split: str) -> dict[str, list[float]]:
    batches = torch.arange(len(problem.rows[split].targets)).split(INFERENCE_ROWS)
    return problem.errors(torch.cat([forward(model, split, rows) for rows in batches]), split)
