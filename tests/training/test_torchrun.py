import json
import os
import re
import subprocess
import sys

import pytest
import torch

from dpr import DPR, Forecaster
from dpr.cli import main
from dpr.training import Recipe, distributed, train
from dpr.training.windows import Windows

FIT_AND_LEAVE = """
import weakref
import numpy, pandas, torch
from dpr import Forecaster
from dpr.training import processes

with processes(torch.device("cpu")) as device:
    group = weakref.ref(torch.distributed.group.WORLD)
    forecaster = Forecaster(4, 8, "dprnet", device=device, epochs=1)
    forecaster.fit(pandas.DataFrame({"wave": numpy.sin(numpy.arange(200))}))
assert group() is None, "the process group is still alive"
"""


def in_two_processes(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*torchrun, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo")
def test_two_processes_train_the_model_that_one_does(waves, tmp_path):
    table = waves.copy()
    table.loc[40:60, "price"] = None  # so the processes' shares of a batch hold unequal numbers of targets
    table.to_csv(tmp_path / "waves.csv", index=False)
    # 257 training windows: the last batch of an epoch leaves the second process without one.
    fit = [
        "fit",
        str(tmp_path / "waves.csv"),
        "--horizon=8",
        "--lookback=16",
        "--epochs=2",
        "--batch-size=64",
    ]
    fit += ["--d-model=8", "--option=dropout=0", "--option=gamma=1", "--no-plots", "--device=cpu"]

    finished = in_two_processes("-m", "dpr", *fit, "--out", tmp_path / "two")
    assert finished.returncode == 0, finished.stderr
    assert (finished.stdout.count("Saved in"), finished.stderr.count("Read 400 rows")) == (1, 1)
    assert not re.search("find_unused_parameters|leaked", finished.stderr)

    assert main([*fit, "--out", str(tmp_path / "one")]) == 0
    one, two = (Forecaster.load(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(two.network.state_dict(), one.network.state_dict(), atol=1e-5, rtol=1e-4)
    assert two.metrics["epochs"] == [pytest.approx(epoch, rel=1e-5) for epoch in one.metrics["epochs"]]


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo")
def test_the_process_group_ends_with_the_fit():
    """Threads of a group that lives on can abort the process as it exits."""
    finished = in_two_processes("--no-python", sys.executable, "-c", FIT_AND_LEAVE)
    assert finished.returncode == 0, finished.stderr


class LayerDrop(torch.nn.Module):
    """Skips each of its layers in turn. The penalty still reaches a DPR layer that was skipped."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(2, 2), DPR(2, gamma=1.0), torch.nn.Linear(2, 2)])
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        for number, layer in enumerate(self.layers):
            x = x if self.training and number == self.calls % 3 else layer(x)
        return x


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo")
def test_a_module_that_skips_layers_trains_under_ddp_as_it_does_alone(monkeypatch):
    def trained():
        torch.manual_seed(0)
        model, windows = LayerDrop(), Windows(torch.randn(40, 2), 4, 4)
        train(model, windows, windows, Recipe(epochs=2, batch_size=8))
        return model.state_dict()

    def wrapped_even_in_one_process(model):
        with monkeypatch.context() as patch:
            patch.setattr(distributed, "size", lambda: 2)
            return synchronised(model)

    alone, synchronised = trained(), distributed.synchronised
    monkeypatch.setattr(distributed, "synchronised", wrapped_even_in_one_process)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        torch.testing.assert_close(trained(), alone)
    finally:
        torch.distributed.destroy_process_group()


def test_without_torchrun_a_rank_left_in_the_environment_does_not_lose_the_run(waves, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    waves.to_csv(tmp_path / "waves.csv", index=False)
    options = ["--horizon=8", "--model=dlinear", "--epochs=1", "--no-plots", "--out", str(tmp_path / "run")]
    assert main(["fit", str(tmp_path / "waves.csv"), *options]) == 0
    assert json.loads((tmp_path / "run/metrics.json").read_text())["best_epoch"] == 1
