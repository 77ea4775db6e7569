"""A step under DDP or FSDP changes the model as a step on the whole batch does. DTensors work too."""

import os
import subprocess
import sys

import pytest
import torch


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo")
def test_ddp_and_fsdp(kernels, tmp_path, pytestconfig):
    if kernels.interpreted:
        pytest.skip("too slow in Triton's interpreter")
    ranks = 2 if kernels.device == "cpu" else 1  # NCCL wants a GPU a rank
    rest = [str(ranks), str(tmp_path / "store"), kernels.name, kernels.device]
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.contract.distributed_worker", str(rank), *rest],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        for worker in workers:
            assert {"DDP", "FSDP1", "FSDP2", "DTensor"} <= set(worker.communicate(timeout=180)[0].split())
            assert worker.returncode == 0
    finally:
        for worker in workers:
            worker.kill()
