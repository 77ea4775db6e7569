"""How good a mixture is: its errors, those of the baselines, and how often its intervals hold."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from dpr.forecaster.baseline_models import fit_ridge
from dpr.forecaster.calibration import Calibration, calibrate
from dpr.forecaster.dataset import Dataset
from dpr.forecaster.intervals import Intervals
from dpr.forecaster.level_shifts import level_shifted
from dpr.forecaster.members import BASELINES, Learned, Member, suited
from dpr.forecaster.mixture import Mixture
from dpr.forecaster.scores import MIXTURE, Scores, coverage_of, forecasts
from dpr.training.scoring import DPRWatch

_USUAL_LEVELS = (50, 80, 90, 95, 99)


class Assessment(NamedTuple):
    mixture: Mixture
    intervals: Intervals
    recalibrated: Calibration | None  # on the test rows too
    series_errors: np.ndarray  # as `Scores.by_series` gives them
    report: dict[str, Any]


def rivals_of(data: Dataset, batch_size: int) -> dict[str, Member]:
    """What the model is compared with. A lone network also has a ridge regression to beat."""
    rivals = suited(BASELINES, data.panel)
    if data.task.lone_network:
        rivals["ridge"] = Learned(fit_ridge(data.training, data.validation, batch_size))
    return rivals


def assess(
    mixture: Mixture,
    data: Dataset,
    rivals: dict[str, Member],
    batch_size: int,
    levels: Iterable[float],
    intervals: Intervals | None = None,
) -> Assessment:
    """Choose weights and intervals on the validation windows, then score on the test windows.

    After that, they are chosen again on both parts for `predict`, except for a lone network, which is never
    refitted. With `intervals`, nothing is chosen. Coverage is measured at `levels` and the usual ones.
    """
    panel, refits = data.panel, intervals is None and not data.task.lone_network
    rivals = rivals | (mixture.pretrained.rivals() if mixture.pretrained else {})
    batches, validation_sample = forecasts(mixture, panel, data.validation, batch_size)
    if intervals is None:
        weights, intervals = calibrate(mixture, [validation_sample], data)
        mixture = replace(mixture, weights=weights)
    validation = Scores(mixture, batches, panel, data.validation)

    network = nn.Identity() if mixture.network is None else mixture.network
    with DPRWatch(network) as watch:
        batches, test_sample = forecasts(mixture, panel, data.test, batch_size, rivals)
        scores = Scores(mixture, batches, panel, data.test)
    coverage = coverage_of(mixture, intervals, sorted({*_USUAL_LEVELS, *levels}), panel, test_sample)
    recalibrated = calibrate(mixture, [validation_sample, test_sample], data) if refits else None

    test = scores.means()
    baselines = {name: scores.means(name) for name in (*rivals, "ridge") if name in scores.errors}
    shifted = level_shifted(data.values, data.training.lookback, data.season)
    report = {
        "test": test,
        "test_values": data.test.count_targets(),
        "own_units": {
            "model": scores.in_own_units(MIXTURE),
            **{name: scores.in_own_units(name) for name in rivals if name in BASELINES},
        },
        "validation": validation.means(),
        "baselines": baselines,
        "beaten_by": {
            metric: [rival for rival, errors in baselines.items() if errors[metric] < test[metric]]
            for metric in ("mse", "mae")
        },
        "members": {name: scores.means(name) for name in mixture.members},
        "intervals": {"coverage": coverage, "highest_level": intervals.highest_level},
        "level_shifts": list(compress(panel.names, shifted)),
        **watch.summary(),
        "parameters": sum(p.numel() for p in network.parameters()),
        "device": str(data.series.device),
        "data": data.facts,
    }
    if mixture.pretrained:
        report["pretrained"] = mixture.pretrained.report()
    return Assessment(mixture, intervals, recalibrated, scores.by_series(data.split.validation.stop), report)
