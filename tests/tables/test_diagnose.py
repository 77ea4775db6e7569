import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from numpy.lib.stride_tricks import sliding_window_view
from statsmodels.tsa.stattools import adfuller

import dpr
from dpr.cli import main
from dpr.tables.diagnostics import MEASURES, adf_p_value, examine, ranked, rolling_deviation, spectral_entropy
from dpr.tables.read_options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def timed(values, freq="h", **options):
    return pd.DataFrame(values, pd.date_range("2024-01-01", periods=len(values), freq=freq, **options))


def measures(data, **options):
    summary = dpr.diagnose(data, **options)
    return [summary[measure] for measure in MEASURES]


@pytest.mark.parametrize(
    ("file", "published"),
    [
        ("national_illness.csv", [0.0722, 0.5176, 0.9995]),
        ("NABCPU.csv", [0.1374, 0.7754, 0.3955]),
        ("COVID19.csv", [0.0438, 0.5016, 1.4648]),
        ("exchange_rate.csv", [0.5499, 0.2067, 1.3221]),
        ("ETTh1.csv", [0.0165, 0.4686, 0.4786]),
    ],
)
def test_the_papers_table_is_matched_to_four_digits(public_data, file, published):
    assert measures(public_data / file, protocol="paper") == pytest.approx(published, abs=5e-5)


@pytest.mark.filterwarnings("ignore:adfuller currently returns")
@pytest.mark.parametrize(("rows", "step", "lags"), [(24, 1, 2), (100, 1, 10), (3999, 1, 10), (6500, 3, 10)])
def test_adf_agrees_with_statsmodels(rows, step, lags):
    walk = noise(rows).cumsum()
    for x in (walk, walk + 5 * noise(rows)[::-1], walk + np.arange(rows), np.round(walk / 2), noise(rows)):
        expected = adfuller(x[::step][:2000], maxlag=lags, regression="c", autolag=None)[1]
        assert adf_p_value((x - x.mean()) / x.std()) == pytest.approx(expected, rel=1e-7, abs=1e-12)


def test_entropy_is_zero_for_one_cycle_and_one_for_a_flat_spectrum():
    assert spectral_entropy(np.sin(np.arange(240) * np.pi / 12) + 3) == pytest.approx(0, abs=1e-12)
    assert spectral_entropy(np.eye(241)[7]) == pytest.approx(1)


@pytest.mark.parametrize(("rows", "window"), [(24, 12), (25, 12), (35, 12), (100, 2), (1000, 256)])
def test_the_rolling_deviation_does_not_cancel(rows, window):
    x = np.round(noise(rows) * 1000)
    x[3], x[rows // 2 :] = 1e14, x[rows // 2 :] + 1e12
    x[-window:] = x[-1]
    windows = sliding_window_view(x, window)
    np.testing.assert_allclose(
        rolling_deviation(x, window), (windows - windows[:, :1]).std(axis=1), rtol=1e-12
    )


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e-200, 0), (1e200, 0), (1, 1e14)])
def test_units_do_not_matter(scale, offset):
    values = np.round(10 * noise(300, 2).cumsum(axis=0))
    assert measures(timed(values * scale + offset)) == pytest.approx(measures(timed(values)), rel=1e-9)


@pytest.mark.parametrize(
    ("freq", "rows", "window"),
    [("h", 400, 24), ("15min", 400, 96), ("min", 2000, 256), ("min", 200, 50), ("D", 99, 12), ("MS", 24, 12)],
)
def test_the_window_is_a_day_within_limits(freq, rows, window):
    assert dpr.diagnose(timed(noise(rows), freq, tz="Europe/Paris"))["window"] == window


def test_the_window_can_be_given_where_there_are_no_times():
    series = pd.Series(noise(400))
    assert dpr.diagnose(series)["window"] == 12
    assert measures(series, window=24) == measures(timed(noise(400)))


def test_missing_values_do_not_pass_for_calm_or_for_noise():
    whole = timed(np.sin(np.arange(4000) * np.pi / 12) + 0.3 * noise(4000))
    holed = whole.mask(np.random.default_rng(1).random((4000, 1)) < 0.05)
    holed[:100] = holed[1000:2200] = np.nan
    # The entropy of a cycle depends on the length, so the reference is as long as what is left.
    assert measures(holed) == pytest.approx(measures(whole[:2700]), abs=0.02)


def test_channels_that_cannot_be_measured_are_named():
    frame = timed(noise(100)).set_axis(["load"], axis=1)
    more = frame.assign(flat=0.1, zero=0.0, brief=frame["load"][:30])
    summary = dpr.diagnose(more)
    assert measures(more) == measures(frame)
    assert summary["channels"] == 1
    assert summary["notes"][-2:] == [
        "left out, with fewer than 48 values: 'brief'",
        "left out, as constant: 'flat', 'zero'",
    ]


