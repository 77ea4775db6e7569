"""Asks torch which of its modes are on. Every private torch name that the package uses is in this file.

They are looked up once. If a torch lacks any, public names answer instead and no call takes the fast path.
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
from torch.autograd import forward_ad

T = TypeVar("T")

PRIVATE_NAMES = (
    "_C._are_functorch_transforms_active",
    "_C._len_torch_dispatch_stack",
    "autograd.forward_ad._current_level",
    "autograd.profiler._is_profiler_enabled",
    "compiler._is_exporting_flag",
    "overrides._get_current_function_mode_stack",
)
try:
    attrgetter(*PRIVATE_NAMES)(torch)
    HAS_PRIVATE_NAMES = True
except AttributeError:
    HAS_PRIVATE_NAMES = False


def has_storage(tensor: Tensor) -> bool:
    """False for the wrappers of vmap and torch.func, among others."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def _is_transformed(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and (
        not has_storage(tensor) or forward_ad.unpack_dual(tensor).tangent is not None
    )


def needs_reference(tensors: Sequence[Any]) -> bool:
    """True under tracing, export, torch.func and forward-mode AD, which cannot see into a kernel."""
    if torch.jit.is_tracing():
        return True
    if not HAS_PRIVATE_NAMES:
        return torch.compiler.is_exporting() or (
            not torch.compiler.is_dynamo_compiling() and any(map(_is_transformed, tensors))
        )
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler._is_exporting_flag  # torch 2.11's is_exporting() is true under torch.compile too
    )


def _has_function_mode() -> bool:
    return torch.overrides.has_torch_function_unary(None)  # None overrides nothing, so only a mode can


def allows_fast_path() -> bool:
    """False if a compiler, a mode or the profiler would rather see an op go through the dispatcher."""
    return HAS_PRIVATE_NAMES and not (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or _has_function_mode()
        or torch.autograd.profiler._is_profiler_enabled
        or needs_reference(())
    )


def without_modes(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` out of sight of two modes that would react to every size that it checks."""
    if torch.jit.is_tracing():  # warns of each, though the trace holds for any batch
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return function(*arguments)
    if HAS_PRIVATE_NAMES and not torch.compiler.is_dynamo_compiling() and _has_function_mode():
        # `set_default_device` leaves a mode on for good, which would make a small call six times as slow.
        modes = torch.overrides._get_current_function_mode_stack()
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
