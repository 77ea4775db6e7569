"""Rows that a model has learned from are never scored as test rows, and no others are refused."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from dpr import Forecaster
from tests.forecaster.quick import LINEAR, fit

pytestmark = pytest.mark.filterwarnings("error:.*trained on")
DAYS = pd.date_range("2020-01-01", periods=1000, name="day")


def draw(kind, seed):
    generator, rows = np.random.default_rng(seed), np.arange(1000)[:, None]
    noise = generator.normal(size=(1000, 2))
    values = {
        "cycles": 100 + 20 * np.sin(rows * [0.5, 0.9]) + noise,
        "walks": noise.cumsum(0),
        "counts": generator.poisson(0.7, (1000, 2)).astype(float),
        # A short cut of these has too few values to be placed without its times.
        "rare sales": (generator.random((1000, 2)) < 0.08).astype(float),
        "with a weekday": np.hstack([noise[:, :1], rows % 7]),
    }[kind]
    return pd.DataFrame(values, DAYS, ["a", "b"])


def long(table):
    return table.reset_index().melt("day", var_name="unique_id", value_name="y").dropna()


FORMS = {"dated": lambda table: table, "bare": lambda table: table.reset_index(drop=True), "long": long}


@pytest.mark.parametrize(
    ("kind", "form"),
    [*product(["cycles", "walks", "counts", "with a weekday"], FORMS), ("rare sales", "dated")],
)
def test_only_test_rows_that_the_model_has_seen_are_refused(kind, form, tmp_path):
    table, form = draw(kind, 0), FORMS[form]
    fit(form(table[200:700]), **LINEAR).save(tmp_path)  # trains on 200 to 550, and validates to 600
    run = Forecaster.load(tmp_path)
    refused = {
        (200, 500): "241 to 300",
        (300, 500): "161 to 200",
        (0, 700): "561 to 600",
        (0, 350): "281 to 350",
        (200, 690): "393 to 400",
    }
    for (start, stop), rows in refused.items():
        with pytest.raises(ValueError, match=f"^rows {rows} .*would be scored as test rows"):
            run.evaluate(form(table[start:stop]))
        assert run.evaluate(form(table[start:stop]), "all")["windows"] == stop - start - 29
    for start, stop in [(200, 700), (200, 1000), (400, 700), (700, 1000), (0, 1000), (0, 200)]:
        assert run.evaluate(form(table[start:stop]))["windows"] > 0
    assert run.evaluate(form(draw(kind, 1)[200:500]))["windows"] == 55  # other data, on the same days


@pytest.fixture(scope="module")
def table():
    return draw("cycles", 0)


@pytest.fixture(scope="module")
def run(table):
    return fit(table, **LINEAR)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.round(2),
        lambda table: table.astype("float32"),
        lambda table: table.assign(a=table["a"] * 2),
        lambda table: table + 5 * (np.arange(600) % 20 == 0)[:, None],
        lambda table: table.mask(np.arange(1200).reshape(600, 2) % 5 == 1),
        lambda table: table.shift(3000, freq="D"),
        lambda table: table.reset_index(drop=True),
    ],
    ids=["rounded", "fp32", "a column rescaled", "revised", "with gaps", "other times", "no times"],
)
def test_rows_are_known_after_small_changes(run, table, change):
    with pytest.raises(ValueError, match="rows 481 to 600"):
        run.evaluate(change(table[:600]))


def test_the_refusal_names_the_times(run, table):
    with pytest.raises(ValueError, match=r"rows 481 to 600 \(2021-04-25 to 2021-08-22\)"):
        run.evaluate(table[:600])


def test_times_find_an_overlap_of_a_few_rows(table):
    with pytest.raises(ValueError, match="rows 501 to 505"):
        fit(table[500:], **LINEAR).evaluate(table[:505])


@pytest.mark.parametrize(
    "times",
    [
        pd.period_range("1950-01", periods=300, freq="M"),
        pd.date_range("2020", periods=300, freq="h", tz="Asia/Tokyo"),
        pd.Index(range(1700, 2000), name="year"),
    ],
    ids=["periods", "zoned", "years"],
)
def test_any_kind_of_time_lines_tables_up(times):
    table = pd.DataFrame({"a": np.sin(np.arange(300) % 10)}, times)
    with pytest.raises(ValueError, match="rows 81 to 100"):
        fit(table, **LINEAR).evaluate(table[53:153])


def test_training_rows_are_no_validation_rows_either(run, table):
    with pytest.raises(ValueError, match=r"rows 421 to 480 .* as validation rows"):
        run.evaluate(table[:600], "validation")
    assert run.evaluate(table[:600], "train")["windows"] == 391


@pytest.mark.filterwarnings("ignore:The series cover")
def test_one_series_of_a_long_table_that_is_cut_short_is_found(table):
    run = fit(long(table), **LINEAR)
    with pytest.raises(ValueError, match="would be scored as test rows"):
        run.evaluate(long(table)[:1600])


def test_data_that_repeats_exactly_is_told_apart_by_its_times():
    table = pd.DataFrame({"a": np.sin(np.arange(1000) % 10)}, DAYS)
    run = fit(table[:500], **LINEAR)
    for honest in (table[:500], table, table[500:800], table[300:600]):
        assert run.evaluate(honest)["windows"] > 0
    with pytest.raises(ValueError, match="rows 241 to 300"):
        run.evaluate(table[:300])
    with pytest.raises(ValueError, match="rows 161 to 200"):
        run.evaluate(table[105:305])


def test_a_large_table_is_known_by_some_of_its_channels(monkeypatch):
    monkeypatch.setattr("dpr.forecaster.seen_rows._MOST_CELLS", 1000)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 40)))
    run = fit(table, **LINEAR)
    assert run.stored()[1]["seen.0.marks"].numel() <= 1000
    with pytest.raises(ValueError, match="rows 81 to 100"):
        run.evaluate(table[:100])
