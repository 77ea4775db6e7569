"""Which back end a DPR call gets."""

import functools
import importlib
from typing import cast

import torch
from torch import Tensor

from dpr_kernels.availability import BACKENDS, availability
from dpr_kernels.dpr.operands import Backend, Sizes

# Fastest first. `cuda` joins once `make gpu` has passed on real hardware.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton",)}


@functools.cache
def load(backend: str) -> Backend:
    """Imported on first use, so that importing the package loads neither Triton nor CUDA."""
    return cast(Backend, importlib.import_module(f"dpr_kernels.dpr.{backend}"))


def _reference_only(x: Tensor, top_k: int | None) -> str | None:
    if x.dtype is torch.float64:
        return "x has dtype torch.float64, which only the reference takes"
    if top_k is not None:
        return "top_k runs only on the reference"
    return None


def _refusal(backend: str, x: Tensor, sizes: Sizes) -> str | None:
    status = availability(backend)
    return load(backend).refusal(x, sizes) if status.available else status.detail


def check_name(backend: str) -> None:
    if backend != "auto" and backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but should be 'auto' or one of {BACKENDS}")


def require(backend: str, x: Tensor, sizes: Sizes, top_k: int | None = None) -> Backend:
    """Return a kernel back end, or raise with the reason why it cannot take the call."""
    if backend == "reference" or backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but should name a kernel back end")
    reason = _reference_only(x, top_k) or _refusal(backend, x, sizes)
    if reason:
        raise RuntimeError(f"backend {backend!r} cannot run this call: {reason}")
    return load(backend)


def choose(backend: str, x: Tensor, sizes: Sizes, top_k: int | None) -> tuple[str, str | None]:
    """Return the back end for a call and, if `auto` had to pass over a faster one, why."""
    if backend == "reference" or x.is_meta:
        return "reference", None
    if backend != "auto":
        require(backend, x, sizes, top_k)
        return backend, None
    if _reference_only(x, top_k):
        return "reference", None
    passed_over = None
    for name in _PREFERRED.get(x.device.type, ()):
        reason = _refusal(name, x, sizes)
        if reason is None:
            return name, passed_over
        passed_over = passed_over or f"{name!r} cannot run: {reason}"
    return "reference", passed_over
