"""The cache of plans that lets an eager call on plain tensors skip the checks and the dispatcher.

On a small input those cost more than the kernel. Neither has anything new to do when no mode is watching,
no tensor is lazy or wrapped, and the same shapes have passed before.
"""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.tensor_checks import overruns_storage
from dpr_kernels.dispatch.torch_compat import tf32_allowed

PLAIN_TYPES = {Tensor, torch.nn.Parameter, NoneType}
_MAX_PLANS = 4096  # a few KB each
_describe = attrgetter("shape", "dtype", "requires_grad", "is_cpu")

plan_cache: dict[Hashable, Any] = {}


def describe(tensors: Sequence[Any]) -> tuple | None:
    """All that a plan can depend on in these tensors and torch's settings, or None if one is not plain."""
    # This runs on every call, and these maps are faster than one loop.
    kinds = tuple(map(type, tensors))
    given = [t for t in tensors if t is not None] if NoneType in kinds else tensors
    try:
        if not (
            PLAIN_TYPES.issuperset(kinds)
            and all(map(Tensor.data_ptr, given))
            and not any(map(Tensor.is_neg, given))
            # Offsets stay out of the key, or a sliding window would be new each time.
            and not any(map(overruns_storage, filter(Tensor.storage_offset, given)))
        ):
            return None
        return (
            kinds,
            torch.is_grad_enabled(),
            # TF32 and alignment choose among GPU kernels, each of which has its own self-check.
            given[0].is_cpu or (tf32_allowed(), *[(t.device, t.data_ptr() % 16 == 0) for t in given]),
            *map(_describe, given),
            all(map(Tensor.is_contiguous, given)) or tuple(map(Tensor.stride, given)),
            *map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, given)),
        )
    except (RuntimeError, IndexError):  # a sparse or nested tensor, or none at all: the checks say so
        return None


def remember(key: Hashable, plan: Any) -> None:
    if len(plan_cache) >= _MAX_PLANS:
        plan_cache.clear()
    plan_cache[key] = plan
