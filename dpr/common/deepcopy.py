"""Copies of users' modules."""

import copy
from typing import TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def copy_module(model: M) -> M:
    """A deep copy, even of a module that holds a tensor with a gradient history, as `weight_norm` makes it.

    `copy.deepcopy` refuses such a tensor, so it is given a detached copy of each.
    """
    attributes = [value for module in model.modules() for value in vars(module).values()]
    tensors = [value for value in (*attributes, *model.buffers()) if isinstance(value, Tensor)]
    memo = {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf}
    return copy.deepcopy(model, memo)
