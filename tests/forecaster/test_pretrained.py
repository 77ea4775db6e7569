"""A pretrained member, with tiny random Chronos models from a folder."""

import io
import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from dpr import Forecaster
from dpr.cli import main
from dpr.pcr.coverage import CONTEXT_TOLERANCE
from tests.forecaster.quick import save_tiny_chronos
from tests.hosts.conftest import unreported_warnings  # noqa: F401  (it also puts the hosts on the path)

pytestmark = pytest.mark.filterwarnings("error::dpr.pcr.UncorrectedWarning", "ignore:the validation rows are")
HORIZON = 4


@pytest.fixture(scope="module")
def table():
    days = np.arange(600)[:, None]
    values = [100, 1] * (3 + np.sin(2 * np.pi * days / 4) + np.random.default_rng(0).normal(0, 0.1, (600, 2)))
    return pd.DataFrame(values, pd.date_range("2024-01-01", periods=600), ["a", "b"])


@pytest.fixture(scope="module", params=["Bolt", "2"])
def folder(request, tmp_path_factory):
    return save_tiny_chronos(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def bolt(tmp_path_factory):
    return save_tiny_chronos("Bolt", tmp_path_factory.mktemp("model"))


def alone(folder, table, horizon=HORIZON, **options):
    return Forecaster(horizon, model="pretrained", pretrained=folder, **options).fit(table, progress=False)


@pytest.fixture(scope="module")
def corrected(folder, table):
    return alone(folder, table[:200])


def zero_shot(folder, values, horizon=HORIZON):
    """The library's own deciles, [H, 3]."""
    pipeline = sys.modules["chronos"].BaseChronosPipeline.from_pretrained(folder, use_kernels=False)
    deciles, _ = pipeline.predict_quantiles([torch.tensor(values).float()], horizon, [0.1, 0.5, 0.9])
    return deciles[0].reshape(horizon, 3).numpy()


def test_without_a_correction_the_forecast_is_the_librarys_at_its_whole_context(folder, table):
    forecaster = alone(folder, table, pretrained_windows=2)
    assert forecaster.metrics["test"]["windows"] == forecaster.metrics["validation"]["windows"] == 2
    assert forecaster.evaluate(table) == forecaster.metrics["test"]
    assert "without PCR: there were too few windows" in forecaster.summary()
    frame = table.assign(young=table["a"][-3:])
    forecast = forecaster.predict(frame)
    for name in frame:
        expected = zero_shot(folder, frame[name].dropna().to_numpy())[:, 1]
        np.testing.assert_allclose(forecast[name], expected.clip(0), rtol=1e-3, atol=1e-3)


def test_its_quantiles_shape_the_interval(bolt, table):
    middle, low, high = (
        alone(bolt, table[["a"]] - 1000, pretrained_windows=2).predict(table[["a"]] - 1000, level=80).iloc[0]
    )
    tenth, median, ninetieth = zero_shot(bolt, table["a"].to_numpy())[0]
    assert tenth < median < ninetieth
    assert (high - middle) / (middle - low) == pytest.approx(
        (ninetieth - median) / (median - tenth), rel=0.01
    )


def test_pcr_corrects_it_and_the_summary_shows_both(corrected):
    metrics = corrected.metrics
    assert metrics["pretrained"]["corrected_series"] == ["a", "b"]
    assert metrics["test"]["mae"] < 0.8 * metrics["baselines"]["pretrained_without_pcr"]["mae"]
    assert "pretrained, without PCR" in corrected.summary()


def test_a_history_that_has_grown_is_cut_to_what_validation_supports(corrected, folder, table):
    limit = int(156 * CONTEXT_TOLERANCE)  # the last validation window's context
    forecast = corrected.predict(table.assign(new=table["a"]))
    assert_frame_equal(forecast[["a", "b"]], corrected.predict(table[-limit:]), rtol=1e-5)
    plain = zero_shot(folder, table["a"].to_numpy())[:, 1].clip(0)
    np.testing.assert_allclose(forecast["new"], plain, rtol=1e-3)
    truth = table["a"][-4:].to_numpy()  # the cycle is as long as the horizon
    assert abs(forecast["a"] - truth).mean() < abs(plain - truth).mean()


def test_a_history_that_is_shorter_than_validation_supports_is_not_corrected(corrected, folder, table):
    shortest = 112  # the first validation window's context of 140, over the tolerance
    for rows in (10, shortest - 1, shortest):
        forecast = corrected.predict(table[-rows:])["a"]
        plain = zero_shot(folder, table["a"][-rows:].to_numpy())[:, 1].clip(0)
        assert np.allclose(forecast, plain, rtol=1e-3) == (rows < shortest)


def test_a_second_correction_is_refused_with_the_reason(corrected, table):
    with pytest.raises(ValueError, match="the fit itself applies PCR to a pretrained model"):
        corrected.fit_pcr(table)


def test_a_run_holds_the_correction_but_not_the_model(corrected, folder, table, tmp_path):
    corrected.save(tmp_path)
    assert not [key for key in corrected.stored()[1] if "backbone" in key]
    assert json.loads((tmp_path / "run.json").read_text())["pretrained"]["origin"]["name"] == str(folder)
    expected = corrected.predict(table, level=80)
    assert_frame_equal(Forecaster.load(tmp_path).predict(table, level=80), expected, check_exact=True)


def test_a_model_that_has_moved_is_named_again_and_other_weights_are_refused(bolt, table, tmp_path):
    first = shutil.copytree(bolt, tmp_path / "first")
    alone(first, table[:60], pretrained_windows=2).save(run := tmp_path / "run")
    first.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="not on this machine; give its name or its folder"):
        Forecaster.load(run)
    assert Forecaster.load(run, pretrained=tmp_path / "moved").pretrained == str(tmp_path / "moved")
    save_tiny_chronos("Bolt", first, seed=1)
    with pytest.raises(ValueError, match="holds other weights"):
        Forecaster.load(run)


