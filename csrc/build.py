"""Builds the native modules with ninja. `python -m csrc.build [cpu] [cuda]` rebuilds them in place."""

import os
import platform
import re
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

# Each source's own flags. Vectorising the solver's short loops would only treble its time to compile.
CPU_KERNELS: dict[str, list[str]] = {"cpu/kernels.cpp": [], "ridge/cpu.cpp": ["-fno-tree-vectorize"]}
# The kernel sources are compiled once for each; csrc/cpu/module.cpp picks one at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma", "-mf16c"]

# Machine code runs on later GPUs of its own major version: 86 serves 89, and 120 serves 121.
DEFAULT_ARCHITECTURES = (75, 80, 86, 90, 100, 120)
OLDEST_ARCHITECTURE = 75
# As in torch.utils.cpp_extension, less the versions that an earlier one's code serves.
ARCHITECTURE_NAMES = {
    "Kepler": "3.5",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Volta+Tegra": "7.2",
    "Turing": "7.5",
    "Ampere": "8.0 8.6",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.0",
}
# With these torch, or its CMake files, would choose for itself.
UNSPECIFIED_ARCHITECTURES = ("", "native", "Auto", "Common", "All")
CUDA_OPT_OUT = "Set DPR_BUILD_CUDA=0 to install without the cuda back end."
NATIVE_OPT_OUT = "Set CXX=none to install without the native back ends."


class Plan:
    """A build.ninja in the making."""

    def __init__(self, writer: ninja.Writer) -> None:
        self.writer = writer
        writer.rule("compile", "$line -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$line $in -o $out")

    def add(self, rule: str, output: str, inputs: list[str], line: list[str], pool: str | None = None) -> str:
        variables = {"line": ninja.escape(shlex.join(line))}
        self.writer.build([output], rule, inputs, variables=variables, pool=pool)
        return output


def _openmp_flags() -> list[str]:
    """Apple's clang has no OpenMP; the kernels then use a pool of their own."""
    probe = [*CXX, "-fopenmp", "-x", "c++", "-", "-o", os.devnull]
    result = subprocess.run(probe, input=b"#include <omp.h>\nint main() {}", capture_output=True)
    return ["-fopenmp"] if result.returncode == 0 else []


