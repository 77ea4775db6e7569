"""A fast path for the built-in models, which undo their normalisation straight after their head.

A correction that is added to the head's output is scaled by the model itself. That saves working out the
scale again, and half of the small calls that are PCR's latency on one window.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpr.models import DLinear, DPRNet, ITransformer, PatchTST
from dpr.models.dlinear import DecomposedLinear


def applies_to(model: Any) -> bool:
    """Whether it is a built-in model, with no subclass, hook or adapter to change what its head means."""
    if torch.compiler.is_dynamo_compiling() or type(model) not in (DLinear, DPRNet, ITransformer, PatchTST):
        return False
    head = model._modules["head"]
    hooked = model._forward_hooks or model._forward_pre_hooks or head._forward_pre_hooks
    return type(head) in (nn.Linear, DecomposedLinear) and not hooked


def forward_with_head(model: nn.Module, head: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """The model's `forward`, calling this head instead of its own. The model is not changed."""
    twin = object.__new__(type(model))
    twin.__dict__.update(model.__dict__, head=head)
    return twin.forward
