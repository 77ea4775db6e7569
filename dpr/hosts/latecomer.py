"""An optimiser or a DDP wrapper lists a model's parameters once, and so misses a layer attached later.

A model does not know who holds its parameters. Only the garbage collector can find them.
"""

import gc
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from dpr.hosts.steps import before_each_step

_OWNERS: WeakKeyDictionary[Any, list[RemovableHandle]] = WeakKeyDictionary()  # with their gradients' hooks
_CHECKED: WeakSet[Optimizer] = WeakSet()  # since the last attachment


def ddp_groups(model: nn.Module, owner: nn.Module) -> list[Any]:
    """The process groups of the DDP wrappers around the owner, which must all be part of the model."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]

    def wrapped_outside() -> bool:
        return any(w not in wrappers and owner in w.modules() for w in _live(DistributedDataParallel))

    if dist.is_available() and dist.is_initialized() and wrapped_outside():
        gc.collect()  # a wrapper that was dropped does not count
        if wrapped_outside():
            raise ValueError(
                "this model is inside a DistributedDataParallel, which would not keep the ranks' DPR layers "
                "equal: pass that wrapper to attach_dpr, or delete it first"
            )
    return [wrapper.process_group for wrapper in wrappers if owner in wrapper.modules()]


def admit(owner: Any, groups: list[Any]) -> None:
    """Do for `owner.dpr` what DDP does for the other parameters, and check each optimiser at its next step.

    It is too early to check them now: one that exists may have finished its work.
    """
    _OWNERS[owner] = []
    for group in groups:
        for parameter in owner.dpr.parameters():
            dist.broadcast(parameter.detach(), group=group, group_src=0)
            _OWNERS[owner].append(parameter.register_hook(partial(_average, group)))
    before_each_step(_check)
    _CHECKED.clear()


def release(owner: nn.Module) -> None:
    for handle in _OWNERS.pop(owner, ()):
        handle.remove()


def _average(group: Any, gradient: Tensor) -> Tensor:
    share = torch.div(gradient, group.size()).contiguous()
    dist.all_reduce(share, group=group)
    return share


def _check(optimiser: Optimizer, *_: Any) -> None:
    """Raise if the optimiser trains an owner, and none trains that owner's layer."""
    if optimiser in _CHECKED:
        return
    for owner in list(_OWNERS):
        layer = owner.dpr
        if not _trains(optimiser, owner) or _trains(optimiser, layer):
            continue
        untrained = layer.gamma.requires_grad and (layer.gamma == layer.initial_gamma).all()
        if untrained and not any(_trains(other, layer) for other in _live(Optimizer)):
            raise RuntimeError(
                f"no optimiser has the DPR layer of this {type(owner).__name__}, so it would never learn: "
                "make the optimiser after attach_dpr, or freeze the layer with dpr.requires_grad_(False)"
            )
    _CHECKED.add(optimiser)


def _trains(optimiser: Optimizer, module: nn.Module) -> bool:
    groups = vars(optimiser).get("param_groups", ())  # one whose constructor raised has none
    return not {p for group in groups for p in group["params"]}.isdisjoint(module.parameters())


def _live(kind: type) -> list[Any]:
    return [thing for thing in gc.get_objects() if kind in type(thing).__mro__]
