"""Builds the native modules with ninja. `python -m csrc.build [cpu] [cuda]` rebuilds them in place."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import ninja
import pybind11

CSRC = Path(__file__).resolve().parent
CXX = shlex.split(os.environ.get("CXX") or "c++")
INCLUDES = [f"-I{path}" for path in (CSRC, pybind11.get_include(), sysconfig.get_path("include"))]
LINK_MODULE = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]

# The kernel source is compiled once for each; csrc/cpu/module.cpp picks one at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma", "-mf16c"]


class Plan:
    """A build.ninja in the making."""

    def __init__(self, writer: ninja.Writer) -> None:
        self.writer = writer
        writer.rule("compile", "$line -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$line $in -o $out")

    def add(self, rule: str, output: str, inputs: list[str], line: list[str]) -> str:
        self.writer.build(output, rule, inputs, variables={"line": ninja.escape(shlex.join(line))})
        return output


def _openmp_flags() -> list[str]:
    """Apple's clang has no OpenMP; the kernels then run on one thread."""
    probe = [*CXX, "-fopenmp", "-x", "c++", "-", "-o", os.devnull]
    result = subprocess.run(probe, input=b"#include <omp.h>\nint main() {}", capture_output=True)
    return ["-fopenmp"] if result.returncode == 0 else []


def cpu_compiler() -> list[str]:
    """The command line that compiles the CPU kernels, less the instruction set's own flags."""
    flags = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno"]
    return [*CXX, *flags, "-Wall", *_openmp_flags(), *INCLUDES, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def _plan_cpu(plan: Plan, output: str) -> None:
    compiler = cpu_compiler()
    kernels = [str(CSRC / "cpu/kernels.cpp")]
    objects = [
        plan.add("compile", f"cpu_{name}.o", kernels, [*compiler, *flags, f"-DDPR_ISA={name}"])
        for name, flags in INSTRUCTION_SETS.items()
    ]
    objects.append(plan.add("compile", "cpu_module.o", [str(CSRC / "cpu/module.cpp")], compiler))
    plan.add("link", output, objects, [*compiler, *LINK_MODULE])


PLANNERS: dict[str, Callable[[Plan, str], None]] = {"dpr_kernels._cpu": _plan_cpu}


def buildable_modules() -> list[str]:
    """With no compiler the package installs all the same, and runs on the reference."""
    return ["dpr_kernels._cpu"] if sys.platform != "win32" and shutil.which(CXX[0]) else []


def build(targets: dict[str, Path], scratch: Path) -> None:
    """Build each named module to its path."""
    for module, target in targets.items():
        folder = scratch / module
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            PLANNERS[module](Plan(ninja.Writer(file)), target.name)
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        if subprocess.run([str(Path(ninja.BIN_DIR) / "ninja"), "-C", str(folder), *jobs]).returncode:
            raise SystemExit(f"{module} failed to build; the compiler's message is above.")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # writing into a loaded module would crash the processes using it
        shutil.copy(folder / target.name, target)


if __name__ == "__main__":
    modules = [f"dpr_kernels._{name}" for name in sys.argv[1:]] or buildable_modules()
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    build({m: CSRC.parent / (m.replace(".", "/") + suffix) for m in modules}, CSRC.parent / "build/inplace")
