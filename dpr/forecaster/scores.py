"""A mixture's errors over a set of windows, beside those of its members and rivals."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from dpr.forecaster.calibration import Sample, sample_size
from dpr.forecaster.dataset import Panel
from dpr.forecaster.intervals import Coverage, Intervals
from dpr.forecaster.members import Member
from dpr.forecaster.mixture import Batch, Mixture
from dpr.forecaster.smoothing import quietly
from dpr.training.scoring import Errors
from dpr.training.windows import Windows, varies

MIXTURE = "mixture"


def forecasts(
    mixture: Mixture,
    panel: Panel,
    windows: Windows,
    batch_size: int,
    rivals: Mapping[str, Member] | None = None,
) -> tuple[Iterable[Batch], Sample]:
    """The batches to score, and a sample for the intervals, which on most tables is all of them."""
    most = sample_size(windows)
    sample = Sample(windows, list(mixture.batches(panel, windows, batch_size, most, rivals)))
    if most >= mixture.affordable(windows):
        return sample.batches, sample
    return mixture.batches(panel, windows, batch_size, rivals=rivals, with_spread=False), sample


def coverage_of(
    mixture: Mixture, intervals: Intervals, levels: Sequence[float], panel: Panel, sample: Sample
) -> dict[str, float]:
    """The percentage of the known targets that each level's interval holds."""
    coverage = Coverage(intervals, levels, torch.from_numpy(~panel.unsteady))
    for batch in sample.batches:
        point, spread, widths = mixture.mix(batch)
        coverage.add(point, spread, batch.targets, widths)
    return coverage.percentages()


def mean_errors(mixture: Mixture, panel: Panel, windows: Windows, batch_size: int) -> dict[str, float]:
    batches = mixture.batches(panel, windows, batch_size, with_spread=False)
    return Scores(mixture, batches, panel, windows).means()


class Scores:
    """The errors of the "mixture", and of each forecast in the batches as it would serve alone."""

    def __init__(self, mixture: Mixture, batches: Iterable[Batch], panel: Panel, windows: Windows) -> None:
        self._panel = panel
        self.errors: dict[str, Errors] = defaultdict(lambda: Errors(windows))
        series = len(panel.names)
        self._signed: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(series))
        self._counts, self._volumes = np.zeros(series), np.zeros(series)
        for batch in batches:
            targets = batch.targets
            points = {name: forecast.point for name, forecast in batch.members.items()}
            for name, point in {**points, MIXTURE: mixture.mix(batch).point}.items():
                difference = point.where(point.isfinite(), batch.last_value) - targets
                self._signed[name] += difference.nansum((0, 1), dtype=torch.float64).cpu().numpy()
                self.errors[name].add(difference.abs_(), targets)
            self._counts += (~targets.isnan()).sum((0, 1)).cpu().numpy()
            self._volumes += np.nansum(np.abs(panel.scaler.restore(targets)), (0, 1))

    def means(self, name: str = MIXTURE) -> dict[str, float]:
        """The "mse", the "mae" and the "windows", in standardised units."""
        return self.errors[name].means()

    def in_own_units(self, name: str) -> dict[str, float | None]:
        """The "mae", the "wape" in per cent and the "bias", over the series that are not constant."""
        counted, std = varies(self._panel.values) & (self._counts > 0), self._panel.scaler.std
        if not counted.any():
            return {}
        absolute = (self.errors[name].by_channel()[1] * self._counts * std)[counted].sum()
        signed = (self._signed[name] * std)[counted].sum()
        count, volume = self._counts[counted].sum(), self._volumes[counted].sum()
        # Actual values of zero come back from their standardised form with a rounding error.
        all_zero = volume < 1e-6 * (self._counts * std)[counted].sum()
        wape = None if all_zero else float(100 * absolute / volume)
        return {"mae": float(absolute / count), "wape": wape, "bias": float(signed / count)}

    @quietly()
    def by_series(self, rows_before: int) -> np.ndarray:
        """[C, 3]: each series' MAE and RMSE in its own units, and its MASE against the `rows_before`."""
        (mse, mae), std = self.errors[MIXTURE].by_channel(), self._panel.scaler.std
        past, season = self._panel.values[:rows_before], self._panel.season or 1
        seasonal, plain = (np.nanmean(np.abs(past[lag:] - past[:-lag]), 0) for lag in (season, 1))
        naive = np.where(seasonal > 0, seasonal, plain)
        return np.stack([mae * std, np.sqrt(mse) * std, np.where(naive > 0, mae * std / naive, np.nan)], 1)
