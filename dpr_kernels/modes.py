"""The PyTorch modes that decide how an op may run. Private torch names are used here alone."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from dpr_kernels.availability import backends

T = TypeVar("T")


def needs_plain_pytorch() -> bool:
    """True under tracing, export, torch.func and forward-mode AD, which cannot see into a kernel."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler._is_exporting_flag  # torch 2.11's is_exporting() is true under torch.compile too
        or torch.jit.is_tracing()
    )


def is_plain_eager() -> bool:
    """False if anything would rather see an op go through the dispatcher."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch.autograd.profiler._is_profiler_enabled
        or needs_plain_pytorch()
    )


def undisturbed(op: Callable[..., T], *arguments: Any) -> T:
    """Call `op` out of sight of two modes that would react to every size that it checks."""
    if torch.jit.is_tracing():  # warns of each, though the trace holds for any batch
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return op(*arguments)
    if not torch.compiler.is_dynamo_compiling() and torch._C._is_torch_function_mode_enabled():
        # `set_default_device` leaves a mode on for good, which would make a small call six times as slow.
        modes = torch.overrides._get_current_function_mode_stack()
        if all(type(mode) is DeviceContext for mode in modes):
            return torch.overrides.handle_torch_function(cast(Any, undisturbed), (), op, *arguments)
    return op(*arguments)


def backward_needs_plain_pytorch(*gradients: Tensor | None) -> bool:
    """True where a backward pass is itself differentiated, or its gradients come batched."""
    if torch.is_grad_enabled() or needs_plain_pytorch():
        return True
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot trace the test below
        return False
    return any(g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in gradients)


def differentiate_plainly(
    op: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    incoming: Sequence[Any],
) -> Sequence[Tensor]:
    """The wanted gradients, for such a backward pass, from `op` in plain PyTorch. None comes in as zero."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases give partial derivatives even where one input is, or was computed from, another.
        inputs = [t.view_as(t) if want else t for t, want in zip(inputs, wanted, strict=True)]
        pairs = zip(op(*inputs), incoming, strict=True)
    outputs, gradients = zip(*[(y, dy) for y, dy in pairs if dy is not None and y.requires_grad], strict=True)
    targets = [t for t, want in zip(inputs, wanted, strict=True) if want]
    return torch.autograd.grad(outputs, targets, gradients, create_graph=create_graph)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def compile_cache_tag() -> str:
    """Names this code and its available back ends, for an op to carry into a graph as an unused argument.

    torch.compile's cache on disk knows an op by name and arguments alone. Without the tag it would replay
    what an earlier installation traced: its choice of back end, its reference and its kernels' schemas.
    """
    return " ".join([_source_digest(), *(name for name, status in backends().items() if status)])


# What `torch.compiler.assume_constant_result` does, without the seconds that importing Dynamo takes.
compile_cache_tag._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _has_memory(tensor: Any) -> bool:
    own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not own_dispatch and (tensor.is_cpu or tensor.is_cuda) and torch._C._has_storage(tensor)


def with_memory(tensors: Sequence[Any]) -> list[Tensor | None]:
    """None in place of the stand-ins of compilers and transforms, and where a device hides its storage."""
    return [] if needs_plain_pytorch() else [t if t is not None and _has_memory(t) else None for t in tensors]


def is_recorded(*arguments: Any) -> bool:
    """Whether autograd records an op with these arguments."""
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def tf32_allowed() -> bool:
    """Whether the user lets fp32 matrix products on a GPU round their inputs to TF32."""
    # This getter reflects the old settings too; theirs raise once the new one has been set.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
