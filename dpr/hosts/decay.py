"""Keep a host's weight decay off an attached layer.

gamma starts at 0 and multiplies the basis, so the layer's gradients start near 0. Decay that is added to the
gradient outweighs them, and Adam then takes the whole layer to 0 at the full learning rate. A host's runner
makes the optimiser itself, and BasicTS's has such decay by default.
"""

from typing import Any
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer

from dpr.hosts.steps import before_each_step

_LAYERS: WeakSet[nn.Module] = WeakSet()


def spare(layer: nn.Module) -> None:
    before_each_step(_step_without_decay)
    _LAYERS.add(layer)


def release(layer: nn.Module) -> None:
    _LAYERS.discard(layer)


def _step_without_decay(optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hand the step a twin of the optimiser: the same state, but the layers in groups of their own.

    Schedulers and checkpoints count the groups, so the optimiser's own must stay as they are. Only PyTorch's
    steps are known to change nothing but the state.
    """
    if not type(optimiser).step.__module__.startswith("torch.optim."):
        return None
    groups = [part for group in args[0].param_groups for part in _split(group)]
    if len(groups) == len(args[0].param_groups):
        return None
    twin = object.__new__(type(optimiser))
    vars(twin).update(vars(optimiser), param_groups=groups)
    return (twin, *args[1:]), kwargs


def _split(group: dict[str, Any]) -> list[dict[str, Any]]:
    if not group.get("weight_decay") or group.get("decoupled_weight_decay"):
        return [group]
    spared = {id(p) for layer in list(_LAYERS) for p in layer.parameters()}
    ours = [p for p in group["params"] if id(p) in spared]
    rest = [p for p in group["params"] if id(p) not in spared]
    if not (ours and rest):  # the decay of a group that holds only DPR is meant for it
        return [group]
    return [group | {"params": rest}, group | {"params": ours, "weight_decay": 0}]
