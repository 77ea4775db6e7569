"""Asks torch which of its modes are on. Every private torch name that the package uses is in this file.

Each question has its own answer for a torch that has lost the name behind it, so that calls stay right.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

T = TypeVar("T")

# The names for which torch has no quick public equivalent, and what it costs to lose each.
PRIVATE_NAMES = {
    "_C._are_functorch_transforms_active": "calls are a little slower, and compiled ones take the reference",
    "_C._len_torch_dispatch_stack": "every call goes through the dispatcher",
    "autograd.forward_ad._current_level": "calls are a little slower",
    "autograd.profiler._is_profiler_enabled": "profiles do not name the kernels of eager calls",
    "overrides._get_current_function_mode_stack": "small calls are slow after torch.set_default_device",
}


def _find(name: str, default: Any = None) -> Any:
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        return default


LOST = {name: cost for name, cost in PRIVATE_NAMES.items() if _find(name) is None}


class _RefusedByTransforms(torch.autograd.Function):
    """torch.func raises for a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> tuple:
        return ()


def _probe_for_transform() -> bool:
    if is_dynamo_compiling():
        return True  # there is no way to tell, and the reference is right either way
    try:
        _RefusedByTransforms.apply()
    except RuntimeError:
        return True
    return False


def _read_export_flag() -> bool:
    """Before torch 2.13, `is_exporting` is true under torch.compile too. The newest torch has no flag."""
    return torch.compiler._is_exporting_flag  # type: ignore[attr-defined, unused-ignore]


is_tracing = _find("jit.is_tracing", lambda: False)
_is_exporting = _read_export_flag if torch.__version__ < "2.13" else torch.compiler.is_exporting
_in_transform = _find("_C._are_functorch_transforms_active", _probe_for_transform)
count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_function_modes = _find("overrides._get_current_function_mode_stack")
_SEES_DUAL_LEVEL = "autograd.forward_ad._current_level" not in LOST
_SEES_PROFILER = "autograd.profiler._is_profiler_enabled" not in LOST


def needs_reference(tensors: Sequence[Any]) -> bool:
    """True under tracing, export, torch.func and forward-mode AD, which cannot see into a kernel."""
    if is_tracing() or _is_exporting() or _in_transform():
        return True
    if _SEES_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    return any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def has_storage(tensor: Tensor) -> bool:
    """False for the wrappers of vmap and torch.func, among others."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def allows_fast_path(tensors: Sequence[Any]) -> bool:
    """False if a compiler, a mode or the profiler would rather see an op go through the dispatcher."""
    return not (
        is_dynamo_compiling()
        or count_dispatch_modes is None
        or count_dispatch_modes()
        or has_torch_function_unary(None)  # None overrides nothing, so only a mode can
        or (_SEES_PROFILER and profiler._is_profiler_enabled)
        or needs_reference(tensors)
    )


def without_modes(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` out of sight of two modes that would react to every size that it checks."""
    if is_tracing():  # warns of each, though the trace holds for any batch
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return function(*arguments)
    if not is_dynamo_compiling() and _function_modes and has_torch_function_unary(None):
        # `set_default_device` leaves a mode on for good, which would make a small call six times as slow.
        modes = _function_modes()
        if all(type(mode).__module__ == "torch.utils._device" for mode in modes):
            return torch.overrides.handle_torch_function(cast(Any, without_modes), (), function, *arguments)
    return function(*arguments)


def without_compiled_autograd() -> contextlib.AbstractContextManager:
    """Compiled autograd is on for all threads at once, and waits for any compilation in progress."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    enabled = getattr(module, "compiled_autograd_enabled", False)
    return getattr(module, "_disable", contextlib.nullcontext)() if enabled else contextlib.nullcontext()


@functools.cache
def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for plain tensors. Before 2.14, torch's own first searches them for wrappers."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def tf32_allowed() -> bool:
    """Whether the user lets fp32 matrix products on a GPU round their inputs to TF32."""
    # This getter reflects the old settings too; theirs raise once the new one has been set.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
