"""Rows are scored as test rows only where it can be shown that the model has not learned from them."""

import numpy as np
import pandas as pd
import pytest

from dpr import Forecaster
from tests.forecaster.quick import LINEAR, fit

DAYS = pd.date_range("2020-01-01", periods=1000, name="day")
TOO_EARLY = "the test rows of 'a', 'b' are not later than those that the model learned from"


@pytest.fixture(scope="module")
def table():
    noise = np.random.default_rng(0).normal(size=(1000, 2))
    return pd.DataFrame(100 + 20 * np.sin(np.arange(1000)[:, None] * [0.5, 0.9]) + noise, DAYS, ["a", "b"])


@pytest.fixture(scope="module")
def run(table):
    return fit(table, **LINEAR)


def long(table):
    return table.reset_index().melt("day", var_name="unique_id", value_name="y").dropna()


def bare(table):
    return table.reset_index(drop=True)


@pytest.mark.parametrize("form", [lambda table: table, long], ids=["wide", "long"])
def test_test_rows_have_to_follow_the_last_learned_time(table, form, tmp_path):
    fit(form(table[200:700]), **LINEAR).save(tmp_path)  # trains on 200 to 550, and validates to 600
    run = Forecaster.load(tmp_path)
    for start, stop in [(200, 500), (300, 500), (0, 700), (0, 200), (200, 690), (299, 674)]:
        with pytest.raises(ValueError, match=r'learned from.*split="all"'):
            run.evaluate(form(table[start:stop]))
        assert run.evaluate(form(table[start:stop]), "all")["windows"] == stop - start - 29
    for start, stop in [(200, 700), (200, 1000), (400, 700), (700, 1000), (0, 1000), (300, 675)]:
        assert run.evaluate(form(table[start:stop]))["windows"] > 0


@pytest.mark.parametrize(
    "change", [lambda rows: rows.round(), lambda rows: rows * 1.01], ids=["rounded", "rescaled"]
)
def test_changed_values_hide_no_training_rows(run, table, change):
    for score in (run.evaluate, run.backtest):
        with pytest.raises(ValueError, match=TOO_EARLY):
            score(change(table[:600]))
    with pytest.raises(ValueError, match=f"{TOO_EARLY}.*fit a new run on this table"):
        run.fit_pcr(change(table[:600]))
    assert run.evaluate(change(table))["windows"] == 195


def test_without_times_only_a_table_that_starts_with_the_runs_rows_is_taken(table):
    run = fit(bare(table[:500]), **LINEAR)
    assert [run.evaluate(bare(table[:rows]))["windows"] for rows in (500, 1000)] == [95, 195]
    with pytest.raises(ValueError, match="rows 361 to 400 would be scored as test rows"):
        run.evaluate(bare(table[:450]))
    with pytest.raises(ValueError, match="the run holds no times"):
        run.evaluate(bare(table[500:]))


@pytest.mark.filterwarnings("ignore::dpr.tables.notes.TableWarning")
def test_times_of_another_kind_show_nothing(run, table):
    others = {"no times": bare(table), "dates with a time zone": table.tz_localize("Asia/Tokyo")}
    for kind, other in others.items():
        with pytest.raises(ValueError, match=f"it has {kind} where the run has dates without"):
            run.evaluate(other[500:])


@pytest.mark.parametrize(
    "times",
    [
        pd.period_range("1950-01", periods=300, freq="M"),
        pd.date_range("2020", periods=300, freq="h", tz="Asia/Tokyo"),
        pd.Index(range(1700, 2000), name="year"),
    ],
    ids=["periods", "zoned", "years"],
)
def test_any_kind_of_time_is_compared(times):
    table = pd.DataFrame({"a": np.sin(np.arange(300) % 10)}, times)
    run = fit(table, **LINEAR)
    assert run.evaluate(table[200:])["windows"] == 15
    with pytest.raises(ValueError, match="test rows of 'a' are not later"):
        run.evaluate(table[53:153])


def test_training_rows_are_no_validation_rows_either(run, table):
    with pytest.raises(ValueError, match="validation rows of 'a', 'b' are not later"):
        run.evaluate(table[:600], "validation")
    assert run.evaluate(table[100:], "validation")["windows"] > 0
    assert run.evaluate(table[:600], "train")["windows"] == 391


@pytest.mark.filterwarnings("ignore:The series cover")
def test_each_series_has_a_last_time_of_its_own(table):
    run = fit(long(table), **LINEAR)
    with pytest.raises(ValueError, match="test rows of 'b' are not later"):
        run.evaluate(long(table)[:1600])
