"""Synchronise a layer that is attached inside a DDP wrapper, which listed the parameters without it."""

import gc
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from dpr.hosts.optimiser_hook import live_instances

# Not on the layer, since a process group can be neither copied nor pickled.
_GRADIENT_HOOKS: WeakKeyDictionary[nn.Module, list[RemovableHandle]] = WeakKeyDictionary()


def process_groups(model: nn.Module, owner: nn.Module) -> list[Any]:
    """Those of the DDP wrappers around the owner, which must all be part of the model."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]

    def wrapped_outside() -> bool:
        return any(
            w not in wrappers and owner in w.modules() for w in live_instances(DistributedDataParallel)
        )

    if dist.is_available() and dist.is_initialized() and wrapped_outside():
        gc.collect()  # a wrapper that was dropped does not count
        if wrapped_outside():
            raise ValueError(
                "this model is inside a DistributedDataParallel, which would not keep the ranks' DPR layers "
                "equal: pass that wrapper to attach_dpr, or delete it first"
            )
    return [wrapper.process_group for wrapper in wrappers if owner in wrapper.modules()]


def synchronise(layer: nn.Module, groups: list[Any]) -> None:
    """Do for the layer what DDP does for the other parameters."""
    handles = _GRADIENT_HOOKS[layer] = []
    for group in groups:
        for parameter in layer.parameters():
            dist.broadcast(parameter.detach(), group=group, group_src=0)
            handles.append(parameter.register_hook(partial(_average, group)))


def stop_synchronising(layer: nn.Module) -> None:
    for handle in _GRADIENT_HOOKS.pop(layer, ()):
        handle.remove()


def _average(group: Any, gradient: Tensor) -> Tensor:
    share = torch.div(gradient, group.size()).contiguous()
    dist.all_reduce(share, group=group)
    return share
