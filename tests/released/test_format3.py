"""Runs of format 3, which held the first mixtures, still open whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dpr import Forecaster
from dpr.training.scoring import score

SAVED = Path(__file__).parent / "format3"
TABLE = SAVED.parent / "format2" / "wide.csv"
# ETS and Theta are fitted afresh to each table, so a fix to them may move a mixture a little.
TOLERANCES = {"dlinear": 1e-5, "ridge": 1e-5, "auto": 0.1, "auto_pcr": 0.1, "short": 0.5}


@pytest.mark.parametrize(("name", "tolerance"), TOLERANCES.items())
def test_a_run_gives_the_same_forecast_and_can_be_saved_again(name, tolerance, tmp_path):
    Forecaster.load(SAVED / name).save(tmp_path)
    expected = pd.read_csv(SAVED / f"{name}.expected.csv", index_col="day")
    metrics = json.loads((SAVED / name / "metrics.json").read_text())
    for run in map(Forecaster.load, (SAVED / name, tmp_path)):
        forecast = run.predict(TABLE, level=60)
        assert list(forecast.index.astype(str)) == list(expected.index)
        np.testing.assert_allclose(forecast[["a", "b"]], expected[["a", "b"]], rtol=0, atol=tolerance)
        ours, theirs = ((each["a-hi-60"] - each["a-lo-60"]).mean() for each in (forecast, expected))
        assert 0.5 < ours / theirs < 2  # widths start from the error that ETS and Theta expect
        assert run.metrics.items() >= metrics.items()  # and so the weights are the same
        assert f"MSE {metrics['test']['mse']:.4f}" in run.summary()
        assert run.series_errors.to_csv(lineterminator="\n") == (SAVED / name / "series.csv").read_text()


@pytest.mark.parametrize("name", ["auto", "auto_pcr"])
def test_a_mixtures_network_scores_as_it_did(name):
    run = Forecaster.load(SAVED / name)
    scores = score(run.network, run.prepare(TABLE).test, 64)
    assert scores["mae"] == pytest.approx(run.metrics["members"]["dprnet"]["mae"], rel=1e-4)


def test_a_run_takes_only_a_table_that_starts_with_its_own_rows():
    run, table = Forecaster.load(SAVED / "auto"), pd.read_csv(TABLE, index_col="day", parse_dates=True)
    assert run.evaluate(pd.concat([table, table.shift(120, "D")]))["windows"] == 47
    with pytest.raises(ValueError, match="the run holds no times to compare"):
        run.evaluate(table[10:])


def test_overwriting_a_run_replaces_all_of_its_files(tmp_path):
    folder = shutil.copytree(SAVED / "auto", tmp_path / "run")
    Forecaster.load(SAVED / "dlinear").save(folder, overwrite=True)
    assert len(list(folder.iterdir())) == 4
    assert (folder / "series.csv").read_bytes() == (SAVED / "dlinear" / "series.csv").read_bytes()
