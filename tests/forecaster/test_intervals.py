import numpy as np
import pytest
import torch

from dpr.forecaster.intervals import Coverage, Intervals, checked_levels, relative_errors
from dpr.forecaster.level_shifts import level_shifted


def draw(windows, seed, scales=(1.0, 1e-3, 50.0)):
    """Forecasts of 0, and errors that grow along the horizon, and that are three times as large above."""
    noise = torch.from_numpy(np.random.default_rng(seed).standard_t(4, (windows, 8, len(scales)))).float()
    spread = torch.tensor([1.0, 3.0])[:, None, None, None] * torch.tensor(scales).expand_as(noise)
    targets = noise * torch.linspace(1, 2, 8)[:, None] * spread[0].where(noise < 0, spread[1])
    return torch.zeros_like(noise), spread, targets


def held(intervals, point, spread, targets, level):
    """The share of the targets that the interval holds, [H, C]."""
    low, high = intervals.bounds(point, spread, level)
    return 100 * ((low <= targets) & (targets <= high)).float().mean(0)


@pytest.mark.parametrize("level", [30, 80, 95])
def test_the_level_holds_at_each_step_and_in_each_series(level, monkeypatch):
    monkeypatch.setattr("dpr.forecaster.intervals._OPTIMISM", 1)  # these errors chose no weights
    ratios = relative_errors(*draw(4000, 0))
    ratios[::20] = torch.nan
    intervals, later = Intervals.fit(ratios, 4000), draw(4000, 1)
    shares = held(intervals, *later, level)
    assert (shares - level).abs().max() < 4
    coverage = Coverage(intervals, [level], torch.tensor([True, False, True]))
    coverage.add(*later)
    assert coverage.percentages() == {str(level): pytest.approx(shares[:, ::2].mean().item(), abs=0.01)}


def test_with_a_handful_of_errors_intervals_err_on_the_wide_side():
    fits = [Intervals.fit(relative_errors(*draw(1, seed, [1.0])), 8) for seed in range(40)]
    assert 80 < torch.stack([held(each, *draw(200, 99, [1.0]), 80) for each in fits]).mean() < 92


def test_intervals_widen_with_the_level():
    intervals = Intervals.fit(relative_errors(*draw(20, 0)), 20)
    widths = torch.stack([intervals.factors(level, 8) for level in (1, 50, 80, 99, 99.99)])
    assert (widths.diff(dim=0) > 0).all()


def test_a_members_own_interval_counts_half_where_it_states_one():
    point, spread, _ = draw(1, 0, [1.0, 1.0])
    intervals = Intervals.fit(relative_errors(*draw(20, 0)), 20)
    stated = torch.tensor([0.0, 0, 2, 4]).view(4, 1, 1, 1, 1) * torch.tensor([1, torch.nan]).expand_as(spread)
    for level, width in [(10, 0), (40, 0), (60, 2), (80, 4), (96, 8)]:
        alone, joined = (intervals.bounds(point, spread, level, each)[1] for each in (None, stated))
        torch.testing.assert_close(joined[..., 0], (alone[..., 0] + width) / 2)
        torch.testing.assert_close(joined[..., 1], alone[..., 1])


def test_a_series_that_is_forecast_exactly_narrows_no_other():
    errors = relative_errors(*draw(50, 0, [1.0, 0.0]))
    alone, beside = (Intervals.fit(ratios, 50).factors(80, 8) for ratios in (errors[..., :1], errors))
    torch.testing.assert_close(beside, alone)


def test_rounding_in_flat_windows_is_no_level_shift():
    assert not level_shifted(np.ones((60, 1), "float32") * np.linspace(-3, 3, 50), 24, None).any()


def test_a_calibrations_size_is_bounded():
    assert sum(part.size for part in Intervals.fit(torch.rand(5, 500, 30), 100)) <= 70


@pytest.mark.parametrize("level", [0.8, 100, -5, float("nan"), "80", True])
def test_a_bad_level_is_refused(level):
    with pytest.raises((TypeError, ValueError), match=r"^level is"):
        checked_levels(level)
