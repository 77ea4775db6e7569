import io
import re

import numpy as np
import pandas as pd
import pytest
import torch

from dpr import Forecaster
from dpr.cli import main
from dpr.forecaster.dataset import Task, prepare
from dpr.forecaster.mixture import MEMBERS
from dpr.forecaster.summary import results
from dpr.tables.table import as_table
from dpr.training.checkpoint import Checkpoint
from tests.forecaster.quick import fit

pytestmark = pytest.mark.filterwarnings("error", "ignore:the validation rows are too few")


def auto(frame, **options):
    return fit(frame, **{"model": "auto", "lookback": None} | options)


def timed(frequency, **columns):
    frame = pd.DataFrame(columns)
    return frame.set_axis(pd.date_range("2000-01-03", periods=len(frame), freq=frequency, name="date"))


def noise(rows, seed=0):
    return np.random.default_rng(seed).normal(size=rows)


def weekly_cycle(rows):
    return 100 + 10 * np.sin(2 * np.pi * np.arange(rows) / 7) + 2 * noise(rows)


@pytest.fixture(scope="module")
def days():
    return timed("D", a=weekly_cycle(300), b=50 + noise(300, 1).cumsum())


@pytest.fixture(scope="module")
def mixed(days):
    return auto(days)


def test_the_default_mixes_its_members_and_says_how(mixed, days):
    assert Forecaster(6).model == "auto"
    members, summary = mixed.metrics["members"], mixed.summary()
    assert set(MEMBERS) - set(members) == {"weekly_naive"}  # a week is already the season of days
    assert sum(member["weight"] for member in members.values()) == pytest.approx(1)
    assert len(re.findall(r"MSE .* MAE .* weight", summary)) == 7
    assert summary.count("columns do not inform each other") == 1
    assert mixed.metrics["test"]["mae"] < members["dprnet"]["mae"]
    assert mixed.evaluate(days) == mixed.metrics["test"]
    assert mixed.evaluate(days, "validation") == mixed.metrics["validation"]


def test_the_test_rows_reach_only_the_refitted_members(mixed, days):
    changed = days.copy()
    changed.iloc[-50:] += 3 * noise(50, 2)[:, None]
    other = auto(changed)
    torch.testing.assert_close(other.network.state_dict(), mixed.network.state_dict(), atol=0, rtol=0)
    assert other.evaluate(days, "all", level=80) == mixed.evaluate(days, "all", level=80)
    assert not np.allclose(other.predict(days), mixed.predict(days), rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["ridge", "seasonal_naive", "seasonal_median", "recent_median", "ets", "theta"]
)
def test_a_member_by_name_scores_as_it_does_in_the_mixture(mixed, days, name, tmp_path):
    alone = Forecaster(6, model=name).fit(days, progress=False)
    assert alone.metrics["test"]["mae"] == pytest.approx(mixed.metrics["members"][name]["mae"])
    alone.save(tmp_path)
    pd.testing.assert_frame_equal(Forecaster.load(tmp_path).predict(days), alone.predict(days))
    with pytest.raises(ValueError, match="has no network"):
        alone.fit_pcr(days)


def test_a_protocol_gives_the_network_alone(waves):
    default, named = (fit(waves, model=model, protocol="tslib") for model in ("auto", "dprnet"))
    assert default.metrics | {"seconds": 0} == named.metrics | {"seconds": 0}


def test_pcr_and_the_routing_picture_act_on_the_mixtures_network(mixed, days, tmp_path):
    corrected = mixed.fit_pcr(days, experts=2, rank=2, rounds=1)
    torch.testing.assert_close(corrected.network.backbone.state_dict(), mixed.network.state_dict())
    assert corrected.metrics["frozen"] == mixed.metrics["test"]
    assert corrected.metrics["members"]["ets"]["mae"] == mixed.metrics["members"]["ets"]["mae"]
    wide = days.assign(c=days["a"] + days["b"])
    for number, run in enumerate([mixed, corrected, corrected.add_channels(wide)]):
        run.save(tmp_path / str(number))
        loaded, frame = Forecaster.load(tmp_path / str(number)), wide[run.columns]
        pd.testing.assert_frame_equal(loaded.predict(frame, level=80), run.predict(frame, level=80))
    assert mixed.plot_routing(days).axes


