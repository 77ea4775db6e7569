"""An adapted model that neuralforecast fits, saves and loads."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from dpr import attach_dpr, detach_dpr
from dpr.adapter import load_neuralforecast
from tests.hosts.zoo import (
    QUIET,
    build,
    library,
    randomise,
)

BRIEF = QUIET | {"max_steps": 2, "val_check_steps": 2, "windows_batch_size": 4, "learning_rate": 0.1}
BRIEF["num_lr_decays"] = 1  # without decays, it gives StepLR a float, which torch 2.16 refuses
SINE = pd.DataFrame({"unique_id": 0, "ds": range(80), "y": np.sin(np.arange(80.0))})


def test_neuralforecast_fits_saves_and_reloads(tmp_path):
    models = [build(f"neuralforecast-{name}", **BRIEF).model for name in ("PatchTST", "DLinear")]
    attach_dpr(models[0], num_patterns=3, kernel_sizes=(3,), causal=True)
    forecaster = library("neuralforecast").NeuralForecast(models, freq=1)
    forecaster.fit(SINE)
    assert forecaster.models[0].dpr.gamma != 0
    forecaster.save(str(tmp_path))
    with pytest.warns(match="load_neuralforecast"), pytest.raises(Exception, match=r"unexpected keys \['dpr"):
        type(forecaster).load(str(tmp_path))
    loaded = load_neuralforecast(tmp_path).predict()
    pd.testing.assert_frame_equal(loaded, forecaster.predict(), check_like=True, check_exact=True)


def test_neuralforecast_starts_again_with_the_adapter_and_leaves_the_users_model_alone():
    models = [build("neuralforecast-PatchTST", **BRIEF).model]
    forecaster = library("neuralforecast").NeuralForecast(models, freq=1)
    attach_dpr(forecaster.models[0], num_patterns=3)
    forecaster.fit(SINE, use_init_models=True)
    assert forecaster.models[0].dpr.num_patterns == 3
    assert forecaster.models[0].dpr.gamma != 0
    detach_dpr(forecaster.models[0])
    assert not any(hasattr(model, "dpr") for model in (*models, *forecaster.models_init))


@pytest.mark.filterwarnings("ignore:.*executes any code it contains")
def test_neuralforecast_loads_the_files_of_version_3_2(tmp_path):
    case = build("neuralforecast-PatchTST")
    randomise(attach_dpr(case.model.eval(), causal=True, kernel_sizes=(3,)))
    content = {"hyper_parameters": dict(case.model.hparams), "state_dict": case.model.state_dict()}
    torch.save(content, tmp_path / "PatchTST_0.ckpt")
    for name, value in (
        ("alias_to_model", {"PatchTST": "patchtst"}),
        ("configuration", {"freq": 1, "_fitted": True}),
    ):
        (tmp_path / f"{name}.pkl").write_bytes(pickle.dumps(value))
    assert torch.equal(case(load_neuralforecast(tmp_path, allow_pickle=True).models[0].eval()), case())


def test_a_users_subclass_is_saved_and_loaded(tmp_path):
    model = build("neuralforecast-PatchTST", **BRIEF).model
    model.__class__ = type("Mine", (type(model),), {})
    attach_dpr(model)
    forecaster = library("neuralforecast").NeuralForecast([model], freq=1)
    forecaster.fit(SINE)
    forecaster.save(str(tmp_path))
    with pytest.warns(match="saved by Mine; loading it as PatchTST"):  # as it does without DPR
        loaded = load_neuralforecast(tmp_path)
    assert loaded.models[0].dpr.gamma != 0
    pd.testing.assert_frame_equal(loaded.predict(), forecaster.predict(), check_exact=True)
