"""The short way to a kernel, for eager calls on ordinary tensors.

On a small input the dispatcher and the argument checks cost more than the kernel. Neither has anything new
to do when no mode is watching, no tensor is lazy or wrapped, and the same shapes have passed before.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dpr_kernels.modes import is_plain_eager

T = TypeVar("T")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_REMEMBERED = 1024


def bytes_spanned(tensor: Any) -> int:
    """How much storage a tensor's offset, shape and strides reach over."""
    if tensor.is_contiguous():
        return tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (tensor.storage_offset() + last + 1) * tensor.itemsize


def _signature(tensors: Sequence[Any], strided: int) -> list[Hashable] | None:
    """All that a check can depend on; None unless each tensor's address holds its values."""
    facts: list[Hashable] = []
    for i, t in enumerate(tensors):
        if t is None:
            facts.append(None)
        elif (
            type(t) in _PLAIN_TYPES
            and (i < strided or t.is_contiguous())
            and t.data_ptr()
            and not t.is_neg()
            and t.untyped_storage().nbytes() >= bytes_spanned(t)
        ):
            facts += (t.shape, t.dtype, t.device)
        else:
            return None
    return facts


class Verdicts(Generic[T]):
    """Remembers what `check(tensors, context)` returned, by the tensors' shapes, dtypes and devices.

    The first `strided` tensors may have any strides; the rest are ordinary only if contiguous.
    """

    def __init__(self, check: Callable[[Sequence[Any], Any], T | None], strided: int) -> None:
        self._check, self._strided = check, strided
        self._known: dict[Hashable, T | None] = {}

    def __call__(self, tensors: Sequence[Any], context: Hashable) -> T | None:
        """The check's result, or None if the call has to take the long way."""
        if not is_plain_eager():
            return None
        try:
            facts = _signature(tensors, self._strided)
        except RuntimeError:  # sparse, nested and wrapped tensors have no address or shape to ask for
            return None
        if facts is None:
            return None
        key = (context, *facts)
        try:
            return self._known[key]
        except KeyError:
            pass
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        verdict = self._known[key] = self._check(tensors, context)
        return verdict
