import sys

import pytest
import torch

import dpr_kernels
from dpr.cli import main
from dpr_kernels.dispatch.availability import availability
from dpr_kernels.dpr import cpu


def test_it_names_versions_and_why_a_back_end_is_unavailable(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output
    for name, status in dpr_kernels.backends().items():
        assert f"{name:13}{'available' if status else 'unavailable'}: {status.detail}" in output


def test_check_covers_every_available_back_end(capsys):
    assert main(["info", "--check"]) == 0
    lines = capsys.readouterr().out.splitlines()
    available = [name for name, status in dpr_kernels.backends().items() if status]
    assert [line.split()[:2] for line in lines if "float32   ok" in line] == [
        [name, op] for name in available for op in ("fused_dpr", "sparse_ridge_solve")
    ]


def test_check_fails_on_a_wrong_kernel_and_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "forward", lambda x, mask, params, sizes, options, y, *_: y.copy_(x))
    monkeypatch.setattr("dpr_kernels.ridge.cpu.forward", lambda problems, w: w.fill_(1 / w.shape[1]))
    monkeypatch.setattr(
        dpr_kernels,
        "backends",
        lambda: dict.fromkeys(["cpu", "reference"], dpr_kernels.Availability(True, "")),
    )
    assert main(["info", "--check"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAILED: it is wrong: y is off") == 5
    assert output.count(" ok, ") == 5


@pytest.fixture
def native_modules(monkeypatch, tmp_path):
    """An empty folder, which is the only place where the package finds its native modules."""
    for name in ("_cpu", "_cuda", "runtime.cpu"):
        monkeypatch.delitem(sys.modules, f"dpr_kernels.{name}", raising=False)
    monkeypatch.setattr(dpr_kernels, "__path__", [str(tmp_path)])
    finders = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
    monkeypatch.setattr(sys, "meta_path", finders)
    monkeypatch.setattr("dpr.bench.info_check.CASES", [])
    availability.cache_clear()
    yield tmp_path
    availability.cache_clear()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has both modules")
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_check_fails_on_a_module_that_does_not_load(native_modules, capsys, name):
    (native_modules / f"_{name}.so").write_bytes(b"corrupt")
    assert main(["info", "--check"]) == 1
    assert f"{name:13}FAILED: its module does not load" in capsys.readouterr().out


def test_a_back_end_that_was_not_built_fails_only_if_it_is_named(native_modules, capsys):
    assert main(["info", "--check"]) == 0
    assert main(["info", "--check", "cpu"]) == 1
    assert "cpu          FAILED: not built" in capsys.readouterr().out


def test_check_tests_only_the_back_ends_that_are_named(capsys):
    assert main(["info", "--check", "cpu"]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines() if " ok, " in line} == {"cpu"}