@pytest.mark.parametrize(
    ("frequency", "rows", "horizon", "lookback"),
    [("MS", 60, 12, 12), ("h", 2000, 24, 168), ("h", 200, 24, 42)],
)
def test_the_lookback_covers_a_season_where_the_table_allows(frequency, rows, horizon, lookback):
    table = as_table(timed(frequency, y=noise(rows)))
    data = prepare(table, Task(horizon, None, MEMBERS, None, None, torch.device("cpu")))
    assert data.training.lookback == lookback


@pytest.mark.parametrize(("rows", "horizon"), [(8, 1), (8, 12), (36, 12)])
def test_a_short_table_is_forecast(rows, horizon):
    values = 100 + 2.0 * np.arange(rows + horizon) + noise(rows + horizon)
    frame = timed("MS", y=values[:rows])
    forecaster = auto(frame, horizon=horizon)
    forecast = forecaster.predict(frame, level=80)
    assert forecast.notna().all(axis=None)
    assert abs(forecast["y"] - values[rows:]).mean() < 2 + horizon / 3  # the last value is off by 1 + horizon
    assert "too short to train" in forecaster.summary()
    assert forecaster.evaluate(frame) == forecaster.metrics["test"]


def test_a_table_of_three_rows_is_refused_whatever_the_horizon(days):
    with pytest.raises(ValueError, match="has 3 rows, but a fit needs at least 4"):
        auto(days[:3])


def test_pcr_asks_for_no_validation_rows_of_a_constant_series(days):
    frame = days.assign(flat=5.0)
    corrected = auto(frame).fit_pcr(frame, experts=2, rank=2, rounds=1)  # a warning would be an error
    assert (corrected.predict(frame)["flat"] == 5).all()


def test_a_young_series_is_forecast(days):
    frame = days.assign(young=days["a"].iloc[-40:] * 1000, newborn=days["b"].iloc[-8:] / 1000)
    forecast = auto(frame).predict(frame, level=80)
    assert forecast.notna().all(axis=None)
    np.testing.assert_allclose(forecast["young"], 1000 * weekly_cycle(306)[-6:], rtol=0.08)
    np.testing.assert_allclose(forecast["newborn"], frame["newborn"].iloc[-1], rtol=0.2)


def test_a_table_may_start_with_empty_rows(days):
    frame = days[["a"]].assign(a=days["a"].iloc[-20:])
    forecaster = auto(frame)
    assert forecaster.evaluate(frame) == forecaster.metrics["test"]
    np.testing.assert_allclose(forecaster.predict(frame)["a"], weekly_cycle(306)[-6:], rtol=0.1)


def test_an_outlier_in_the_newest_rows_does_not_ruin_the_refitted_members(days):
    frame = days.copy()
    frame.iloc[-1, 1] = 1e9
    np.testing.assert_allclose(auto(frame).predict(frame)["a"], weekly_cycle(306)[-6:], rtol=0.08)


def test_predict_takes_a_subset_and_new_series(mixed, days):
    whole = mixed.predict(days, level=80)
    pd.testing.assert_frame_equal(mixed.predict(days[["b"]], level=80), whole.iloc[:, 3:], rtol=1e-5)
    with pytest.warns(UserWarning, match="not fitted on.*: 'new'$"):
        forecast = mixed.predict(days[["b"]].assign(new=1e6 * days["a"]))
    assert list(forecast) == ["b", "new"]
    np.testing.assert_allclose(forecast["new"], 1e6 * whole["a"], rtol=0.05)
    with pytest.raises(ValueError, match="'a' holds text"):
        mixed.predict(days.assign(a="broken"))


