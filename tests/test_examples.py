"""Each script of examples/ runs in this process, with a tiny random model in place of a download."""

import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.forecaster.quick import save_tiny_chronos
from tests.hosts import zoo
from tests.hosts.conftest import unreported_warnings  # noqa: F401  (it also puts the hosts on the path)

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_every_example_has_a_test():
    assert [path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()] == []


def test_padded_batches(run):
    names = run("padded_batches")
    assert names["accuracy"] > 0.9
    assert names["difference"] < 1e-4


def test_streaming(run):
    names = run("streaming")
    assert not torch.equal(names["whole"], names["x"])
    assert names["difference"] < 1e-5


def test_batched_decoding(run):
    lengths = run("batched_decoding")["lengths"]
    assert 0 < (lengths - torch.tensor([8, 5, 2])).sum() < 3 * 6  # some rows were idle, and some were not


def test_adapter_with_trainer(run, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # `make hosts` leaves out this dependency of transformers
    zoo.library("transformers")
    names = run("adapter_with_trainer")
    assert names["loaded"].dpr.gamma.item() == names["model"].dpr.gamma.item() != 0
    assert names["error"] < 0.5 * names["series"].var()


def test_pcr_on_chronos(run, monkeypatch):
    pipeline = zoo.library("chronos").ChronosBoltPipeline
    model = zoo.build("chronos-Bolt").model.eval()
    monkeypatch.setattr(pipeline, "from_pretrained", lambda name: pipeline(model))
    errors = run("pcr_on_chronos")["errors"]
    assert (errors["with PCR"] < errors["without PCR"]).tolist() == [True] * 3


def test_table_to_forecast(run):
    forecast = run("table_to_forecast")["forecast"]
    assert forecast.index.equals(pd.date_range("2024-05-20", periods=7))
    assert forecast["shop"].tolist() == pytest.approx([100] * 5 + [180] * 2, rel=0.2)
    assert (forecast["shop-lo-80"] < forecast["shop-hi-80"]).all()


def test_table_with_pretrained(run, tmp_path, monkeypatch):
    model = save_tiny_chronos("Bolt", tmp_path / "model")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: model)
    names = run("table_with_pretrained")
    assert "pretrained" in names["forecaster"].metrics["members"]
    assert names["forecast"]["shop"].tolist() == pytest.approx([100] * 5 + [180] * 2, rel=0.3)
