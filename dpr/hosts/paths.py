"""Dotted paths into a model, and the wrappers that may lie along them."""

import inspect
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def attribute_at(value: Any, path: str) -> Any:
    """Return the attribute at a path, or None if there is none."""
    for name in path.split("."):
        value = getattr(value, name, None)
    return value


def first_parameter(module: nn.Module) -> str:
    """The keyword for what enters a module."""
    return next(iter(inspect.signature(module.forward).parameters), "")


def wrapped_name(module: nn.Module) -> str:
    """The child that a DataParallel, DDP or `torch.compile` wrapper runs; "" for any other module."""
    if isinstance(module, (DataParallel, DistributedDataParallel)):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else ""  # naming its class would import Dynamo


def unwrap(module: Any) -> tuple[str, nn.Module]:
    """Return the path to the module inside any wrappers, and that module."""
    path = ""
    while name := wrapped_name(module):
        path, module = join(path, name), module._modules[name]
    return path, module


def matching_paths(module: nn.Module, pattern: str) -> list[str]:
    """The paths of the submodules that a pattern names. It may hold `*`, and leave wrappers out."""
    first, _, rest = pattern.partition(".")
    inner, children = wrapped_name(module), dict(module._modules)
    if inner and first != inner:
        first, rest = inner, pattern
    return [
        join(name, path)
        for name, child in children.items()
        if child is not None and fnmatchcase(name, first)
        for path in (matching_paths(child, rest) if rest else [unwrap(child)[0]])
    ]
