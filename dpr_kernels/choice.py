"""Which back end a call gets. An op's back ends are the modules `dpr_kernels.<op>.<back end>`."""

import functools
import importlib
from typing import Any

from torch import Tensor

from dpr_kernels.availability import BACKENDS, availability

# Fastest first. `cuda` joins once `make gpu` has passed on real hardware.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton",)}


@functools.cache
def load(op: str, backend: str) -> Any:
    """Imported on first use, so that importing the package loads neither Triton nor CUDA."""
    return importlib.import_module(f"dpr_kernels.{op}.{backend}")


def _refusal(op: str, backend: str, tensor: Tensor, sizes: Any) -> str | None:
    status = availability(backend)
    return load(op, backend).refusal(tensor, sizes) if status.available else status.detail


def require(op: str, backend: str, tensor: Tensor, sizes: Any, reference_only: str | None = None) -> Any:
    """Return a kernel back end, or raise with the reason why it cannot take the call."""
    if backend == "reference" or backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but should name a kernel back end")
    reason = reference_only or _refusal(op, backend, tensor, sizes)
    if reason:
        raise RuntimeError(f"backend {backend!r} cannot run this call: {reason}")
    return load(op, backend)


def choose(
    op: str, backend: str, tensor: Tensor, sizes: Any, plain: bool, reference_only: str | None = None
) -> tuple[str, str | None]:
    """Return the back end for a call and, if `auto` had to pass over a faster one, why.

    `tensor` and `sizes` go to the back ends' `refusal`. A `plain` call gets the reference whatever was asked
    for. `reference_only` is why no kernel takes the call, which is an error where one is forced.
    """
    if backend != "auto" and backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but should be 'auto' or one of {BACKENDS}")
    # Only a DTensor has placements, and it knows how to shard only PyTorch's own ops.
    if backend == "reference" or plain or tensor.is_meta or hasattr(tensor, "placements"):
        return "reference", None
    if backend != "auto":
        require(op, backend, tensor, sizes, reference_only)
        return backend, None
    if reference_only:
        return "reference", None
    passed_over = None
    for name in _PREFERRED.get(tensor.device.type, ()):
        reason = _refusal(op, name, tensor, sizes)
        if reason is None:
            return name, passed_over
        passed_over = passed_over or f"{name!r} cannot run: {reason}"
    return "reference", passed_over