def test_a_subset_is_taken_however_the_run_chose_its_series(mixed, days):
    chosen = Forecaster(6, model="theta").fit(days.assign(c=1), columns=["a", "b"], progress=False)
    assert list(chosen.predict(days[["b"]].assign(c=1))) == ["b"]
    assert list(mixed.predict(days, columns=["b"])) == ["b"]
    long = days.melt(ignore_index=False, var_name="id").reset_index()
    stacked, planned = Forecaster(6, model="theta").fit(long, progress=False), days.assign(a=days["a"][:-13])
    pd.testing.assert_frame_equal(stacked.predict(days[["b"]]), chosen.predict(days[["b"]]))
    with pytest.warns(UserWarning, match="end before the table does"):
        pd.testing.assert_frame_equal(stacked.predict(planned), chosen.predict(planned))


def test_no_new_series_is_dropped_in_silence(mixed, days):
    with pytest.warns(UserWarning, match="no value at all|not fitted on"):
        assert mixed.predict(days.assign(b=np.nan, new=days["a"]))["new"].notna().all()
    with pytest.warns(UserWarning, match="Left out any new series, since column 'bad' holds 'inf'"):
        assert list(mixed.predict(days.assign(new=days["a"], bad=np.inf))) == ["a", "b"]


def test_a_series_that_has_shrunk_is_forecast_at_its_own_size(mixed, days):
    np.testing.assert_allclose(mixed.predict(days / 1e6)["a"], weekly_cycle(306)[-6:] / 1e6, rtol=0.08)


def test_a_series_that_is_flat_before_the_test_rows_moves_no_weight_and_no_interval(days):
    zero, *others = (
        auto(days[["a"]].assign(flat=flat)).evaluate(days[["a"]].assign(flat=np.nan), level=[50, 80])
        for flat in (0, 0.1, np.append(np.zeros(290), days["a"][:10]))
    )
    assert others == [pytest.approx(zero, rel=1e-3)] * 2


def test_a_young_series_test_rows_move_no_weight(days):
    young = days["a"].where(np.arange(len(days)) >= 234)  # 6 values before the test rows
    plain, inflated = (
        auto(days[["a"]].assign(young=young * np.where(np.arange(len(days)) >= 240, factor, 1))).metrics
        for factor in (1, 100)
    )
    assert plain["data"]["rows_before_test"] == 240
    assert [m["weight"] for m in plain["members"].values()] == [
        m["weight"] for m in inflated["members"].values()
    ]


def test_a_mixture_says_when_it_loses_to_a_baseline(mixed):
    metrics = mixed.metrics | {
        "beaten_by": {"mse": ["last_value"], "mae": []},
        "test": {"mse": 99, "mae": 0, "windows": 1},
    }
    assert any(line.startswith("The model loses to") for line in results(metrics))


def test_a_gap_over_all_the_validation_rows_is_no_reason_to_refuse(days):
    frame = days[["a"]].copy()
    frame.iloc[200:245] = np.nan
    forecaster = auto(frame)
    assert forecaster.metrics["validation"]["windows"] == 30
    assert forecaster.evaluate(frame) == forecaster.metrics["test"]
    np.testing.assert_allclose(forecaster.predict(frame)["a"], weekly_cycle(306)[-6:], rtol=0.08)


@pytest.mark.parametrize("rows", [12, 60])
def test_a_loaded_run_of_a_short_table_can_be_fitted_on_a_longer_one(mixed, days, rows, tmp_path):
    auto(days[:rows]).save(tmp_path)
    assert Forecaster.load(tmp_path).lookback < mixed.lookback
    assert Forecaster.load(tmp_path).fit(days, progress=False).lookback == mixed.lookback


def test_each_series_goes_on_from_its_own_last_value(mixed, days):
    planned = days.assign(a=days["a"].iloc[:-13])
    with pytest.warns(UserWarning, match="starts in the past: 'a'.*later rows of 'b' would be ignored"):
        forecast = mixed.predict(planned)
    assert len(forecast) == 12
    for name, alone in (("a", days[["a"]].iloc[:-13]), ("b", days[["b"]])):
        expected = mixed.predict(alone)[name]
        pd.testing.assert_series_equal(forecast[name].dropna(), expected, check_freq=False, rtol=1e-5)


