"""Checks of one tensor. The kernels see only addresses, so nothing may reach them unchecked."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.torch_compat import has_storage, needs_reference

PACK = 8  # half-precision elements in a 128-bit load


def check_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> Any:
    """Return the shape of a dense tensor that has one of `dtypes` and is on `device`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but should be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}, but should have {' or '.join(map(str, dtypes))}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested, but should be a dense tensor")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but should be on {device}, as the input is")
    return value.shape


def wrong_shape(name: str, shape: torch.Size, expected: str) -> ValueError:
    return ValueError(f"{name} has shape {list(shape)}, but should have shape {expected}")


def _bytes_spanned(tensor: Any) -> int:
    if tensor.is_contiguous():
        return tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (tensor.storage_offset() + last + 1) * tensor.itemsize


def overruns_storage(tensor: Tensor) -> bool:
    """A tensor keeps its shape when its storage is freed or shrunk, as FSDP does between uses."""
    return _bytes_spanned(tensor) > tensor.untyped_storage().nbytes() and tensor.numel() > 0


def has_memory(tensor: Any) -> bool:
    """False for the proxies of compilers and transforms, and where a device hides its storage."""
    own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not own_dispatch and (tensor.is_cpu or tensor.is_cuda) and has_storage(tensor)


def with_memory(tensors: Sequence[Any]) -> list[Tensor | None]:
    """None in place of each tensor that has no memory to check."""
    if needs_reference(tensors):
        return []
    return [t if t is not None and has_memory(t) else None for t in tensors]


def check_storages(names: Iterable[str], tensors: Iterable[Tensor | None]) -> None:
    """For tensors whose memory is about to be read. Names past the last tensor are ignored."""
    for name, tensor in zip(names, tensors, strict=False):
        if tensor is not None and overruns_storage(tensor):
            needed, held = _bytes_spanned(tensor), tensor.untyped_storage().nbytes()
            raise ValueError(
                f"{name} needs {needed} bytes of storage, but has {held}: was it freed or resized?"
            )


def layout_of(tensor: Tensor) -> str:
    """How a GPU kernel can load it: "contiguous", "packed" (rows of whole, aligned packs) or "strided"."""
    if tensor.is_contiguous():
        return "contiguous"
    *outer, inner = tensor.stride()
    return "strided" if inner != 1 or any(size % PACK for size in (*outer, tensor.shape[-1])) else "packed"
