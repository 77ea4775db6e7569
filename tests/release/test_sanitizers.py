"""`make sanitize`: each build of the CPU kernels under g++'s AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
import sys

import pytest

from csrc import build
from dpr_kernels.runtime import cpu

CALLS = 1000
BUILDS = {name: build.INSTRUCTION_SETS[name] for name in cpu.kernels.instruction_sets()}
BUILDS["sixteen_lanes"] = ["-DDPR_LANES=16", "-Wno-psabi"]

# Unoptimised, so that every load in the source is checked. Each build stands in for all instruction sets.
FLAGS = ["-O0", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
FLAGS += ["-DDPR_ISA=baseline", "-Davx2=baseline", "-Davx512=baseline"]


def compiler(*arguments):
    return subprocess.check_output([*build.cpu_compiler(), *FLAGS, *arguments], text=True).strip()


@pytest.fixture(scope="module")
def bindings(tmp_path_factory):
    path = tmp_path_factory.mktemp("bindings") / "module.o"
    compiler("-c", build.CSRC / "cpu/module.cpp", "-o", path)
    return path


@pytest.fixture
def run_sanitized(bindings, tmp_path, pytestconfig):
    """Builds `tmp_path/csrc` into a copy of the package, and makes the awkward calls on it."""
    for name in ("csrc", "dpr_kernels", "tests"):
        shutil.copytree(pytestconfig.rootpath / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))

    def run(flags):
        sources = [tmp_path / "csrc" / path for path in build.CPU_KERNELS]
        module = tmp_path / "dpr_kernels/_cpu.so"
        compiler(f"-iquote{tmp_path}/csrc", *flags, *sources, bindings, *build.LINK_MODULE, "-o", module)
        # Python is not instrumented, so the runtime must load first, with the C++ library that it wraps.
        preload = " ".join(compiler(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
        # Python and torch leave memory allocated at exit; tests/test_leaks.py looks for growth instead.
        options = {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0", "OMP_WAIT_POLICY": "passive"}
        command = [sys.executable, "-m", "tests.release.awkward_calls", str(CALLS)]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | options, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("name", BUILDS)
def test_clean(run_sanitized, name):
    result = run_sanitized(BUILDS[name])
    assert result.returncode == 0, result.stderr


def test_an_overrun_inside_the_workspace_is_caught(run_sanitized, tmp_path):
    header = tmp_path / "csrc/dpr/cpu/routing.h"
    header.write_text(header.read_text().replace("arena.take(", "arena.take(-kLineFloats + "))
    result = run_sanitized(BUILDS["baseline"])
    assert result.returncode != 0
    assert "AddressSanitizer: use-after-poison" in result.stderr
