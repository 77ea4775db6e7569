"""How good a trained network is: its errors, those of the baselines, and how often its intervals hold."""

import math
from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch
from torch import nn

from dpr.forecaster.baseline_models import SeasonalNaive, fit_ridge
from dpr.forecaster.dataset import Dataset
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.intervals import Coverage, Intervals
from dpr.forecaster.networks import holding_constants
from dpr.forecaster.seen_rows import Seen
from dpr.training.scoring import DPRWatch, score
from dpr.training.windows import Windows

_LEVELS = (50, 80, 90, 95, 99)


def assess(
    name: str,
    network: nn.Module,
    data: Dataset,
    batch_size: int,
    levels: Iterable[float],
    baselines: dict[str, dict[str, Any]] | None = None,
) -> Fitted:
    """Calibrate intervals on the validation windows, then score everything on the test windows.

    Coverage is measured at `levels` and the usual ones. `baselines` are their scores, if already known.
    """
    model = holding_constants(network, data.channels.constant)
    validation = score(model, data.validation, batch_size)
    intervals = Intervals.calibrate(model, data.validation, batch_size).floored(
        model, data.training, batch_size
    )
    levels = sorted({*_LEVELS, *levels})
    coverage = Coverage(intervals, levels, data.test, torch.from_numpy(~data.channels.constant))
    with DPRWatch(network) as watch:
        test = score(model, data.test, batch_size, coverage)
    if not math.isfinite(validation["mse"] + test["mse"]):
        raise RuntimeError("the trained model's forecasts of the validation or test rows are not all finite")

    baselines, lookback = baselines or _score_baselines(data, batch_size), data.training.lookback
    ending = Windows(data.series[-2 * lookback :], lookback, 0)  # with rows to fill its gaps from
    last, _ = ending.take(torch.tensor([len(ending) - 1], device=data.series.device))
    shifted = intervals.shifted(last)[0] & ~data.channels.constant
    metrics = {
        "test": test,
        "test_values": data.test.count_targets(),
        "validation": validation,
        "baselines": baselines,
        "beaten_by": {
            metric: [rival for rival, scores in baselines.items() if scores[metric] < test[metric]]
            for metric in ("mse", "mae")
        },
        "intervals": {"coverage": coverage.percentages(), "highest_level": intervals.highest_level},
        "level_shifts": list(compress(data.channels.names, shifted)),
        **watch.summary(),
        "model": name,
        "lookback": lookback,
        "horizon": data.training.horizon,
        "parameters": sum(p.numel() for p in network.parameters()),
        "device": str(data.series.device),
        "data": data.facts,
    }
    seen = (Seen.of(data),)
    return Fitted(network, data.channels, intervals, lookback, data.name, data.table.options, metrics, seen)


def _score_baselines(data: Dataset, batch_size: int) -> dict[str, dict[str, Any]]:
    test, horizon, season = data.test, data.test.horizon, data.season or 1
    seasonal = test
    if season > test.lookback:  # the same targets, from a past that is long enough
        rows = slice(data.split.test.start + test.lookback - season, data.split.test.stop)
        seasonal = Windows(data.series, season, horizon).within(rows)
    ridge = fit_ridge(data.training, data.validation, batch_size)
    return {
        "last_value": score(SeasonalNaive(1, horizon), test, batch_size),
        "seasonal_naive": score(SeasonalNaive(season, horizon), seasonal, batch_size) | {"season": season},
        "ridge": score(holding_constants(ridge, data.channels.constant), test, batch_size)
        | {"penalty": ridge.penalty},
    }
