"""Which back end a call gets, and what the user is told."""

import subprocess
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import dpr_kernels
from dpr_kernels import Availability, SlowBackendWarning, backend_for, fused_dpr
from dpr_kernels.dispatch import availability, backend_choice
from tests.dpr_calls import assert_right, make_call

pytestmark = pytest.mark.filterwarnings("error::dpr_kernels.SlowBackendWarning")


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    availability.warn_once.cache_clear()


@pytest.fixture
def _no_kernels(monkeypatch):
    monkeypatch.setattr(
        backend_choice, "availability", lambda name: Availability(False, f"{name} is missing")
    )


def test_every_back_end_has_a_status_and_a_reason():
    found = dpr_kernels.backends()
    assert list(found) == ["reference", "cpu", "triton", "cuda"]
    assert found["reference"]
    assert all(status.detail for status in found.values())


@pytest.fixture
def _an_a100(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr("shutil.which", lambda name: name)


@pytest.mark.usefixtures("_an_a100")
def test_triton_without_pythons_headers_is_unavailable(monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    assert "Python.h" in availability._triton().detail
    (tmp_path / "Python.h").touch()
    assert availability._triton()


@pytest.mark.usefixtures("_an_a100")
def test_triton_is_unavailable_where_it_takes_no_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert availability._triton() == Availability(False, "cuda:0 is sm_75, but should be sm_80 or newer")
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert availability._triton() == Availability(
        False, "it runs on NVIDIA GPUs, and this torch is built for ROCm"
    )


@pytest.mark.usefixtures("_an_a100")
def test_a_triton_that_fails_to_load_is_broken(monkeypatch):
    monkeypatch.setattr("os.path.exists", lambda _: True)
    with mock.patch.object(availability.importlib, "import_module", side_effect=OSError("undefined symbol")):
        status = availability._triton()
    assert status == Availability(False, "its module does not load: undefined symbol", broken=True)


@pytest.mark.parametrize(
    ("platform", "names"), [("win32", ["cpu", "triton", "cuda"]), ("darwin", ["triton", "cuda"])]
)
def test_no_advice_is_given_that_cannot_help_on_this_system(monkeypatch, platform, names):
    monkeypatch.setattr(availability, "sys", types.SimpleNamespace(platform=platform))
    for name in names:
        status = availability.availability.__wrapped__(name)
        assert (status.available, status.broken) == (False, False)
        assert "Linux" in status.detail
        assert ("WSL 2" in status.detail) == (platform == "win32")
        assert "install" not in status.detail


@pytest.mark.parametrize(
    ("built", "driver", "refusal"),
    [
        ("75 80 86 90 100 120", 13000, None),
        ("90 120", 13000, None),
        ("75 120", 13000, "it was not built for cuda:0: reinstall with TORCH_CUDA_ARCH_LIST=11.0"),
        ("80 120", 12090, "it has only PTX for cuda:0"),
    ],
)
def test_the_ptx_serves_a_card_between_those_that_were_built(monkeypatch, built, driver, refusal):
    pytest.importorskip("dpr_kernels._cuda")
    from dpr_kernels.runtime import cuda

    module = types.SimpleNamespace(architectures=built, driver_version=lambda: driver, runtime_version=13000)
    monkeypatch.setattr(cuda, "kernels", module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (11, 0))
    found = cuda.device_refusal.__wrapped__(torch.device("cuda:0"))
    assert found is None if refusal is None else found.startswith(refusal)


def test_forced_back_end_is_the_one_used(backend):
    assert backend_for(**backend.call(), backend=backend.name) == backend.name


@pytest.mark.parametrize("kernels", ["cpu", "triton"], indirect=True)
def test_auto_takes_a_kernel(kernels):
    assert backend_for(**kernels.call()) in (("cpu",) if kernels.device == "cpu" else ("triton", "cuda"))


def test_only_the_reference_takes_fp64(kernels):
    call = kernels.call(dtype=torch.float64)
    assert backend_for(**call) == "reference"
    assert torch.equal(fused_dpr(**call), fused_dpr(**call, backend="reference"))  # and no warning
    with pytest.raises(RuntimeError, match=f"'{kernels.name}' cannot run.*float64"):
        fused_dpr(**call, backend=kernels.name)


@pytest.mark.usefixtures("_no_kernels")
def test_auto_warns_once_when_a_kernel_is_missing():
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert backend_for(**make_call()) == "reference"
        assert not caught
        for length in (4, 5, 6):
            fused_dpr(**make_call((2, length, 8)))
    (warning,) = caught
    assert warning.category is SlowBackendWarning
    assert "cpu is missing" in str(warning.message)
    assert "dpr info" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.usefixtures("_no_kernels")
@pytest.mark.parametrize("name", ["cpu", "triton", "cuda"])
def test_forced_back_end_that_is_missing_raises_with_the_reason(name):
    with pytest.raises(RuntimeError, match=f"{name} is missing"):
        fused_dpr(**make_call(), backend=name)


def test_forced_back_end_refuses_another_device(kernels):
    call = kernels.call()
    other = "cuda" if kernels.device == "cpu" else "cpu"
    with pytest.raises(RuntimeError, match=f"'{other}' cannot run this call: ."):
        fused_dpr(**call, backend=other)


@pytest.mark.parametrize(
    "sizes", [{"widths": (2,) * 9}, {"widths": (301,)}, {"context": 1100}, {"patterns": 300}], ids=str
)
@pytest.mark.parametrize("kernels", ["cpu", "triton"], indirect=True)
def test_past_a_back_ends_limits_auto_takes_the_next(kernels, sizes):
    if kernels.interpreted:
        pytest.skip("auto never takes the interpreter")
    call = kernels.call(**sizes)
    with warnings.catch_warnings(record=True, action="always", category=SlowBackendWarning) as caught:
        assert_right(call, "auto")
    warned = [warning for warning in caught if warning.category is SlowBackendWarning]
    assert len(warned) == (backend_for(**call) != backend_for(**kernels.call()))


def test_importing_and_a_cpu_call_load_nothing_heavy():
    program = """
import sys, torch, dpr_kernels
from dpr import DPR, DPRNet
DPR(8)(torch.ones(2, 3, 8)).sum().backward()
heavy = {"pandas", "matplotlib", "triton", "torch._dynamo"}
print(sorted(heavy & set(sys.modules)), torch.cuda.is_initialized())
"""
    root = Path(dpr_kernels.__file__).parent.parent
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True) == "[] False\n"
