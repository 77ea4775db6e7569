"""Dotted paths into a model, and the wrappers that may lie along them."""

import inspect
from fnmatch import fnmatchcase
from itertools import accumulate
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


def modules_along(module: nn.Module, path: str) -> list[nn.Module]:
    """The module, and each submodule down to the one at the path."""
    return list(accumulate(path.split("."), nn.Module.get_submodule, initial=module))


def class_keys(module: nn.Module) -> list[tuple[str, str]]:
    """The library and the name of each of its classes, by which it is known without importing anything."""
    return [(cls.__module__.partition(".")[0], cls.__name__) for cls in type(module).__mro__]


def is_from(module: nn.Module, library: str) -> bool:
    return any(source == library for source, _ in class_keys(module))


def first_parameter(module: nn.Module) -> str:
    """The name of the first parameter of the module's `forward`."""
    return next(iter(inspect.signature(module.forward).parameters), "")


def wrapped_name(module: nn.Module) -> str:
    """The child that a DataParallel, DDP or `torch.compile` wrapper runs; "" for any other module."""
    if isinstance(module, (DataParallel, DistributedDataParallel)):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else ""  # naming its class would import Dynamo


def wrapped_path(module: Any) -> str:
    """As `wrapped_name`, and for a model of peft's the path to its base model."""
    if not hasattr(type(module), "get_base_model"):
        return wrapped_name(module)
    return next(name for name, inner in module.named_modules() if inner is module.get_base_model())


def unwrap(module: Any) -> tuple[str, nn.Module]:
    """Return the path to the module inside any wrappers, and that module."""
    path = ""
    while name := wrapped_name(module):
        path, module = join(path, name), module._modules[name]
    return path, module


def matching_paths(module: nn.Module, pattern: str) -> list[str]:
    """The paths of the submodules that a pattern names. It may hold `*`, and leave wrappers out."""
    if (inner := wrapped_path(module)) and pattern != inner:
        paths = matching_paths(module.get_submodule(inner), pattern.removeprefix(f"{inner}."))
        return [join(inner, path) for path in paths]
    first, _, rest = pattern.partition(".")
    return [
        join(name, path)
        for name, child in module._modules.items()
        if child is not None and fnmatchcase(name, first)
        for path in (matching_paths(child, rest) if rest else [unwrap(child)[0]])
    ]
