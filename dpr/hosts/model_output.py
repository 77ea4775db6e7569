"""Reach one tensor in what a model returns: a tensor, a tuple that starts with it, or a mapping."""

from collections.abc import Mapping
from typing import Any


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
