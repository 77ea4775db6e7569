"""What users saved with an earlier release still opens, and gives the numbers that it gave then."""

import copy
import gzip
import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

from dpr import Forecaster, detach_dpr
from tests.released.make import ADAPTERS, MODULES, TABLES, fit_with_checkpoint

SAVED = Path(__file__).parent / "format2"
STAND_INS = ["as in neuralforecast", "as in transformers", "after a decoder", "with a reported scale"]


def load(name, **options):
    return torch.load(io.BytesIO(gzip.decompress((SAVED / name).read_bytes())), **options)


@pytest.fixture(scope="module")
def modules():
    return load("modules.pt.gz", weights_only=False)


@pytest.fixture(scope="module")
def tensors():
    return load("tensors.pt.gz")


@pytest.mark.parametrize("name", [*MODULES, *STAND_INS])
def test_a_pickled_module_gives_the_same_numbers_and_can_be_copied_and_loaded_into(modules, tensors, name):
    again = copy.deepcopy(modules[name])
    again.load_state_dict(modules[name].state_dict())
    for module in (modules[name], again):
        torch.testing.assert_close(module(tensors["x"]), tensors["y"][name])


@pytest.mark.parametrize("name", MODULES)
def test_a_state_dict_gives_the_same_numbers(tensors, name):
    module = MODULES[name]().eval()
    module.load_state_dict(tensors["states"][name])
    torch.testing.assert_close(module(tensors["x"]), tensors["y"][name])


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_pickled_adapter_can_be_detached(modules, tensors, name):
    module = copy.deepcopy(modules[name])
    detach_dpr(module)
    assert not torch.allclose(module(tensors["x"]), tensors["y"][name])


def test_a_pickled_model_can_be_reset(modules):
    head = copy.deepcopy(modules["dlinear"]).head
    head.to_empty(device="cpu").reset_parameters()
    assert torch.equal(head.averaging, modules["dlinear"].head.averaging)


@pytest.mark.parametrize(("name", "table"), TABLES.items())
def test_a_run_gives_the_same_forecast_and_scores_and_can_be_saved_again(name, table, tmp_path):
    Forecaster.load(SAVED / name).save(tmp_path)
    expected = pd.read_csv(SAVED / f"{name}.expected.csv")
    metrics = json.loads((SAVED / name / "metrics.json").read_text())
    for run in map(Forecaster.load, (SAVED / name, tmp_path)):
        forecast = pd.read_csv(io.StringIO(run.predict(SAVED / table, level=60).to_csv()))
        pd.testing.assert_frame_equal(forecast, expected, rtol=1e-5, atol=1e-5)
        assert run.evaluate(SAVED / table) == pytest.approx(metrics["test"], rel=1e-4)
        assert run.metrics == metrics
        assert f"MSE {metrics['test']['mse']:.4f}" in run.summary()


def test_a_checkpoint_resumes(tmp_path):
    checkpoint = shutil.copy(SAVED / "checkpoint.safetensors", tmp_path)
    epochs = fit_with_checkpoint(SAVED / "wide.csv", checkpoint).metrics["epochs"]
    expected = json.loads((SAVED / "checkpoint.expected.json").read_text())
    assert epochs == [pytest.approx(epoch, rel=1e-5) for epoch in expected]


@pytest.mark.filterwarnings("error")
def test_a_run_knows_its_rows_as_far_as_it_recorded_them():
    run, table = Forecaster.load(SAVED / "itransformer"), pd.read_csv(SAVED / "bare.csv")
    older = pd.concat([table[::-1]] * 2 + [table], ignore_index=True)
    for honest in (table, table[40:], pd.concat([table, table[::-1]], ignore_index=True)):
        assert run.evaluate(honest)["windows"] > 0
    for seen, rows in [(table[:110], "89 to 96"), (table[:90], "73 to 90"), (older, "289 to 336")]:
        for score in (run.evaluate, run.fit_pcr):
            with pytest.raises(ValueError, match=f"rows {rows} would be scored as test rows"):
                score(seen)
    for unknown in (table[:60], table + 1):
        with pytest.warns(UserWarning, match="may have been trained on these test rows"):
            run.evaluate(unknown)


def test_overwriting_a_run_that_did_not_record_its_pictures_loses_none(tmp_path):
    folder = shutil.copytree(SAVED / "dprnet", tmp_path / "run")
    for name in ("forecast.png", "experts.png"):  # a run without PCR never drew the second
        Figure(figsize=(1, 1), dpi=10).savefig(folder / name)
    (folder / "training.png").write_text("mine")
    with pytest.warns(UserWarning, match="forecast.png is now forecast.old.png"):
        Forecaster.load(SAVED / "dlinear").save(folder, overwrite=True)
    assert {path.name for path in folder.glob("*.png")} == {"forecast.old.png", "experts.png", "training.png"}
    assert len(list(folder.glob("*.safetensors"))) == 1