def cpu_compiler() -> list[str]:
    """The command line that compiles the CPU kernels, less the instruction set's own flags."""
    flags = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno"]
    return [*CXX, *flags, "-Wall", *_openmp_flags(), *INCLUDES, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def _plan_cpu(plan: Plan, output: str) -> None:
    compiler = cpu_compiler()
    objects = [
        plan.add(
            "compile", f"{path}.{name}.o", [str(CSRC / path)], [*compiler, *own, *flags, f"-DDPR_ISA={name}"]
        )
        for path, own in CPU_KERNELS.items()
        for name, flags in INSTRUCTION_SETS.items()
    ]
    objects.append(plan.add("compile", "cpu_module.o", [str(CSRC / "cpu/module.cpp")], compiler))
    plan.add("link", output, objects, [*compiler, *LINK_MODULE])


def find_nvcc() -> str | None:
    """In CUDA_HOME or on the PATH; with no CUDA_HOME, also where the toolkit installs itself."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc") or shutil.which("nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def _named_architectures(entry: str) -> list[int]:
    name = entry.removesuffix("+PTX")
    pattern = r"(\d+)\.(\d)[af]?(\(\d+\.\d\))?"  # CMake's 8.6(8.0) is for an 8.6 card
    matches = [re.fullmatch(pattern, version) for version in ARCHITECTURE_NAMES.get(name, name).split(" ")]
    if not all(matches):
        problem = f"TORCH_CUDA_ARCH_LIST holds {entry!r}, but should hold versions such as 8.6"
        raise SystemExit(f"{problem}. {CUDA_OPT_OUT}")
    return [int(match[1] + match[2]) for match in matches if match]


def cuda_architectures(nvcc: str) -> list[int]:
    """Those of TORCH_CUDA_ARCH_LIST that the kernels support, or else the defaults that nvcc knows."""
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if asked not in UNSPECIFIED_ARCHITECTURES:
        numbers = {n for entry in re.findall(r"[^;,\s]+", asked) for n in _named_architectures(entry)}
        # A list of older GPUs alone still gets a module, which can then say why it refuses them.
        return sorted(n for n in numbers if n >= OLDEST_ARCHITECTURE) or [OLDEST_ARCHITECTURE]
    known = subprocess.run([nvcc, "--list-gpu-arch"], stdout=subprocess.PIPE, text=True).stdout.split()
    if supported := [number for number in DEFAULT_ARCHITECTURES if f"compute_{number}" in known]:
        return supported
    problem = f"`{nvcc} --list-gpu-arch` names no GPU of compute capability 7.5 or later"
    raise SystemExit(f"{problem}. {CUDA_OPT_OUT}")


def _plan_cuda(plan: Plan, output: str) -> None:
    nvcc = find_nvcc()
    if nvcc is None:
        raise SystemExit("nvcc was not found: put it on the PATH, or set CUDA_HOME.")
    numbers = cuda_architectures(nvcc)
    # Making PTX is most of the work, and from sm_80 on the source is the same, so those GPUs share theirs.
    ptx = next((number for number in numbers if number >= 80), numbers[-1])
    targets = [f"-gencode=arch=compute_{min(number, ptx)},code=sm_{number}" for number in numbers]
    targets.append(f"-gencode=arch=compute_{ptx},code=compute_{ptx}")  # for later GPUs
    jobs = os.environ.get("MAX_JOBS") or "0"  # to nvcc, 0 is every core
    flags = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
    flags += [f"--threads={jobs}", f'-DDPR_ARCHITECTURES="{" ".join(map(str, numbers))}"']
    # One file at a time, as nvcc spreads each file's architectures over the jobs.
    objects = [
        plan.add("compile", f"{source.stem}.o", [str(source)], [nvcc, *flags, *targets, *INCLUDES], "console")
        for source in (*sorted(CSRC.rglob("*.cu")), CSRC / "cuda/module.cpp")
    ]
    # A private runtime, so that the module works beside a torch built for any CUDA version.
    plan.add("link", output, objects, [nvcc, "-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL"])


PLANNERS: dict[str, Callable[[Plan, str], None]] = {
    "dpr_kernels._cpu": _plan_cpu,
    "dpr_kernels._cuda": _plan_cuda,
}


def buildable_modules() -> list[str]:
    """With no compiler the package installs all the same, and runs on the reference."""
    if sys.platform == "win32" or not shutil.which(CXX[0]):
        return []
    with_cuda = os.environ.get("DPR_BUILD_CUDA") != "0" and find_nvcc()
    return ["dpr_kernels._cpu", "dpr_kernels._cuda"] if with_cuda else ["dpr_kernels._cpu"]


def build(targets: dict[str, Path], scratch: Path) -> None:
    """Build each named module to its path."""
    for module, target in targets.items():
        folder = scratch / module
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file)  # type: ignore[arg-type]  # its stub wrongly asks for a str
            PLANNERS[module](Plan(writer), target.name)
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        if subprocess.run([str(Path(ninja.BIN_DIR) / "ninja"), "-C", str(folder), *jobs]).returncode:
            advice = CUDA_OPT_OUT if module == "dpr_kernels._cuda" else NATIVE_OPT_OUT
            raise SystemExit(f"{module} failed to build; the compiler's message is above. {advice}")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # writing into a loaded module would crash the processes using it
        shutil.copy(folder / target.name, target)


if __name__ == "__main__":
    modules = [f"dpr_kernels._{name}" for name in sys.argv[1:]] or buildable_modules()
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    build({m: CSRC.parent / (m.replace(".", "/") + suffix) for m in modules}, CSRC.parent / "build/inplace")
