"""Which back ends this installation can run, and why the others cannot."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parent.parent


class SlowBackendWarning(RuntimeWarning):
    """`backend="auto"` had to take a slower path than the machine should have."""


@dataclass(frozen=True)
class Availability:
    """True if the back end can run. `detail` says what it runs on, or why it cannot.

    `broken` is true if its module is installed but fails to load.
    """

    available: bool
    detail: str
    broken: bool = False

    def __bool__(self) -> bool:
        return self.available


def _broken(error: Exception) -> Availability:
    return Availability(False, f"its module does not load: {error}", broken=True)


def _needs_linux() -> Availability:
    return Availability(False, "it needs Linux" + (", such as WSL 2" if sys.platform == "win32" else ""))


def _cpu() -> Availability:
    if sys.platform == "win32":
        return Availability(False, "not built on Windows: it needs macOS or Linux, such as WSL 2")
    if importlib.util.find_spec("dpr_kernels._cpu") is None:
        return Availability(False, "not built: reinstall with g++ or clang++ on the PATH")
    try:
        cpu = importlib.import_module("dpr_kernels.runtime.cpu")
    except ImportError as error:
        return _broken(error)
    threading = "OpenMP" if cpu.kernels.has_openmp else "its own threads, as it was built without OpenMP"
    return Availability(True, f"{cpu.instruction_set}, {threading}")


def _refusal_of_every_gpu(refusal: Callable[[torch.device], str | None]) -> str | None:
    reasons = [refusal(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    return "; ".join(dict.fromkeys(filter(None, reasons))) if all(reasons) else None


def triton_gpu_refusal(gpu: torch.device) -> str | None:
    if torch.version.hip:
        return "it runs on NVIDIA GPUs, and this torch is built for ROCm"
    major, minor = torch.cuda.get_device_capability(gpu)
    return f"{gpu} is sm_{major}{minor}, but should be sm_80 or newer" if major < 8 else None


def _triton() -> Availability:
    if sys.platform != "linux":
        return _needs_linux()
    if importlib.util.find_spec("triton") is None:
        return Availability(False, "Triton is not installed; GPU builds of torch bring it")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return Availability(True, "interpreted on the CPU, as TRITON_INTERPRET=1")
    if not torch.cuda.is_available():
        return Availability(False, "torch sees no GPU")
    if reason := _refusal_of_every_gpu(triton_gpu_refusal):
        return Availability(False, reason)
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return Availability(False, "Triton needs a C compiler at run time: install gcc or set CC")
    if not os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h")):
        return Availability(
            False, "Triton needs Python.h at run time: install Python's headers (python3-dev)"
        )
    try:
        importlib.import_module("triton")
    except Exception as error:  # a Triton that does not suit this system can raise anything
        return _broken(error)
    return Availability(True, "compiled on first use")


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _cuda() -> Availability:
    if sys.platform != "linux":
        return _needs_linux()
    if importlib.util.find_spec("dpr_kernels._cuda") is None:
        return Availability(False, "not built: reinstall with nvcc on the PATH")
    try:
        native = importlib.import_module("dpr_kernels._cuda")
        driver = native.driver_version()
    except (ImportError, RuntimeError) as error:
        return _broken(error)
    built = f"built with CUDA {_cuda_version(native.runtime_version)}"
    if driver == 0:
        return Availability(False, f"{built}, but there is no NVIDIA driver")
    if driver // 1000 < native.runtime_version // 1000:  # within a major version, any driver will do
        problem = f"the driver is too old (CUDA {_cuda_version(driver)})"
        return Availability(False, f"{built}, but {problem}: update it, or reinstall with an older nvcc")
    if not torch.cuda.is_available():
        return Availability(False, f"{built}, but torch sees no GPU")
    if reason := _refusal_of_every_gpu(importlib.import_module("dpr_kernels.runtime.cuda").device_refusal):
        return Availability(False, f"{built}, but {reason}")
    return Availability(True, f"{built} for {', '.join(f'sm_{n}' for n in native.architectures.split())}")


_PROBES: dict[str, Callable[[], Availability]] = {
    "reference": lambda: Availability(True, "plain PyTorch"),
    "cpu": _cpu,
    "triton": _triton,
    "cuda": _cuda,
}
BACKENDS = tuple(_PROBES)


@functools.cache
def availability(backend: str) -> Availability:
    return _PROBES[backend]()


def backends() -> dict[str, Availability]:
    """Every back end by name, with whether it is available and, if not, why."""
    return {name: availability(name) for name in BACKENDS}


@functools.cache
def installation_digest() -> str:
    """Changes with the package's code, native modules included, so that caches on disk can follow it."""
    files = sorted(path for suffix in ("py", "so", "pyd") for path in _PACKAGE.rglob(f"*.{suffix}"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


@functools.cache
def warn_once(message: str) -> None:
    callers = inspect.stack(context=0)
    level = next((i for i, frame in enumerate(callers) if _PACKAGE not in Path(frame.filename).parents), 0)
    warnings.warn(f"{message}. Run `dpr info` for details.", SlowBackendWarning, stacklevel=level + 1)
