import re

import numpy as np
import pytest
import torch

from dpr.tables.splits import default_lookback, split_rows
from dpr.training.windows import Scaler, Windows


@pytest.mark.parametrize(
    ("protocol", "name", "rows", "expected"),
    [
        ("paper", "data/ETTh1.csv", 17420, [(0, 8640), (8640, 11520), (11520, 14400)]),
        ("tslib", "ETTh2", 17420, [(0, 8640), (8544, 11520), (11424, 14400)]),
        ("paper", "ETTm1.csv.gz", 69680, [(0, 34560), (34560, 46080), (46080, 57600)]),
        ("paper", "exchange_rate.csv", 5000, [(0, 3000), (3000, 4000), (4000, 5000)]),
        ("tslib", "exchange_rate.csv", 5000, [(0, 3500), (3404, 4000), (3904, 5000)]),
        ("tslib", "PEMS08.csv", 5000, [(0, 3000), (2904, 4000), (3904, 5000)]),
        ("paper", None, 5000, [(0, 3500), (3500, 4000), (4000, 5000)]),
        (None, "ETTh1.csv", 5000, [(0, 3500), (3404, 4000), (3904, 5000)]),
        (None, None, 400, [(0, 208), (112, 304), (208, 400)]),
    ],
)
def test_the_protocols_split_where_they_should(protocol, name, rows, expected):
    assert [(part.start, part.stop) for part in split_rows(rows, 96, 96, protocol, name)] == expected


@pytest.mark.parametrize(("protocol", "count"), [("paper", 2689), ("tslib", 2785)])
def test_etth1_has_the_published_number_of_test_windows(protocol, count):
    test = split_rows(17420, 96, 96, protocol, "ETTh1.csv").test
    assert len(Windows(torch.zeros(17420, 1)[test], 96, 96)) == count


@pytest.mark.parametrize("protocol", [None, "paper", "tslib"])
@pytest.mark.parametrize("name", ["sales.csv", "ETTh1.csv"])
def test_too_few_rows_are_refused_with_a_number_that_is_enough(protocol, name):
    with pytest.raises(ValueError, match="has 20 rows") as refusal:
        split_rows(20, 24, 7, protocol, name)
    needed = int(re.search(r"need ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert all(part.stop - part.start >= 24 + 7 for part in split_rows(needed, 24, 7, protocol, name))
    with pytest.raises(ValueError, match="need"):
        split_rows(needed - 1, 24, 7, protocol, name)


def test_a_window_longer_than_a_fixed_split_is_refused():
    with pytest.raises(ValueError, match="do not fit in the fixed splits"):
        split_rows(17420, 96, 2800, "paper", "ETTh1.csv")


def test_the_default_lookback_suits_the_data():
    assert default_lookback(17420, 96, None, None) == 96
    assert default_lookback(144, 12, None, None, 12) == 24
    assert default_lookback(966, 24, "paper", "national_illness.csv") == 24


@pytest.mark.parametrize("shuffle", [None, torch.Generator().manual_seed(0)])
def test_windows_are_a_view_and_each_comes_once(shuffle):
    series = torch.arange(40.0).reshape(20, 2)
    windows = Windows(series, 4, 3)
    assert windows.view.data_ptr() == series.data_ptr()
    inputs, targets = map(torch.cat, zip(*windows.batches(5, shuffle), strict=True))
    starts = [int(first) // 2 for first in inputs[:, 0, 0]]
    assert sorted(starts) == list(range(14))
    assert (starts == sorted(starts)) == (shuffle is None)
    assert torch.equal(inputs, torch.stack([series[s : s + 4] for s in starts]))
    assert torch.equal(targets, torch.stack([series[s + 4 : s + 7] for s in starts]))


NAN = float("nan")


def test_gaps_are_bridged_within_an_input_and_held_at_its_end():
    series = torch.tensor([NAN, NAN, NAN, 1, NAN, 3, NAN, NAN, NAN, NAN, 8, 9])[:, None]
    windows = Windows(series, 3, 1)
    assert windows.view.data_ptr() == series.data_ptr()
    inputs, targets = (part[..., 0].tolist() for part in next(windows.batches(100)))
    assert inputs[:4] == [[0, 0, 0], [1, 1, 1], [1, 1, 1], [1, 2, 3]]
    assert inputs[4:] == [[2, 3, 3], [3, 3, 3], [3, 3, 3], [3, 3, 3], [6, 7, 8]]
    # The first target is known, but nothing before it is.
    np.testing.assert_array_equal(np.ravel(targets), [NAN, NAN, 3, NAN, NAN, NAN, NAN, 8, 9])
    assert next(windows.within(slice(6, 11)).batches(100))[0][..., 0].tolist() == inputs[6:8]


def test_no_input_depends_on_a_later_row():
    generator = torch.Generator().manual_seed(0)
    series = torch.randn(40, 5, generator=generator)
    series[torch.rand(40, 5, generator=generator) < 0.6] = NAN
    inputs, _ = next(Windows(series, 6, 2).batches(100))
    assert inputs.isfinite().all()
    for start, window in enumerate(inputs):
        assert torch.equal(window, next(Windows(series[: start + 6], 6, 0).batches(100))[0][-1])


def test_scaling_ignores_missing_values_and_rounding_noise():
    scaler = Scaler.fit(np.array([[1, 0.3, 1e-200], [NAN, 0.1 + 0.2, 3e-200], [5, 0.3, NAN]]))
    np.testing.assert_allclose(scaler, [[3, 0.3, 2e-200], [2, 1, 1e-200]])


def test_a_long_series_on_a_huge_offset_is_centred():
    values = 1e12 + 0.3 + 0.01 * np.random.default_rng(0).normal(size=(50_000, 2))
    scaled = Scaler.fit(values).standardise(values, torch.device("cpu"))
    np.testing.assert_allclose([scaled.mean(), scaled.std()], [0, 1], atol=0.02)


def test_scaling_keeps_tiny_huge_and_constant_channels():
    signal = np.tile([-1.0, 1.0], 50)
    values = np.stack([1e-9 * signal, 1e12 + signal, np.full(100, 0.1)], 1)
    scaler = Scaler.fit(values)
    scaled = scaler.standardise(values, torch.device("cpu"))
    np.testing.assert_allclose(scaled, np.stack([signal, signal, 0 * signal], 1), atol=1e-6)
    np.testing.assert_allclose(scaler.restore(scaled), values, rtol=1e-14)


def test_values_that_would_overflow_are_refused():
    with pytest.raises(ValueError, match="overflow"):
        Scaler.fit(np.array([[1e200], [0]]))
    with pytest.raises(ValueError, match=r"1e\+30 is over"):
        Scaler.fit(np.array([[1.0], [0]])).standardise(np.array([[1e30]]), torch.device("cpu"))
