"""Which back end a call gets. An op's back ends are the modules `dpr_kernels.<op>.<back end>`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dpr_kernels.dispatch.availability import BACKENDS, availability

PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}  # by device type


@functools.cache
def load(package: str, backend: str) -> Any:
    """Imported on first use, so that importing the package loads neither Triton nor CUDA."""
    return importlib.import_module(f"dpr_kernels.{package}.{backend}")


def _refusal(package: str, backend: str, tensor: Tensor, sizes: Any) -> str | None:
    status = availability(backend)
    return load(package, backend).refusal(tensor, sizes) if status.available else status.detail


def require(package: str, backend: str, tensor: Tensor, sizes: Any, reference_only: str | None) -> None:
    """Raise with the reason unless the named kernels can take the call."""
    if backend == "reference" or backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but should name a kernel back end")
    if reason := reference_only or _refusal(package, backend, tensor, sizes):
        raise RuntimeError(f"backend {backend!r} cannot run this call: {reason}")


def first_able(
    package: str, tensor: Tensor, sizes: Any, self_check: Callable[[str], str | None]
) -> tuple[str, str | None]:
    """Return `auto`'s back end and, if the machine should have had a faster one, why it has not."""
    refusals, failures = [], []
    for name in PREFERRED.get(tensor.device.type, ()):
        if reason := _refusal(package, name, tensor, sizes):
            refusals.append(f"{name!r} cannot run: {reason}")
        elif name != "cpu" and (failure := self_check(name)):
            failures.append(f"{name!r} {failure}")
        else:
            return name, ", and ".join(failures) or None
    return "reference", ", and ".join(failures + refusals) or None
