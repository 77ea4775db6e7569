"""The cache of plans that lets an eager call on plain tensors skip the checks and the dispatcher.

On a small input those cost more than the kernel. Neither has anything new to do when no mode is watching,
no tensor is lazy or wrapped, and tensors of the same signature have passed before.
"""

from collections.abc import Hashable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch import torch_compat
from dpr_kernels.dispatch.availability import Availability, availability

try:
    from dpr_kernels._cpu import signature  # for tensors on any device; see csrc/common/signature.h
except ImportError:

    def signature(tensors: Sequence[Any], with_requires_grad: bool) -> bytes | None:
        return None


PLAIN_TYPES = {Tensor, torch.nn.Parameter, NoneType}
_MAX_PLANS = 4096  # a few KB each

plan_cache: dict[Hashable, Any] = {}


def remember(key: Hashable, plan: Any) -> None:
    if len(plan_cache) >= _MAX_PLANS:
        plan_cache.clear()
    plan_cache[key] = plan


def fast_path_status() -> Availability:
    """Whether repeated calls skip the argument checks and torch's dispatcher, and if not, why.

    Without the fast path, results are the same but a small call takes several times as long.
    """
    if not (cpu := availability("cpu")):
        return Availability(False, f"it needs the cpu back end's module: {cpu.detail}")
    losses = [f"this torch has no torch.{name}, so {cost}" for name, cost in torch_compat.LOST.items()]
    is_on = torch_compat.count_dispatch_modes is not None
    return Availability(is_on, "; ".join(losses) or "repeated calls skip the checks")
