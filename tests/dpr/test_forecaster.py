import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from dpr import Forecaster

QUICK = {"horizon": 6, "lookback": 24, "epochs": 1, "model_options": {"d_model": 16}}


def fit(frame, **options):
    return Forecaster(**QUICK | options).fit(frame, progress=False)


@pytest.fixture(scope="module")
def fitted(waves):
    return fit(waves, epochs=12, learning_rate=1e-2)


@pytest.fixture
def run(fitted, tmp_path):
    fitted.save(tmp_path / "run")
    return tmp_path / "run"


def test_forecasts_the_next_rows_in_the_datas_units(fitted, waves):
    forecast, actual = fitted.predict(waves[:-6]), waves[-6:].set_index("date")
    assert list(forecast.index) == list(actual.index)
    assert (forecast.index.name, list(forecast.columns)) == ("date", ["load", "price"])
    assert ((forecast - actual).abs().max() < 0.25 * waves[["load", "price"]].std()).all()


def test_a_table_without_times_is_continued_by_row_number(fitted, waves):
    assert list(fitted.predict(waves[["load", "price"]]).index) == list(range(400, 406))


def test_the_test_score_is_that_of_forecasts_from_each_test_window(fitted, waves):
    values = waves[["load", "price"]].to_numpy()
    errors = [fitted.predict(waves[:row]).to_numpy() - values[row : row + 6] for row in range(320, 395)]
    errors = np.array(errors) / values[:280].std(axis=0)
    expected = {"mse": np.square(errors).mean(), "mae": np.abs(errors).mean(), "windows": 75}
    assert fitted.metrics["test"] == pytest.approx(expected, rel=1e-4)


def test_evaluate_repeats_the_fits_scores(fitted, waves):
    assert fitted.evaluate(waves) == fitted.metrics["test"]
    assert fitted.evaluate(waves, "validation") == fitted.metrics["validation"]
    assert fitted.evaluate(waves[320 - 24 :], "all") == fitted.metrics["test"]


def test_metrics_hold_the_mean_modulation(waves):
    forecaster = fit(waves, model_options={"num_patterns": 1, "gamma": -0.5})  # so m is the basis's one row
    layer = forecaster.network.blocks[0].dpr
    expected = (layer.gamma * layer.basis).abs().mean().item()
    assert forecaster.metrics["mean_modulation"] == pytest.approx(expected, rel=1e-4)


def test_metrics_name_the_back_end_that_ran(fitted, waves):
    assert fitted.metrics["backend"] == ("triton" if torch.cuda.is_available() else "cpu")
    assert fit(waves, backend="reference").metrics["backend"] == "reference"
    assert fit(waves, model_options={"top_k": 2}).metrics["backend"] == "reference"
    assert fit(waves, model_options={"use_dpr": False}).metrics["backend"] is None


def test_columns_are_matched_by_name(fitted, waves):
    shuffled = waves.assign(note="text")[["price", "note", "date", "load"]]
    assert_frame_equal(fitted.predict(shuffled), fitted.predict(waves))
    with pytest.raises(ValueError, match=r"lacks columns.*'price'"):
        fitted.predict(waves.rename(columns={"price": "cost"}))


def test_the_seed_alone_decides_the_result(waves):
    options = {"model_options": {"d_model": 16, "dropout": 0.2}}
    first = fit(waves, **options).predict(waves)
    torch.rand(3)
    with torch.no_grad():
        assert_frame_equal(fit(waves, **options).predict(waves), first, check_exact=True)
    assert not fit(waves, seed=1, **options).predict(waves).equals(first)


def test_the_callers_generator_and_data_are_left_alone(waves, run):
    state, frame = torch.get_rng_state(), waves.copy()
    fit(frame)
    Forecaster.load(run).predict(frame)
    assert torch.equal(torch.get_rng_state(), state)
    assert_frame_equal(frame, waves)


def test_nothing_from_the_test_rows_reaches_the_model(waves):
    changed = waves.copy()
    changed.loc[320:, "load"] *= -3
    first, second = fit(waves, epochs=3), fit(changed, epochs=3)
    assert_frame_equal(first.predict(waves), second.predict(waves), check_exact=True)
    assert first.metrics["epochs"] == second.metrics["epochs"]
    assert first.metrics["test"] != second.metrics["test"]


