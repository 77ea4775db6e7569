"""Copies of users' modules."""

import copy
from typing import TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def copy_module(model: M) -> M:
    """`copy.deepcopy`, which refuses a module that holds a result, as `nn.utils.weight_norm`'s do."""
    held = [*(value for module in model.modules() for value in vars(module).values()), *model.buffers()]
    results = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(model, results)
