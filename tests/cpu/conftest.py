"""Fixtures that choose which compilation of the CPU kernels `backend="cpu"` runs."""

import importlib.util
import os
import subprocess

import pytest

import dpr_kernels
from csrc import build

STATUS = dpr_kernels.backends()["cpu"]


def _runnable():
    return importlib.import_module("dpr_kernels._cpu").instruction_sets() if STATUS else ["baseline"]


@pytest.fixture(scope="session", autouse=True)
def _needs_the_back_end():
    if not STATUS:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no cpu back end: {STATUS.detail}")


@pytest.fixture(params=_runnable())
def each_instruction_set(request, monkeypatch):
    monkeypatch.setattr("dpr_kernels.runtime.cpu.instruction_set", request.param)


@pytest.fixture(scope="session")
def sixteen_lane_module(tmp_path_factory):
    """AVX-512's vector width and tile shapes, in the baseline's instructions. It has no OpenMP."""
    path = tmp_path_factory.mktemp("sixteen_lanes") / "_cpu.so"
    one_build = ["-DDPR_ISA=baseline", "-Davx2=baseline", "-Davx512=baseline"]
    flags = ["-O0", "-Wno-psabi", "-DDPR_LANES=16", *one_build, *build.LINK_MODULE]
    sources = [build.CSRC / path for path in (*build.CPU_KERNELS, "cpu/module.cpp")]
    compiler = [word for word in build.cpu_compiler() if word != "-fopenmp"]
    subprocess.run([*compiler, *flags, *sources, "-o", path], check=True)
    spec = importlib.util.spec_from_file_location("sixteen_lanes._cpu", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def sixteen_lanes(sixteen_lane_module, monkeypatch):
    monkeypatch.setattr("dpr_kernels.runtime.cpu.kernels", sixteen_lane_module)
