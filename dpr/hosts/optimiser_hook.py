"""The one hook that runs before every optimiser's step, for as long as some model has an adapter.

A host's runner makes the optimiser itself, so no narrower hook would reach it. The hook has two jobs.

It refuses a stale optimiser: one that listed the model's parameters before the layer was among them.
It also refuses to train on where peft has frozen the layer, or would leave it out of its files.

It keeps the host's weight decay off the layer. gamma starts at 0 and multiplies the basis, so the layer's
gradients start near 0. Decay that is added to the gradient outweighs them, and Adam then takes the whole
layer to 0 at the full learning rate. BasicTS has such decay by default.
"""

import gc
from typing import Any
from weakref import WeakSet, finalize

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from dpr.hosts import peft
from dpr.layer import DPR, dpr_layers

_LAYERS: WeakSet[nn.Module] = WeakSet()  # every attached layer, copies included
_OWNERS: WeakSet[nn.Module] = WeakSet()  # the models that got theirs late, from `attach_dpr`
_CHECKED: WeakSet[Optimizer] = WeakSet()  # those found not to be stale since the last attachment
_handle: RemovableHandle | None = None


def add_layer(layer: nn.Module) -> None:
    global _handle
    _LAYERS.add(layer)
    _handle = _handle or register_optimizer_step_pre_hook(_before_step)
    finalize(layer, _remove_hook_if_idle, collecting=True)


def add_owner(owner: nn.Module) -> None:
    """Check each optimiser at its next step. Now is too early: one that exists may have finished its work."""
    _OWNERS.add(owner)
    _CHECKED.clear()


def remove(owner: nn.Module, layer: nn.Module) -> None:
    _OWNERS.discard(owner)
    _LAYERS.difference_update({layer, owner._modules.get("dpr", layer)})
    _remove_hook_if_idle()


def live_instances(kind: type) -> list[Any]:
    """A model does not know who holds its parameters. Only the garbage collector can find them."""
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def _remove_hook_if_idle(collecting: bool = False) -> None:
    global _handle
    if _handle is None or list(_LAYERS):
        return
    # Garbage may be collected while a step loops over the hooks. If others follow, a removal would break it.
    has_other_hooks = len(_handle.hooks_dict_ref() or ()) > 1
    if not (collecting and has_other_hooks):
        _handle.remove()
        _handle = None


def _before_step(*hook_arguments: Any) -> Any:
    # This runs eagerly even in a compiled step. As a decorator, `disable` would always import Dynamo.
    hook = torch.compiler.disable(_check_and_spare) if torch.compiler.is_compiling() else _check_and_spare
    return hook(*hook_arguments)


def _check_and_spare(optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hand the step a twin of the optimiser: the same state, but the layers in groups without decay.

    Schedulers and checkpoints count the groups, so the optimiser's own must stay as they are. A step from
    another library might set attributes, which a twin would lose, so it is left alone.
    """
    if optimiser not in _CHECKED:
        _refuse_if_stale(optimiser)
        _CHECKED.add(optimiser)
    if not type(optimiser).step.__module__.startswith("torch.optim."):
        return None
    groups = [part for group in args[0].param_groups for part in _split_off_layers(group)]
    if len(groups) == len(args[0].param_groups):
        return None
    twin = object.__new__(type(optimiser))
    vars(twin).update(vars(optimiser), param_groups=groups)
    return (twin, *args[1:]), kwargs


def _split_off_layers(group: dict[str, Any]) -> list[dict[str, Any]]:
    if not group.get("weight_decay") or group.get("decoupled_weight_decay"):
        return [group]
    spared = {id(p) for layer in list(_LAYERS) for p in layer.parameters()}
    ours = [p for p in group["params"] if id(p) in spared]
    rest = [p for p in group["params"] if id(p) not in spared]
    if not (ours and rest):  # the decay of a group that holds only DPR is meant for it
        return [group]
    return [group | {"params": rest}, group | {"params": ours, "weight_decay": 0}]


def _refuse_if_stale(optimiser: Optimizer) -> None:
    """Raise if the optimiser trains an owner whose layer would never learn, or would not be saved."""
    for owner in list(_OWNERS):
        child = owner._modules.get("dpr")
        if child is None or not _trains(optimiser, owner):
            continue
        _LAYERS.add(child)  # peft may have put a wrapper there, with a copy that it trains
        layers = dpr_layers(child)
        trainable = [layer for layer in layers if layer.gamma.requires_grad]
        if peft.leaves_out_layer(owner) and (trainable or _untrained(layers)):
            raise RuntimeError(
                f"peft would not train and save the DPR layer of this {type(owner).__name__}: call "
                "attach_dpr on the model that peft returns, or put 'dpr' in the modules_to_save of its config"
            )
        if _trains(optimiser, child) or not trainable or not _untrained(trainable):
            continue
        if not any(_trains(other, child) for other in live_instances(Optimizer)):
            raise RuntimeError(
                f"no optimiser has the DPR layer of this {type(owner).__name__}, so it would never learn: "
                "make the optimiser after attach_dpr, or freeze the layer with dpr.requires_grad_(False)"
            )


def _untrained(layers: list[DPR]) -> bool:
    return bool(layers) and all((layer.gamma == layer.initial_gamma).all() for layer in layers)


def _trains(optimiser: Optimizer, module: nn.Module) -> bool:
    groups = vars(optimiser).get("param_groups", ())  # one whose constructor raised has none
    return not {p for group in groups for p in group["params"]}.isdisjoint(module.parameters())
