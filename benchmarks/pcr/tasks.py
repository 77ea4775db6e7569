"""The data, backbones and records that the PCR benchmarks share."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import datasets
from dpr import DLinear
from dpr.bench.machine import describe_machine
from dpr.pcr import galaxy_dataset
from dpr.tables.splits import split_rows
from dpr.training.windows import Scaler, Windows

RESULTS = Path(__file__).parents[1] / "results" / "pcr.jsonl"

# Look-back and horizon.
SETS = {
    **dict.fromkeys(["Weather", "ETTh1", "ETTm1", "ETTm2", "Exchange", "VIX", "Traffic20"], (96, 96)),
    **dict.fromkeys(["NABCPU", "Electricity203", "LosSpeed"], (96, 24)),
    "ILI": (24, 24),
    "COVID19": (36, 7),
    "Sunspots": (36, 12),
}


class Task(NamedTuple):
    """The windows of the `tslib` protocol."""

    training: Windows
    validation: Windows
    test: Windows

    @classmethod
    def of(cls, values: np.ndarray, lookback: int = 96, horizon: int = 96, name: str | None = None) -> "Task":
        split = split_rows(len(values), lookback, horizon, "tslib", name)
        series = Scaler.fit(values[split.train]).standardise(values, torch.device("cpu"))
        return cls(*(Windows(series[part], lookback, horizon) for part in split))

    @classmethod
    def galaxy(cls, separation: float, channels: int = 512, steps: int = 12_000, seed: int = 0) -> "Task":
        return cls.of(galaxy_dataset.generate(separation, channels, steps, seed).astype(float))

    @classmethod
    def real(cls, folder: Path, name: str) -> "Task":
        return cls.of(datasets.read(name, folder).to_numpy(), *SETS[name], datasets.SOURCES[name].file)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Look-back, horizon and channels."""
        return self.training.lookback, self.training.horizon, self.training.view.shape[2]


def batches(windows: Windows, most: int | None = None) -> Callable[[], Iterable[tuple[Tensor, Tensor]]]:
    """Batches of about 4,096 rows, of all the windows or of `most` drawn at random."""
    size = max(1, min(64, 4096 // windows.view.shape[2]))
    return lambda: windows.sample(size, most or len(windows))


def least_squares_dlinear(task: Task) -> DLinear:
    """The DLinear with the least squared error on the training windows, from the series' lagged products."""
    lookback, horizon, channels = task.sizes
    view, span = task.training.view, lookback + horizon
    series, count = torch.cat([view[:, 0], view[-1, 1:]]), len(view)
    moments = torch.zeros(span + 1, span + 1, dtype=torch.float64)  # the last is the bias's constant

    def window_sums(values: Tensor) -> Tensor:
        totals = nn.functional.pad(values.double().cumsum(0), (1, 0))
        return totals[count:] - totals[:-count]

    for lag in range(span):
        sums = window_sums(torch.einsum("tc,tc->t", series[: len(series) - lag], series[lag:]))
        moments[:span, :span].diagonal(lag)[:] = moments[:span, :span].diagonal(-lag)[:] = sums
    moments[span, :span] = moments[:span, span] = window_sums(series.sum(1))
    moments[span, span] = count * channels
    known = [*range(lookback), span]
    solution = torch.linalg.solve(moments[known][:, known], moments[known, lookback:span]).T.float()
    model = DLinear(lookback, horizon, channels)
    weights = {
        "trend_weight": solution[:, :-1],
        "remainder_weight": solution[:, :-1],
        "bias": solution[:, -1],
    }
    model.head.load_state_dict(weights)
    return model.eval()


@torch.no_grad()
def mse(model: Callable[[Tensor], Tensor], windows: Windows, most: int | None = None) -> float:
    sums = [((model(x) - y).square().sum().item(), y.numel()) for x, y in batches(windows, most)()]
    return sum(error for error, _ in sums) / sum(count for _, count in sums)


def record(study: str, results: Path = RESULTS, /, **facts: Any) -> None:
    """Print a result, and add it to the results file."""
    line = json.dumps({"study": study, **facts, "cpu": describe_machine()["cpu"], "torch": torch.__version__})
    print(line, flush=True)
    with results.open("a") as file:
        print(line, file=file)