def test_series_of_a_long_table_may_cover_different_times():
    parts = [timed(noise(300)), timed(noise(200).cumsum()).shift(1000, freq="h")]
    long = pd.concat(parts, keys=["a", "b"], names=["unique_id", "ds"]).set_axis(["y"], axis=1).reset_index()
    assert measures(long) == pytest.approx(np.mean([measures(part) for part in parts], axis=0))


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (noise(23), {}, "has 23 values, but the diagnostics need 24"),
        (noise(99), {"window": 50}, "need 100"),
        (noise(99), {"window": 1}, "window is 1"),
        (noise(99), {"protocol": "mine"}, "protocol is 'mine'"),
        (np.ones(99), {}, "never change"),
    ],
)
def test_what_cannot_be_measured_is_refused(values, options, message):
    with pytest.raises(ValueError, match=message):
        dpr.diagnose(timed(values), **options)


def test_the_score_is_the_papers():
    entropy = [0.5176, 0.6089, 0.5016, 0.4514, 0.4965, 0.7754, 0.5030, 0.2067, 0.4686, 0.3586, 0.3126, 0.4114]
    vov = [0.9995, 0.9100, 1.4648, 1.6813, 0.8722, 0.3955, 0.5573, 1.3221, 0.4786, 0.6536, 0.6411, 0.4743]
    table = ranked([{"spectral_entropy": h, "vov": v} for h, v in zip(entropy, vov, strict=True)])
    assert [row["score"] for row in table] == [19, 19, 19, 17, 14, 13, 13, 11, 9, 9, 7, 6]
    assert [row["score"] for row in dpr.diagnose([timed(noise(99))] * 2)] == [2, 2]


def test_the_picture_gets_the_channel_with_the_middle_vov():
    frame = timed(noise(400, 3) * np.exp(np.outer(np.sin(np.arange(400) / 20), [0, 2, 1])))
    frame[:10] = np.nan
    _, typical, deviation, _ = examine(frame, None, None, ReadOptions())
    assert typical.name == "2"
    np.testing.assert_allclose(deviation, typical.rolling(24).std(ddof=0))


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Two files of one name: a calm cycle, and noise in bursts."""
    monkeypatch.chdir(tmp_path)
    steps = np.arange(240)
    contents = {
        "calm": np.sin(steps * np.pi / 12) + noise(240) / 9,
        "wild\x1b": noise(240) * (steps % 99) ** 2,
    }
    for folder, values in contents.items():
        (tmp_path / folder).mkdir()
        timed(values).to_csv(f"{folder}/x.csv", index_label="date", header=["load"])
    return [f"{folder}/x.csv" for folder in contents]


def test_several_files_are_ranked_and_drawn(files, capsys):
    assert main(["diagnose", *files, "--json", "--plot", "plot.png"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == dpr.diagnose(files)
    assert [(row["file"], row["score"]) for row in report] == [(files[0], 2), (files[1], 4)]
    assert imread("plot.png").std() > 0

    assert main(["diagnose", *files]) == 0
    head, wild, calm = map(str.split, capsys.readouterr().out.splitlines()[:3])
    assert head[-3:] == ["VoV", "score", "file"]
    assert wild[-3:] == [f"{report[1]['vov']:.4f}", "4", r"wild\x1b/x.csv"]
    assert calm[-1] == "calm/x.csv"


def test_a_series_without_noise_has_no_adf_and_valid_json(files, capsys):
    timed(np.arange(99) / 7).to_csv("ramp.csv", index_label="date", header=["load"])
    assert main(["diagnose", "ramp.csv", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["adf_p"] is None
    assert report["vov"] == pytest.approx(0, abs=1e-9)
    assert main(["diagnose", "ramp.csv"]) == 0
    assert "none" in capsys.readouterr().out


def test_errors_name_the_file_and_a_bad_plot_path_comes_first(files, capsys):
    timed(noise(9)).to_csv("short.csv", index_label="date", header=["load"])
    assert main(["diagnose", files[0], "short.csv"]) == 1
    assert "short.csv: the longest channel has 9 values" in capsys.readouterr().err
    assert main(["diagnose", "short.csv", "--plot", "plot.txt"]) == 1
    assert "plot.txt" in capsys.readouterr().err


def test_torch_is_not_loaded(files):
    code = "import sys, dpr.cli, dpr.plots; sys.exit(dpr.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "diagnose", files[0]], check=True, capture_output=True)
