"""What the library asks of a fresh process, and does to it."""

import platform
import re
import subprocess
import sys
import tomllib

import pytest

ON_TORCH_ALONE = """
import io, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # importing any of them now raises
import torch
from dpr import DPR, PCR, DLinear, DPRNet, ITransformer, PatchTST, attach_dpr, detach_dpr, orthogonal_loss

x, y = torch.randn(8, 24, 3), torch.randn(8, 4, 3)
assert DPR(3)(x).equal(x)
adapted = PatchTST(24, 4, 3, d_model=16)
layer = attach_dpr(adapted)
for model in DLinear(24, 4, 3), DPRNet(24, 4, 3, d_model=16), ITransformer(24, 4, 3, d_model=16), adapted:
    (model(x).square().mean() + orthogonal_loss(model)).backward()
    torch.optim.Adam(model.parameters(), weight_decay=0.1).step()
assert layer.gamma != 0
for routing in "persistent", "input":
    pcr = PCR(adapted, routing=routing)
    pcr.fit([(x, y)], [(x, y)], rounds=1, max_features=8, joint=routing == "input", epochs=1)
    torch.save(pcr, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x).equal(pcr(x))
assert detach_dpr(adapted) is layer
"""

WATCHING_THE_ALLOCATOR = """
import contextlib, ctypes, gc, sys
import torch
from dpr import DLinear
from dpr.cli import main
from dpr.training import Recipe, train
from dpr.training.windows import Windows

class Usage(ctypes.Structure):
    _fields_ = [("_", ctypes.c_size_t * 3), ("mapped_blocks", ctypes.c_size_t), ("__", ctypes.c_size_t * 6)]

libc, kept = ctypes.CDLL(None), []
libc.mallinfo2.restype = Usage

def maps_large_blocks():
    before = libc.mallinfo2().mapped_blocks
    kept.append(bytes(30 << 20))  # freeing it would retune the allocator
    return libc.mallinfo2().mapped_blocks > before

windows, threshold = Windows(torch.randn(40, 1), 8, 2), gc.get_threshold()
train(DLinear(8, 2, 1), windows, windows, Recipe(epochs=1))  # which scores too
with contextlib.suppress(SystemExit):
    main(["--help"])
assert maps_large_blocks() and gc.get_threshold() == threshold
sys.argv = ["dpr", "--help"]
with contextlib.suppress(SystemExit):
    main()
assert not maps_large_blocks()
"""


def run(program, *arguments):
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_model_layer_needs_torch_alone(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    names = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in project["dependencies"]}
    assert {"numpy", "pandas", "pyarrow", "safetensors"} <= names
    run(ON_TORCH_ALONE, "scipy", "triton", *names - {"torch", "filelock"})  # torch itself requires filelock


@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.33"), reason="needs glibc's mallinfo2")
def test_only_a_command_in_its_own_process_tunes_the_allocator():
    run(WATCHING_THE_ALLOCATOR)
