"""How good a trained model is: its errors, those of the baselines, and how often its intervals hold."""

import math
from collections.abc import Iterable
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import nn

from dpr.forecaster.baseline_models import SeasonalNaive, fit_ridge
from dpr.forecaster.dataset import Dataset
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.intervals import Coverage, Intervals, sample_size
from dpr.forecaster.level_shifts import level_shifted
from dpr.forecaster.mixture import Mixture
from dpr.forecaster.networks import holding_constants
from dpr.forecaster.seen_rows import Seen
from dpr.forecaster.smoothing import quietly
from dpr.forecaster.summary import BASELINES
from dpr.training.scoring import DPRWatch, Errors, errors_of, score
from dpr.training.windows import Windows, varies

_LEVELS = (50, 80, 90, 95, 99)


def assess(
    name: str,
    model: nn.Module | Mixture,
    data: Dataset,
    batch_size: int,
    levels: Iterable[float],
    baselines: dict[str, dict[str, Any]] | None = None,
) -> Fitted:
    """Choose weights and calibrate intervals on the validation windows, then score on the test windows.

    Coverage is measured at `levels` and the usual ones. `baselines` are their scores, if already known.
    """
    channels, lookback, season, members = data.channels, data.training.lookback, data.season, {}
    levels, counted = sorted({*_LEVELS, *levels}), torch.from_numpy(~channels.constant)
    if isinstance(model, Mixture):
        network = model.learned.get("dprnet")
        mixture, intervals, validation = _calibrate(model, data, batch_size)
        coverage = Coverage(intervals, levels, data.test, counted)
        batches = mixture.batches(data.test, data.values, channels, batch_size)
        with DPRWatch(network or nn.Identity()) as watch:
            each = mixture.errors(batches, data.test, coverage)
        errors, baselines = each["mixture"], {n: each[n].means() for n in BASELINES if n in each}
        members["members"] = {n: {"weight": w} | each[n].means() for n, w in mixture.weights.items()}
    else:
        network, model, mixture = model, holding_constants(model, channels.constant), None
        validation = score(model, data.validation, batch_size)
        intervals = Intervals.calibrate(model, data.validation, batch_size)
        intervals = intervals.floored(model, data.training, batch_size)
        coverage = Coverage(intervals, levels, data.test, counted)
        with DPRWatch(network) as watch:
            errors = errors_of(model, data.test, batch_size, coverage)
    test = errors.means()
    if not math.isfinite(validation["mse"] + test["mse"]):
        raise RuntimeError("the trained model's forecasts of the validation or test rows are not all finite")

    baselines = baselines or _score_baselines(data, batch_size)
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
        "level_shifts": list(compress(channels.names, level_shifted(data.values, lookback, season))),
        **watch.summary(),
        "model": name,
        "lookback": lookback,
        "scored_horizon": data.training.horizon,
        "parameters": sum(p.numel() for p in network.parameters()) if network else 0,
        "device": str(data.series.device),
        "data": data.facts,
        **members,
    }
    known = channels, intervals, lookback, data.name, data.table.options, metrics, (Seen.of(data),)
    return Fitted(network, *known, _series_errors(errors, data), mixture)


def _calibrate(mixture: Mixture, data: Dataset, size: int) -> tuple[Mixture, Intervals, dict[str, float]]:
    """Return the mixture with its weights, its intervals, and its validation errors."""
    windows, most = data.validation, sample_size(data.validation) // 4
    batches = partial(mixture.batches, windows, data.values, data.channels, size)
    sample, rows = list(batches(most)), len(windows.target_rows)
    # Overlapping windows repeat the same errors, and so in part do a table's series.
    forecasts = rows / windows.horizon * math.sqrt(max(1, windows.count_targets()) / rows)
    # A series that has yet to vary has errors of rounding alone, or a scale from the test rows.
    flat = torch.from_numpy(~varies(data.values[: data.split.validation.stop])).to(data.series.device)
    telling = [batch._replace(targets=batch.targets.masked_fill(flat, torch.nan)) for batch in sample]
    mixture = mixture.weighted(telling, forecasts)
    ratios = torch.cat([(mixture.mix(batch) - batch.targets).abs_() / batch.spread for batch in telling])
    errors = mixture.errors(sample if most >= len(windows) else batches(), windows, None)["mixture"]
    return mixture, Intervals.pooling(ratios, forecasts * math.sqrt(windows.horizon)), errors.means()


@quietly()
def _series_errors(errors: Errors, data: Dataset) -> np.ndarray:
    """Each series' MAE and RMSE in its own units, and its MASE, [C, 3]."""
    (mse, mae), std = errors.by_channel(), data.channels.scaler.std
    past = data.values[: data.split.validation.stop]
    seasonal, plain = (np.nanmean(np.abs(past[lag:] - past[:-lag]), 0) for lag in (data.season or 1, 1))
    naive = np.where(seasonal > 0, seasonal, plain)
    return np.stack([mae * std, np.sqrt(mse) * std, np.where(naive > 0, mae * std / naive, np.nan)], 1)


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
