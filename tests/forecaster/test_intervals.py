import numpy as np
import pytest
import torch

from dpr.forecaster.baseline_models import Ridge, SeasonalNaive
from dpr.forecaster.intervals import Intervals, checked_levels
from dpr.forecaster.level_shifts import level_shifted
from dpr.training.windows import Windows

LAST = SeasonalNaive(1, 8)


def windows(series):
    return Windows(torch.tensor(series).float(), 24, 8)


def held(intervals, test, level):
    """The share of the known targets that the interval holds, [H, C]."""
    inputs, targets = next(test.batches(len(test)))
    inside = (LAST(inputs) - targets).abs() <= intervals.half_widths(level, 8) * intervals.activity(inputs)
    return 100 * inside.float().where(~targets.isnan(), torch.nan).nanmean(0)


@pytest.mark.parametrize("level", [30, 80, 95])
def test_the_level_holds_at_each_step_and_in_each_channel(level):
    rng = np.random.default_rng(0)
    walk, small = rng.normal(size=20_000).cumsum(), 1e-3 * rng.uniform(size=20_000)
    series = np.stack([walk, small, rng.standard_t(3, size=20_000)], 1)
    series[rng.random(series.shape) < 0.05] = np.nan
    intervals = Intervals.calibrate(LAST, windows(series[:10_000]), 1000)
    assert (held(intervals, windows(series[10_000:]), level) - level).abs().max() < 4


def test_with_a_handful_of_windows_intervals_err_on_the_wide_side():
    series = np.random.default_rng(0).normal(size=(80, 200, 1))
    shares = [held(Intervals.calibrate(LAST, windows(s[:36]), 64), windows(s[36:]), 80) for s in series]
    assert 80 < torch.stack(shares).mean() < 90


def test_one_window_of_many_channels_gives_each_a_sound_interval():
    series = torch.randn(400, 300, generator=torch.Generator().manual_seed(0))
    zero = Ridge(torch.zeros(2, 96), 0)
    intervals = Intervals.calibrate(zero, Windows(series[:192], 96, 96), 1)
    inputs, targets = next(Windows(series[192:], 96, 96).batches(17))
    inside = targets.abs() <= intervals.half_widths(95, 96) * intervals.activity(inputs)
    assert inside.float().mean().item() == pytest.approx(0.95, abs=0.015)


def test_intervals_widen_with_the_level_and_with_a_windows_activity():
    series = np.random.default_rng(0).normal(size=(50, 2))
    intervals = Intervals.calibrate(LAST, windows(series), 64)
    widths = torch.stack([intervals.half_widths(level, 8) for level in (1, 50, 80, 99, 99.99)])
    assert (widths.diff(dim=0) > 0).all()
    inputs, _ = next(windows(series).batches(1))
    assert (intervals.activity(10 * inputs) > 4 * intervals.activity(inputs)).all()


def test_a_channel_with_no_errors_to_go_by_borrows_and_an_exact_one_lends_nothing():
    noise = np.random.default_rng(0).normal(size=200)
    silent = np.where(np.arange(200) < 24, noise, np.nan)
    alone = Intervals.calibrate(LAST, windows(noise[:, None]), 64).half_widths(80, 8)[:, 0]
    mixed = Intervals.calibrate(LAST, windows(np.stack([noise, silent, 0 * noise], 1)), 64).half_widths(80, 8)
    torch.testing.assert_close(mixed[:, 0], alone)
    assert ((mixed[:, 1] > alone) & (mixed[:, 1] < 3 * alone)).all()
    assert (mixed[:, 2] == 0).all()


def test_rounding_in_flat_windows_is_no_movement_to_scale_by():
    flat = windows(np.ones((60, 1)) * np.linspace(-3, 3, 50))
    intervals = Intervals.calibrate(Ridge(torch.zeros(2, 8), 0), flat, 64)
    assert intervals.movement.any()
    assert (intervals.activity(torch.randn(1, 24, 50)) == 1).all()
    assert not level_shifted(flat.series.numpy(), 24, None).any()


def test_a_few_lucky_errors_give_way_to_larger_ones_in_training():
    noise = np.random.default_rng(0).normal(size=(5000, 1))
    growth = {}
    for rows, scale in [(34, 0.1), (34, 10), (5000, 0.1)]:
        series = scale * noise[:rows]
        intervals = Intervals.calibrate(LAST, windows(series), 1000)._replace(movement=np.zeros(1, "float32"))
        floored = intervals.floored(LAST, windows(noise), 64)
        growth[rows, scale] = float((floored.half_widths(80, 8) / intervals.half_widths(80, 8)).mean())
    assert growth[34, 0.1] > 5
    assert growth[34, 10] == 1
    assert growth[5000, 0.1] < 1.2


def test_copies_of_a_channel_are_no_more_evidence():
    noise = np.random.default_rng(0).normal(size=(60, 10))
    one, copies, many = (
        Intervals.calibrate(LAST, windows(series), 64).highest_level
        for series in (noise[:, :1], noise[:, [0] * 10], noise)
    )
    assert copies == pytest.approx(one)
    assert 100 - many < (100 - one) / 4


def test_a_calibrations_size_is_bounded():
    intervals = Intervals.calibrate(SeasonalNaive(1, 500), Windows(torch.randn(600, 3), 4, 500), 64)
    assert sum(part.size for part in intervals) <= 70 * 3


@pytest.mark.parametrize("level", [0.8, 100, -5, float("nan"), "80", True])
def test_a_bad_level_is_refused(level):
    with pytest.raises((TypeError, ValueError), match=r"^level is"):
        checked_levels(level)
