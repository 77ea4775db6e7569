"""The PyTorch modes that decide how an op may run. Private torch names are used here alone."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def needs_plain_pytorch() -> bool:
    """True under tracing, export, torch.func and forward-mode AD, which cannot see into a kernel."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()
    )


def backward_needs_plain_pytorch(*gradients: Tensor | None) -> bool:
    """True where a backward pass is itself differentiated, or its gradients come batched."""
    return (
        torch.is_grad_enabled()
        or needs_plain_pytorch()
        or any(g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in gradients)
    )


def has_memory(tensor: Tensor) -> bool:
    """False for the stand-ins of compilers and transforms, and on devices that hide their storage."""
    return not needs_plain_pytorch() and type(tensor) is Tensor and (tensor.is_cpu or tensor.is_cuda)


def tf32_allowed() -> bool:
    """Whether the user lets fp32 matrix products on a GPU round their inputs to TF32."""
    # This getter reflects the old settings too; theirs raise once the new one has been set.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
