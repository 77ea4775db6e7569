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

from dpr import Forecaster, detach_dpr
from tests.released.make import ADAPTERS, ILL_CONDITIONED, MODULES, TABLES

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


def check_output(module, name, tensors):
    x, expected = tensors["x"], tensors["y"][name]
    if name == ILL_CONDITIONED:  # its saved fp32 output is itself 2e-5 from the exact one
        module, x = copy.deepcopy(module).double(), x.double()
        expected = x.new_tensor(json.loads((SAVED / "exact.json").read_text()))
    torch.testing.assert_close(module(x), expected)


@pytest.mark.parametrize("name", [*MODULES, *STAND_INS])
def test_a_pickled_module_gives_the_same_numbers_and_can_be_copied_and_loaded_into(modules, tensors, name):
    again = copy.deepcopy(modules[name])
    again.load_state_dict(modules[name].state_dict())
    for module in (modules[name], again):
        check_output(module, name, tensors)


@pytest.mark.parametrize("name", MODULES)
def test_a_state_dict_gives_the_same_numbers(tensors, name):
    module = MODULES[name]().eval()
    module.load_state_dict(tensors["states"][name])
    check_output(module, name, tensors)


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
        bounds = list(expected.filter(regex="-(lo|hi)-"))
        pd.testing.assert_frame_equal(forecast.drop(columns=bounds), expected.drop(columns=bounds), atol=1e-5)
        widths, expected_widths = (each[bounds].diff(axis=1).iloc[:, 1::2] for each in (forecast, expected))
        pd.testing.assert_frame_equal(widths, expected_widths, rtol=0.3)  # all series now share one shape
        assert run.evaluate(SAVED / table) == pytest.approx(metrics["test"], rel=1e-4)
        assert run.metrics.items() >= metrics.items()
        assert f"MSE {metrics['test']['mse']:.4f}" in run.summary()


def test_a_run_takes_only_a_table_that_starts_with_its_own_rows():
    run, table = Forecaster.load(SAVED / "itransformer"), pd.read_csv(SAVED / "bare.csv")
    assert run.evaluate(pd.concat([table, table[::-1]], ignore_index=True))["windows"] > 0
    for score in (run.evaluate, run.fit_pcr):
        with pytest.raises(ValueError, match="rows 89 to 96 would be scored as test rows"):
            score(table[:110])
        with pytest.raises(ValueError, match="may have learned from the test rows"):
            score(table + 1)


def test_overwriting_a_run_that_did_not_record_its_pictures_loses_none(tmp_path):
    folder = shutil.copytree(SAVED / "dprnet", tmp_path / "run")
    (folder / "forecast.png").write_text("a picture")
    with pytest.warns(UserWarning, match=r"do not describe the new run: 'forecast\.png'"):
        Forecaster.load(SAVED / "dlinear").save(folder, overwrite=True)
    assert (folder / "forecast.png").read_text() == "a picture"
    assert len(list(folder.glob("*.safetensors"))) == 1
