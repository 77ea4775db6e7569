"""Change how one module behaves, by giving it a subclass of its own class.

A hook would be simpler, but `torch.compile` does not guard on hooks: it would reuse a graph that it made
for a model without them, and skip the adapter in silence. It does guard on classes.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


class Mixin:
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The subclass cannot be imported by name, so a pickle or a copy names its two bases.
        return blank, type(self).__bases__, self.__getstate__()

    def apply(self: Any, fn: Callable[[nn.Module], None]) -> Any:
        """Show `fn` the module's own class: initialisers often ask whether `type(m) == nn.Linear`."""
        mixin = type(self).__bases__[0]
        if Mixin not in mixin.__bases__:  # PyTorch has given the module a further subclass
            return super().apply(fn)  # type: ignore[misc]
        mix_out(self)
        try:
            return self.apply(fn)
        finally:
            mix_in(self, mixin)


class SkipsDPR(Mixin):
    """For a Sequential or a ModuleList, whose child `dpr` is not one of its steps."""

    _modules: dict[str, Any]

    def __iter__(self) -> Iterator[Any]:
        return iter([module for name, module in self._modules.items() if name != "dpr"])

    def __len__(self) -> int:
        return len(self._modules) - 1

    def __getitem__(self, index: int | slice) -> Any:
        steps: list[Any] = [step for step in self._modules.items() if step[0] != "dpr"]
        if not isinstance(index, slice):
            return steps[index][1]
        part = OrderedDict(steps[index])
        return nn.Sequential(part) if isinstance(self, nn.Sequential) else nn.ModuleList(part.values())


_SUBCLASSES: dict[tuple[type, type], type] = {}  # not `functools.cache`, which Dynamo looks through


def subclass(mixin: type[Mixin], base: type) -> Any:
    if (mixin, base) not in _SUBCLASSES:
        # Under the same name, as libraries look modules up by it.
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        _SUBCLASSES.setdefault((mixin, base), type(base.__name__, (mixin, base), names))
    return _SUBCLASSES[mixin, base]


def blank(mixin: type[Mixin], base: type) -> Any:
    """An instance for a pickle or a copy to fill."""
    return object.__new__(subclass(mixin, base))


def mix_in(module: object, mixin: type[Mixin]) -> None:
    module.__class__ = subclass(mixin, type(module))


def mix_out(module: object) -> None:
    module.__class__ = unmixed(type(module))


def unmixed(cls: type) -> type:
    """The class without its mixin."""
    if not issubclass(cls, Mixin):
        return cls
    if Mixin in cls.__bases__[0].__bases__:
        return cls.__bases__[1]
    # A parametrisation or FSDP has put a subclass of its own on top.
    return type(cls.__name__, tuple(map(unmixed, cls.__bases__)), dict(vars(cls)))