def test_only_naming_a_model_downloads_it(bolt, table, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **more: calls.append(more) or bolt)
    alone("someone/chronos", table[:60], pretrained_windows=2).save(tmp_path)
    Forecaster.load(tmp_path)
    Forecaster.load(tmp_path, pretrained="someone/chronos")
    assert [call["local_files_only"] for call in calls] == [False, True, False]
    assert [call["revision"] for call in calls] == [None, bolt.name, bolt.name]


@pytest.mark.filterwarnings("ignore:We recommend keeping prediction length")
@pytest.mark.parametrize(("rows", "horizon"), [(8, 4), (200, 20)], ids=["a short table", "a long horizon"])
def test_it_serves_where_no_correction_can_be_fitted(folder, table, rows, horizon):
    forecaster = alone(folder, table[:rows], horizon, pretrained_windows=4)
    assert forecaster.metrics["pretrained"]["corrected_series"] is None
    assert forecaster.predict(table[:rows], level=80).notna().sum().tolist() == [horizon] * 6


def test_the_commands_mix_it_with_the_others(bolt, table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table[:200].assign(flat=5.0).to_csv("data.csv")
    options = ["--horizon=4", "--epochs=1", "--d-model=8", "--no-plots", "--pretrained-windows=8"]
    assert main(["fit", "data.csv", f"--pretrained={bolt}", *options, "--out=run"]) == 0
    assert "pretrained: 100%" in capsys.readouterr().err
    members = Forecaster.load("run").metrics["members"]
    assert {"dprnet", "ets", "pretrained"} < set(members)
    assert sum(member["weight"] for member in members.values()) == pytest.approx(1)
    assert main(["pcr", "run", "data.csv", "--no-plots", "--out=corrected"]) == 0
    capsys.readouterr()
    assert main(["predict", "corrected", "data.csv"]) == 0
    forecast = pd.read_csv(io.StringIO(capsys.readouterr().out))
    np.testing.assert_allclose(forecast["a"], table["a"][200:204], rtol=0.2)
    assert (forecast["flat"] == 5).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "pretrained"}, "needs pretrained"),
        ({"model": "dlinear", "pretrained": "x"}, "joins the default mixture"),
        ({"protocol": "paper", "pretrained": "x"}, "joins the default mixture"),
        ({"pretrained": "x", "pretrained_windows": 0}, "pretrained_windows is 0"),
        ({"pretrained_windows": 4}, "pretrained_windows needs pretrained"),
        ({"pretrained": ""}, "pretrained is empty"),
    ],
    ids=str,
)
def test_options_that_do_not_go_together_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        Forecaster(HORIZON, **options)


def test_damaged_weights_are_named(bolt, table, tmp_path):
    weights = shutil.copytree(bolt, tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"weights in .*copy are damaged"):
        alone(weights.parent, table)


def test_a_folder_without_a_model_and_a_missing_extra_are_named(bolt, table, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="holds no Chronos-Bolt or Chronos-2 model"):
        alone(tmp_path, table)
    monkeypatch.setitem(sys.modules, "chronos", None)
    with pytest.raises(ImportError, match=r"install dpr-kernels with its extra, \[pretrained\]"):
        alone(bolt, table)
