"""What `pip` does with no compiler, with one that fails, and with an earlier build's leftovers."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from email import message_from_bytes

import pytest

SOURCES = ("csrc", "dpr", "dpr_kernels", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py")


@pytest.fixture
def build_wheel(tmp_path, pytestconfig):
    """Runs pip on a clean copy of the sources, with only `tmp_path/bin` on the PATH."""
    source = tmp_path / "source"
    source.mkdir()
    (tmp_path / "bin").mkdir()
    for name in SOURCES:
        path = pytestconfig.rootpath / name
        if path.is_dir():
            shutil.copytree(path, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        else:
            shutil.copy(path, source)
    # Build isolation would need the network; a torch that cannot be imported stands in for it.
    (tmp_path / "isolation").mkdir()
    (tmp_path / "isolation/torch.py").write_text("raise ImportError('the build must not need torch')")
    environment = {"PATH": str(tmp_path / "bin"), "PYTHONPATH": str(tmp_path / "isolation")}
    environment |= {"DPR_BUILD_CUDA": "0", "HOME": str(tmp_path)}
    environment |= {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", "--wheel-dir", tmp_path]
    command = [sys.executable, "-m", "pip", "wheel", *options, source]

    def build(compiler=None):
        if compiler:
            (tmp_path / "bin/c++").write_text(f"#!/bin/sh\n{compiler}\n")
            (tmp_path / "bin/c++").chmod(0o755)
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return build


RUN_ON_THE_REFERENCE = """
import torch, dpr_kernels
from dpr import DPR
print(dpr_kernels.__file__)
print(dpr_kernels.backends()["cpu"].detail)
x = torch.ones(2, 3, 8, requires_grad=True)
DPR(8)(x).sum().backward()
assert x.grad.equal(x)  # a fresh layer is the identity
"""


def test_with_no_compiler_the_wheel_runs_on_the_reference(build_wheel, tmp_path):
    result = build_wheel()
    assert result.returncode == 0, result.stderr
    (path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(tmp_path / "site")
    assert path.name.endswith("-none-any.whl")

    (metadata,) = (tmp_path / "site").glob("*.dist-info/METADATA")
    # A floor and nothing more, so that pip leaves an installed torch alone.
    assert "torch>=2.11" in message_from_bytes(metadata.read_bytes()).get_all("Requires-Dist")

    # Without -S an editable install's import hook would supply the checkout's native modules.
    command = [sys.executable, "-S", "-c", RUN_ON_THE_REFERENCE]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, cwd=tmp_path / "site", env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    imported, reason = result.stdout.splitlines()
    assert imported.startswith(str(tmp_path))
    assert reason.startswith("not built")
    assert "SlowBackendWarning" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="nothing is compiled on Windows")
def test_a_compiler_that_fails_stops_the_install(build_wheel, tmp_path):
    result = build_wheel(compiler="echo 'this compiler is broken' >&2; exit 1")
    assert result.returncode != 0
    assert "this compiler is broken" in result.stderr
    assert "dpr_kernels._cpu failed to build" in result.stderr
    assert "CXX=none" in result.stderr
    assert not list(tmp_path.glob("*.whl"))


@pytest.mark.skipif(sys.platform == "win32", reason="nothing is compiled on Windows")
def test_a_module_from_an_earlier_build_stays_out_of_the_wheel(build_wheel, tmp_path):
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    built = tmp_path / f"source/build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    (built / "dpr_kernels").mkdir(parents=True)
    (built / f"dpr_kernels/_cuda{suffix}").touch()
    result = build_wheel(compiler='for output; do :; done; : > "$output"')  # writes its last argument
    assert result.returncode == 0, result.stderr
    assert (built / f"dpr_kernels/_cpu{suffix}").exists()
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert [name for name in wheel.namelist() if name.endswith(suffix)] == [f"dpr_kernels/_cpu{suffix}"]


def test_the_kernels_work_where_another_project_has_taken_the_name_dpr(tmp_path, pytestconfig):
    (tmp_path / "dpr.py").write_text("raise ImportError('this is the other project')")
    program = "import torch, dpr_kernels; print(dpr_kernels.sparse_ridge_fit(torch.eye(2), torch.ones(2), 2))"
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    )
    assert printed == "tensor([0.5000, 0.5000])\n"
