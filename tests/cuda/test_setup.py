"""When the `cuda` back end is built, for which GPUs, and what it says when it cannot run."""

import importlib.machinery
import inspect
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from csrc import build
from dpr_kernels.dispatch import availability

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="nothing is compiled on Windows")


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    """An nvcc that knows architectures up to sm_90, and fails to compile anything."""
    path = tmp_path / "bin/nvcc"
    path.parent.mkdir()
    path.write_text(
        '#!/bin/sh\n[ "$1" = --list-gpu-arch ] && echo compute_70 compute_75 compute_80 compute_90\n'
    )
    path.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(build, "CXX", ["sh"])
    for name in ("TORCH_CUDA_ARCH_LIST", "DPR_BUILD_CUDA", "MAX_JOBS"):
        monkeypatch.delenv(name, raising=False)
    return str(path)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("", [75, 80, 90]),
        ("8.6", [86]),
        ("6.1;7.5 9.0a;12.0+PTX", [75, 90, 120]),
        ("Ampere;Hopper+PTX", [80, 86, 90]),
        ("Volta;Turing;Ampere", [75, 80, 86]),
        ("Ampere+Tegra", [87]),
        ("Kepler+Tesla Maxwell+Tegra Volta+Tegra Blackwell+Tegra+PTX", [110]),
        ("8.6(8.0)", [86]),
        ("native", [75, 80, 90]),
        ("Pascal;7.0", [75]),
    ],
)
def test_architectures(nvcc, monkeypatch, asked, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", asked)
    assert build.cuda_architectures(nvcc) == expected


def test_every_name_that_torch_knows_builds_for_torchs_gpus(nvcc, monkeypatch):
    source = inspect.getsource(cpp_extension._get_cuda_arch_flags)
    names = re.findall(r"\('([A-Z][\w+]+)', '\d", source)
    assert "Ampere+Tegra" in names
    for name in names:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", name)
        built = build.cuda_architectures(nvcc)
        for gpu in map(int, re.findall(r"code=sm_(\d+)", " ".join(cpp_extension._get_cuda_arch_flags()))):
            assert gpu < 75 or any(gpu // 10 * 10 <= number <= gpu for number in built), name


@pytest.mark.parametrize("entry", ["sm_80", "Ampere+Tesla", "8", "+PTX"])
def test_an_unusable_architecture_is_named(nvcc, monkeypatch, entry):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", f"9.0;{entry}")
    with pytest.raises(SystemExit, match=f"ARCH_LIST holds '{re.escape(entry)}'.*DPR_BUILD_CUDA=0"):
        build.cuda_architectures(nvcc)


def test_an_nvcc_that_knows_no_usable_gpu_is_named(nvcc):
    Path(nvcc).write_text("#!/bin/sh\necho compute_60 compute_70\n")
    with pytest.raises(SystemExit, match=r"nvcc --list-gpu-arch` names no GPU.*DPR_BUILD_CUDA=0"):
        build.cuda_architectures(nvcc)


@pytest.mark.usefixtures("nvcc")
def test_it_is_built_wherever_nvcc_is_found_unless_declined(monkeypatch):
    assert "dpr_kernels._cuda" in build.buildable_modules()
    monkeypatch.setenv("DPR_BUILD_CUDA", "0")
    assert build.buildable_modules() == ["dpr_kernels._cpu"]


@pytest.mark.usefixtures("nvcc")
def test_the_build_follows_the_environment_and_a_failure_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "3")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 8.9 9.0")
    with pytest.raises(SystemExit, match=r"_cuda failed to build.*DPR_BUILD_CUDA=0"):
        build.build({"dpr_kernels._cuda": tmp_path / "_cuda.so"}, tmp_path)
    flags = set((tmp_path / "dpr_kernels._cuda/build.ninja").read_text().split())
    assert "--threads=3" in flags
    assert {flag.partition("=arch=")[2] for flag in flags if "gencode" in flag} == {
        "compute_75,code=sm_75",
        "compute_89,code=sm_89",
        "compute_89,code=sm_90",
        "compute_89,code=compute_89",
    }


def test_not_built(monkeypatch):
    monkeypatch.setitem(sys.modules, "dpr_kernels._cuda", None)
    assert availability._cuda() == availability.Availability(
        False, "not built: reinstall with nvcc on the PATH"
    )


@pytest.mark.parametrize(
    ("driver", "has_gpu", "available", "detail"),
    [
        (0, False, False, "there is no NVIDIA driver"),
        (12080, True, False, "the driver is too old (CUDA 12.8)"),
        (13010, False, False, "torch sees no GPU"),
        (13000, True, True, "for sm_80, sm_90"),
    ],
)
def test_availability_gives_its_reason(monkeypatch, driver, has_gpu, available, detail):
    module = types.SimpleNamespace(
        driver_version=lambda: driver, runtime_version=13010, architectures="80 90"
    )
    module.__spec__ = importlib.machinery.ModuleSpec("dpr_kernels._cuda", None)
    monkeypatch.setitem(sys.modules, "dpr_kernels._cuda", module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    status = availability._cuda()
    assert status.available == available
    assert status.detail.startswith("built with CUDA 13.1")
    assert detail in status.detail
