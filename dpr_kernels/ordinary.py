"""The short way to a kernel, for eager calls on ordinary tensors.

On a small input the dispatcher and the argument checks cost more than the kernel. Neither has anything new
to do when no mode is watching, no tensor is lazy or wrapped, and the same shapes have passed before.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from types import NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor

from dpr_kernels.checks import overruns_storage
from dpr_kernels.modes import is_plain_eager

T = TypeVar("T")
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, NoneType}
_REMEMBERED = 4096  # a few KB each
_describe = attrgetter("shape", "dtype", "device")

verdicts: dict[Hashable, Any] = {}


def recall(check: Callable[..., T], tensors: Sequence[Any], *options: Any) -> T | None:
    """What `check(tensors, *options)` gave for a call like this one, or None if the call is not ordinary."""
    if not is_plain_eager():
        return None
    # This runs on every call, and these maps are faster than one loop.
    kinds = tuple(map(type, tensors))
    given = [t for t in tensors if t is not None] if NoneType in kinds else tensors
    try:
        if not (
            _PLAIN_TYPES.issuperset(kinds)
            and all(map(Tensor.data_ptr, given))
            and not any(map(Tensor.is_neg, given))
            # Offsets stay out of the key, or a sliding window would be new each time.
            and not any(map(overruns_storage, filter(Tensor.storage_offset, given)))
        ):
            return None
        key = (
            check,
            options,
            *map(type, options),  # or 1 would pass for True
            kinds,
            *map(_describe, given),
            *map(Tensor.stride, given),
            *map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, given)),
        )
        verdict = verdicts.get(key)
    except (RuntimeError, TypeError):  # a sparse or nested tensor, or a list for an option: checks say so
        return None
    if verdict is None and not any(map(overruns_storage, given)):
        if len(verdicts) >= _REMEMBERED:
            verdicts.clear()
        verdict = verdicts[key] = check(tensors, *options)
    return verdict


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for ordinary calls. Before 2.14, torch's own first searches them for wrappers."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
