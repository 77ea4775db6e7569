"""Reach one tensor in what a model returns: a tensor, a tuple that starts with it, or a mapping."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def hidden_key(output: Any) -> str:
    """Where a mapping has the hidden state: under transformers' name for it, or else first."""
    usual = "last_hidden_state"
    return next(iter(output), usual) if isinstance(output, Mapping) and usual not in output else usual


def first_window(value: Any) -> Tensor | None:
    """The first tensor with three axes, as [B, L, C] has, in a call's arguments or its output."""
    if isinstance(value, Tensor):
        return value if value.dim() == 3 else None
    if isinstance(value, (Mapping, tuple, list)):
        for item in value.values() if isinstance(value, Mapping) else value:
            if (window := first_window(item)) is not None:
                return window
    return None


def get_tensor(output: Any, key: str) -> Any:
    if isinstance(output, Mapping):
        return output.get(key)
    return output[0] if isinstance(output, (tuple, list)) and output else output


def with_tensor(output: Any, key: str, value: Any) -> Any:
    """The output with `value` for what `get_tensor` finds, and without a loss, which would be stale."""
    kind: Any = type(output)
    if isinstance(output, Mapping):
        return kind(**{name: value if name == key else old for name, old in output.items() if name != "loss"})
    if isinstance(output, (tuple, list)):
        return getattr(kind, "_make", kind)([value, *output[1:]])
    return value
