"""PCR's fit against minibatch Adam on the same model, to the same validation loss.

    python -m benchmarks.pcr.adam galaxy --rates 0.02 0.05 0.1 --logit-rates 0.02 0.06 --steps 200
    python -m benchmarks.pcr.adam galaxy --rates 0.05 --logit-rates 0.06 --steps 200 800 --race 256 1024

The first form tunes Adam. The second times it, and PCR's fit on that many random training windows. In place
of "galaxy" (s = 1), a folder that holds weather.csv.gz runs Weather. The backbone is a least-squares DLinear.
Both times run from the frozen backbone to an alpha chosen in one pass over the same validation windows.
PCR's includes its search over four ridges. Adam's is of one run at the given rates, with no search.
"""

import argparse
import itertools
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.pcr.tasks import Task, batches, least_squares_dlinear, record
from dpr import PCR

STEP_ROWS, VALIDATION_ROWS = 2048, 65_536
DENSE_SHARE = 0.3  # of the steps have all experts active: with none, channels keep their first two


class Experts(nn.Module):
    """DLinear plus four experts of rank 16, mixed by a softmax over each channel's k largest logits."""

    def __init__(self, backbone: nn.Module, lookback: int, horizon: int, channels: int) -> None:
        super().__init__()
        self.backbone, self.k = backbone.requires_grad_(False), 4
        self.down = nn.Parameter(torch.randn(lookback, 64) / lookback**0.5)
        self.up = nn.Parameter(torch.zeros(64, horizon))
        self.logits = nn.Parameter(0.1 * torch.randn(channels, 4))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The frozen forecast and its correction, each [B, C, H]."""
        kept, indices = self.logits.topk(self.k)
        weights = torch.zeros_like(self.logits).scatter(1, indices, kept.softmax(1))
        x = x.mT.contiguous()
        codes = (x @ self.down) * weights.repeat_interleave(16, 1)
        return self.backbone(x.mT).mT, codes @ self.up


def adam(task: Task, backbone: nn.Module, seed: int, steps: int, rate: float, logit_rate: float) -> Experts:
    torch.manual_seed(seed)
    model, windows = Experts(backbone, *task.sizes), STEP_ROWS // task.sizes[2]
    groups: list[dict[str, Any]] = [{"params": [model.down, model.up]}]
    optimiser = torch.optim.Adam([*groups, {"params": [model.logits], "lr": logit_rate}], rate, fused=True)
    decay = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 2 * (1 - step / steps)))
    for step in range(steps):
        model.k = 4 if step < DENSE_SHARE * steps else 2
        x, y = task.training.take(torch.randint(len(task.training), (windows,)))
        nn.functional.mse_loss(torch.add(*model(x)), y.mT.contiguous()).backward()
        optimiser.step()
        optimiser.zero_grad()
        decay.step()
    return model


@torch.no_grad()
def best_mse(model: Experts, validation: list[tuple[Tensor, Tensor]]) -> float:
    sums = torch.zeros(3, dtype=torch.float64)
    for x, y in validation:
        forecast, change = model(x)
        residual, change = (y.mT - forecast).flatten(), change.flatten()
        sums += torch.stack([residual @ residual, residual @ change, change @ change])
    frozen, agreement, size = (sums / sum(y.numel() for _, y in validation)).tolist()
    alpha = min(max(agreement / size, 0), 1)
    return frozen - alpha * (2 * agreement - alpha * size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data")
    parser.add_argument("--rates", nargs="+", type=float, required=True)
    parser.add_argument("--logit-rates", nargs="+", type=float, required=True)
    parser.add_argument("--steps", nargs="+", type=int, required=True)
    parser.add_argument("--race", nargs="+", type=int, default=[])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    name = "galaxy" if args.data == "galaxy" else "weather"
    task = Task.galaxy(1) if name == "galaxy" else Task.real(Path(args.data), name)
    backbone = least_squares_dlinear(task)
    validation = list(batches(task.validation, VALIDATION_ROWS // task.sizes[2])())
    if args.race:  # each method's first call loads code
        PCR(backbone).fit(validation[:1], validation[:1], rounds=1)
        adam(task, backbone, 0, 2, 0.01, 0.01)
    for seed in args.seeds:
        for most in args.race:
            started = time.perf_counter()
            report = PCR(backbone).fit(batches(task.training, most), validation, seed=seed)
            facts = {"seconds": time.perf_counter() - started, "validation_mse": report["validation_mse"]}
            record("race", set=name, method="pcr", seed=seed, most_windows=most, **facts)
        for steps, rate, logit_rate in itertools.product(args.steps, args.rates, args.logit_rates):
            started = time.perf_counter()
            error = best_mse(adam(task, backbone, seed, steps, rate, logit_rate), validation)
            facts = {"steps": steps, "rate": rate, "logit_rate": logit_rate, "validation_mse": error}
            facts |= {"seconds": time.perf_counter() - started} if args.race else {}
            record("race" if args.race else "tuning", set=name, method="adam", seed=seed, **facts)
