"""An adapted model in the training loops of BasicTS and Time-Series-Library."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import torch

from dpr import attach_dpr
from tests.hosts import zoo
from tests.hosts.zoo import B, C, D, H, L, library


def test_basicts_trains_and_saves_under_its_default_decay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patchtst, built = library("basicts.models.PatchTST"), []

    class Adapted(patchtst.PatchTSTForForecasting):
        def __init__(self, config):
            super().__init__(config)
            built.append(attach_dpr(self))

    folder = tmp_path / "datasets" / "toy"
    folder.mkdir(parents=True)
    for split in ("train", "val", "test"):
        np.save(folder / f"{split}_data.npy", torch.randn(L + H + 3, C).numpy())
    config = library("basicts.configs").BasicTSForecastingConfig(
        model=Adapted,
        model_config=patchtst.PatchTSTConfig(input_len=L, output_len=H, num_features=C, hidden_size=D),
        dataset_name="toy", input_len=L, output_len=H, use_timestamps=False, num_epochs=1, gpus=None,
        ckpt_save_strategy=1,
    )  # fmt: skip
    library("basicts").BasicTSLauncher.launch_training(config)
    saved = torch.load(next(tmp_path.rglob("*best*.pt")), weights_only=False)["model_state_dict"]
    assert saved["dpr.gamma"] == built[0].gamma != 0
    assert config.optimizer_params["weight_decay"] > 0
    assert saved["dpr.tau"] == 1  # in the one step, at gamma = 0, only decay could move it


def test_time_series_library_trains_and_reloads(tmp_path, monkeypatch):
    # Its readers of files need several more libraries, and the loop takes only batches from them.
    monkeypatch.setitem(sys.modules, "data_provider.data_factory", SimpleNamespace(data_provider=None))
    loop = zoo.checkout("exp.exp_long_term_forecasting").Exp_Long_Term_Forecast
    monkeypatch.chdir(os.environ["TSLIB_DIR"])
    experiment = loop(zoo.tslib_options(
        model="PatchTST", use_gpu=False, use_multi_gpu=False, checkpoints=str(tmp_path), patience=1,
        train_epochs=1, learning_rate=0.01, lradj="type1", features="M",
    ))  # fmt: skip
    batch = (
        zoo.window(),
        torch.randn(B, zoo.LABEL + H, C),
        torch.rand(B, L, 4),
        torch.rand(B, zoo.LABEL + H, 4),
    )
    monkeypatch.setattr(experiment, "_get_data", lambda flag: (None, [batch, batch]))
    layer = attach_dpr(experiment.model)
    experiment.train("run")
    assert torch.load(tmp_path / "run" / "checkpoint.pth")["dpr.gamma"] == layer.gamma != 0