def test_only_a_named_protocol_takes_repeated_times(waves):
    repeated = pd.concat([waves[:1], waves])
    assert fit(repeated, protocol="tslib").metrics["test"]["windows"] == 75
    with pytest.raises(ValueError, match="repeated"):
        fit(repeated)


def test_gaps_in_the_times_are_reported(waves):
    with pytest.warns(UserWarning, match="unevenly spaced"):
        fit(waves.drop(index=[7, 8]))


def test_too_few_rows_are_refused(fitted, waves):
    with pytest.raises(ValueError, match=r"has 41 rows.*need 44"):
        fit(waves[:41])
    with pytest.raises(ValueError, match=r"has 23 rows.*needs the last 24"):
        fitted.predict(waves[:23])
    with pytest.raises(ValueError, match=r"has 29 rows.*needs 30"):
        fitted.evaluate(waves[:29], "all")


@pytest.mark.parametrize(
    "option",
    [
        {"horizon": 0},
        {"lookback": 2.5},
        {"model": "arima"},
        {"protocol": "mine"},
        {"seed": -1},
        {"epochs": 0},
        {"learning_rate": float("nan")},
        {"device": "cuda:99"},
        {"backend": "fast"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))}"):
        Forecaster(**QUICK | option)


def test_an_unfitted_forecaster_says_so(waves):
    with pytest.raises(RuntimeError, match="call fit"):
        Forecaster(6).predict(waves)


def test_a_loaded_run_gives_the_same_answers(fitted, waves, run):
    loaded = Forecaster.load(run)
    assert_frame_equal(loaded.predict(waves), fitted.predict(waves), check_exact=True)
    assert loaded.evaluate(waves) == fitted.metrics["test"]
    assert loaded.metrics == fitted.metrics == json.loads((run / "metrics.json").read_text())


def test_numbered_columns_and_numpy_settings_survive_saving(waves, tmp_path):
    frame = pd.DataFrame(waves[["load", "price"]].to_numpy())
    original = fit(frame, horizon=np.int64(6), epochs=np.int64(1), model_options={"kernel_sizes": (1,)})
    original.save(tmp_path)
    assert_frame_equal(Forecaster.load(tmp_path).predict(frame[[1, 0]]), original.predict(frame))


def test_a_run_is_replaced_only_when_asked_and_other_files_stay(fitted, waves, run):
    other = fit(waves)
    (run / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not empty"):
        other.save(run)
    assert Forecaster.load(run).metrics == fitted.metrics
    other.save(run, overwrite=True)
    assert Forecaster.load(run).metrics == other.metrics
    assert sorted(path.suffix for path in run.iterdir()) == [".json", ".json", ".safetensors", ".txt"]


@pytest.mark.parametrize("file", ["weights", "run.json", "metrics.json"])
def test_an_interrupted_save_leaves_one_whole_run(fitted, waves, run, monkeypatch, file):
    other, replace = fit(waves), Path.replace

    def interrupt_at_file(source, target):
        if source.name.startswith(file):
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupt_at_file)
    with pytest.raises(KeyboardInterrupt):
        other.save(run, overwrite=True)
    survivor, loaded = other if file == "metrics.json" else fitted, Forecaster.load(run)
    assert loaded.metrics == survivor.metrics
    assert_frame_equal(loaded.predict(waves), survivor.predict(waves), check_exact=True)


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*.safetensors", lambda data: data[:-4] + b"oops", "damaged.*checksum"),
        ("*.safetensors", None, "damaged.*missing"),
        ("run.json", None, "not a run"),
        ("run.json", lambda data: data[:50], "damaged.*not valid"),
        ("run.json", lambda data: data.replace(b'"d_model": 16', b'"d_model": 8'), "damaged.*describe"),
        ("run.json", lambda data: data.replace(b'_version": 1', b'_version": 2'), "run format 2"),
    ],
)
def test_a_damaged_run_is_refused(run, pattern, damage, cause):
    (path,) = run.glob(pattern)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        Forecaster.load(run)
