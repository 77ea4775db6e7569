"""Runs on disk."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from dpr import Forecaster
from dpr.forecaster import run_format
from dpr.forecaster.run_writer import lock_run_folder
from tests.forecaster.quick import fit


@pytest.fixture
def run(fitted, tmp_path):
    fitted.save(tmp_path / "run")
    return tmp_path / "run"


def test_a_loaded_run_gives_the_same_answers(fitted, waves, run):
    loaded = Forecaster.load(run)
    assert_frame_equal(loaded.predict(waves, level=80), fitted.predict(waves, level=80), check_exact=True)
    assert loaded.evaluate(waves) == fitted.metrics["test"]
    assert loaded.metrics == fitted.metrics == json.loads((run / "metrics.json").read_text())


def test_editing_the_metrics_changes_no_forecast_and_no_saved_run(waves, tmp_path):
    forecaster = fit(waves, model="auto")
    before = forecaster.predict(waves)
    metrics = forecaster.metrics
    metrics["data"]["season"] = metrics["horizon"] = 2
    for member in metrics["members"].values():
        member["weight"] = round(member["weight"], 1)
    forecaster.save(tmp_path)
    for each in (forecaster, Forecaster.load(tmp_path)):
        assert_frame_equal(each.predict(waves), before, check_exact=True)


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
    assert sorted(path.suffix for path in run.iterdir()) == [".csv", ".json", ".json", ".safetensors", ".txt"]


def test_an_unfinished_run_is_replaced_only_when_asked_and_then_cannot_resume(fitted, tmp_path):
    run_format.checkpoint_in(tmp_path).parent.mkdir()
    run_format.checkpoint_in(tmp_path).write_text("hours of training")
    with pytest.raises(FileExistsError, match="unfinished"):
        fitted.save(tmp_path)
    fitted.save(tmp_path, overwrite=True)
    with pytest.raises(FileExistsError, match="nothing to resume"):
        lock_run_folder(tmp_path, overwrite=False, resume=True).__enter__()


@pytest.mark.parametrize("file", ["weights", "run.json", "metrics.json"])
def test_an_interrupted_save_leaves_one_whole_run(fitted, waves, run, monkeypatch, file):
    other, rename = fit(waves), Path.replace

    def interrupt_at_file(source, target):
        if target.name.startswith(file):
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(Path, "replace", interrupt_at_file)
    with pytest.raises(KeyboardInterrupt):
        other.save(run, overwrite=True)
    survivor, loaded = other if file == "metrics.json" else fitted, Forecaster.load(run)
    assert loaded.metrics == survivor.metrics
    assert_frame_equal(loaded.predict(waves), survivor.predict(waves), check_exact=True)
    assert (run / "series.csv").exists() == (file == "weights")  # never that of the other run
    assert not list(run.glob(".*"))


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*.safetensors", lambda data: data[:-4] + b"oops", "damaged.*checksum"),
        ("*.safetensors", None, "damaged.*missing"),
        ("run.json", None, "not a run"),
        ("run.json", lambda data: data[:50], "damaged.*not valid"),
        ("run.json", lambda data: data.replace(b'"d_model": 16', b'"d_model": 8'), "damaged.*checksum"),
        ("run.json", lambda data: data.replace(b'"load"', b'"loaf"'), "damaged.*checksum"),
        ("run.json", lambda data: b"[" * 100_000, "damaged.*not valid"),
        ("run.json", lambda data: b"[1]", "damaged.*not valid"),
        ("run.json", lambda data: b"\xff" + data, "damaged.*not valid"),
        ("run.json", lambda data: data.replace(b'_version": ', b'_version": 9'), "run format 9"),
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


def test_a_record_that_does_not_describe_its_weights_is_refused(run):
    record, tensors = run_format.read(run)
    del record["weights_sha256"], tensors["network.head.bias"]
    with lock_run_folder(run, overwrite=True) as writer:
        writer.write(record, tensors, {})
    with pytest.raises(ValueError, match=r"damaged.*describe"):
        Forecaster.load(run)


def test_other_line_endings_are_no_damage(fitted, run):
    (run / "run.json").write_bytes((run / "run.json").read_bytes().replace(b"\n", b"\r\n"))
    assert Forecaster.load(run).metrics == fitted.metrics