def test_so_does_each_series_of_a_long_table(days):
    long = days.assign(a=days["a"].iloc[:-13]).melt(ignore_index=False, var_name="id").reset_index()
    with pytest.warns(UserWarning, match="starts in the past: 'a'"):
        forecast = Forecaster(6, model="theta").fit(long, progress=False).predict(long)
    firsts = forecast.reset_index().groupby("id")["date"].agg(["min", "size"])
    assert firsts.to_numpy().tolist() == [[days.index[-13], 6], [days.index[-1] + pd.Timedelta("1D"), 6]]


@pytest.mark.parametrize("size", [-20, 15, 60])
@pytest.mark.parametrize("ago", [15, 22, 30])
def test_the_mixture_follows_a_level_shift_and_a_named_network_warns_of_it(mixed, named, ago, size):
    values = weekly_cycle(306) + size * (np.arange(306) >= 300 - ago)
    frame = timed("D", a=values[:300])
    middle, low, high = mixed.predict(frame, level=95).to_numpy().T
    assert abs(middle - values[300:]).mean() < max(3, abs(size) / 10)
    assert ((low < values[300:]) & (values[300:] < high)).sum() >= 5
    with pytest.warns(UserWarning, match="level shifted"):
        named.predict(frame)


@pytest.fixture(scope="module")
def named(days):
    return fit(days[["a"]], lookback=None)


def test_intervals_widen_with_the_horizon_and_take_several_levels(mixed, days):
    forecast = mixed.predict(days, level=[50, 95])
    assert list(forecast)[:5] == ["a", "a-lo-50", "a-hi-50", "a-lo-95", "a-hi-95"]
    narrow, wide = (forecast[f"b-hi-{level}"] - forecast["b"] for level in (50, 95))
    assert (narrow < wide).all()
    assert wide.is_monotonic_increasing
    assert wide.iloc[-1] > 1.5 * wide.iloc[0]
    held = mixed.evaluate(days, level=[50, 95])
    assert 40 < held["coverage-50"] < 75 < 88 < held["coverage-95"]


def test_a_count_is_never_forecast_below_zero():
    frame = timed("D", count=np.arange(25.0, 0, -1), balance=np.arange(25.5, 1, -1))
    forecast = Forecaster(6, model="theta").fit(frame, progress=False).predict(frame, level=95)
    assert forecast.filter(like="count").min(axis=None) == 0
    assert forecast["balance"].iloc[-1] < 0


def test_a_run_holds_each_series_errors(days, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    days.rename(columns={"b": "=b"}).to_csv("days.csv")
    assert main(["fit", "days.csv", "--horizon=1", "--model=seasonal_naive", "--no-plots", "--out=run"]) == 0
    errors, naive = pd.read_csv("run/series.csv", index_col="series"), days.diff(7).abs()
    assert list(errors.index) == ["a", "'=b"]
    np.testing.assert_allclose(errors["mae"], naive[240:].mean(), rtol=1e-5)
    np.testing.assert_allclose(errors["mase"], naive[240:].mean() / naive[:240].mean(), rtol=1e-5)
    capsys.readouterr()
    assert main(["predict", "run", "days.csv", "--level=50,80"]) == 0
    assert {"a-lo-50", "a-hi-80"} < set(pd.read_csv(io.StringIO(capsys.readouterr().out)))


def test_a_resumed_fit_gives_the_same_forecast(days, tmp_path, monkeypatch):
    def fitted(**options):
        forecaster = Forecaster(6, epochs=2, model_options={"d_model": 16})
        return forecaster.fit(days, progress=False, checkpoint=tmp_path / "state", **options)

    def write_and_stop(self, *state):
        write(self, *state)
        raise KeyboardInterrupt

    whole, write = fitted().predict(days), Checkpoint.write
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "write", write_and_stop)
        with pytest.raises(KeyboardInterrupt):
            fitted(resume=False)
    pd.testing.assert_frame_equal(fitted().predict(days), whole, check_exact=True)
