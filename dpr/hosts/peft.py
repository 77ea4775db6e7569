"""Have peft train, save and load the layer with its own weights.

peft freezes and leaves out whatever is not its own. So the layer joins the adapter's `modules_to_save`, as if
the user had listed it there.

On loading, peft only warns of weights that the base model has no place for. So the adapter is saved under a
`peft_type` that peft refuses, in words that name the cure. `extend_peft` teaches peft that type, and makes it
check the base model.
"""

import copy
import functools
import sys
from typing import Any

from torch import nn

from dpr.hosts.mixins import Mixin, mix_in, mix_out, subclass
from dpr.hosts.module_paths import is_from

_NAME = "dpr"
_NOTICE = " with DPR (import peft, call attach_dpr on the base model, and then load this adapter)"
_ATTACH_FIRST = (
    "this peft adapter was saved with DPR, whose weights have no layer to go to: call attach_dpr on "
    "the base model first, and then PeftModel.from_pretrained"
)


class NeedsDPR(Mixin):
    """For the config of an adapter that holds the layer."""

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()  # type: ignore[misc]
        return fields | {"peft_type": fields["peft_type"].value + _NOTICE}


def extend_peft() -> None:
    """Do nothing in a program that does not use peft, which takes seconds to import."""
    if "peft" in sys.modules:
        _extend_peft_once()


@functools.cache
def _extend_peft_once() -> None:
    peft = sys.modules["peft"]
    for peft_type, config_class in list(peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()):
        peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft_type.value + _NOTICE] = subclass(NeedsDPR, config_class)

    # Every way to add or load an adapter ends in this method. peft has no hook that sees model and config.
    tuner_class = peft.tuners.tuners_utils.BaseTuner
    inject_adapter = tuner_class.inject_adapter

    @functools.wraps(inject_adapter)
    def check_and_inject(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        config = tuner.peft_config[adapter_name]
        has_layer = any("_dpr_attachment" in vars(module) for module in model.modules())
        if isinstance(config, NeedsDPR) and not has_layer:
            raise ValueError(_ATTACH_FIRST)
        if has_layer and _NAME in _saved_modules(config):
            _list_layer(tuner, adapter_name)
        return inject_adapter(tuner, model, adapter_name, *args, **kwargs)

    tuner_class.inject_adapter = check_and_inject


def holder_of(model: nn.Module, owner: nn.Module) -> Any:
    """The module, the owner or one around it, that peft has been applied to; None if there is none."""
    holders = (m for m in (owner, *model.modules()) if vars(m).get("peft_config") and owner in m.modules())
    return next(holders, None)


def refuse_if_dropped(holder: Any) -> None:
    """Raise if the layer comes too late for an adapter that was saved with one."""
    config = holder.peft_config[_active_adapter(holder)]
    if _was_loaded(config) and _NAME in _saved_modules(config):
        raise ValueError(_ATTACH_FIRST)


def register_layer(owner: Any, holder: nn.Module) -> None:
    """Make the layer part of the active adapter."""
    from peft.utils import ModulesToSaveWrapper  # type: ignore[import-not-found, unused-ignore]

    extend_peft()
    adapter_name, layer = _active_adapter(holder), owner._dpr_attachment.layer
    if not is_from(owner.dpr, "peft"):
        owner.dpr = ModulesToSaveWrapper(owner.dpr, adapter_name).train(owner.training)
        owner.dpr.set_adapter(adapter_name)
    wrapper = owner.dpr
    if adapter_name in wrapper.modules_to_save:
        _list_layer(holder, adapter_name)
        if wrapper.original_module is layer:
            # peft trains a copy, but the caller holds the layer that `attach_dpr` returned. So swap the two.
            spare = wrapper.modules_to_save[adapter_name]
            layer.requires_grad_(any(p.requires_grad for p in spare.parameters()))
            wrapper.modules_to_save[adapter_name] = layer
            wrapper.original_module = spare.requires_grad_(False)
    owner._dpr_attachment.relink(owner, ())


def after_injection(owner: Any) -> None:
    """peft has just been applied to a model that has DPR. An adapter that was saved without it stays so."""
    config = owner.peft_config[_active_adapter(owner)]
    if is_from(owner.dpr, "peft") or not _was_loaded(config):
        register_layer(owner, owner)
    else:
        owner._dpr_attachment.relink(owner, ())


def release_layer(child: Any, holder: Any) -> Any:
    """Take the layer out of peft's configs, and return it without peft's wrapper."""
    if not is_from(child, "peft"):
        return child
    if holder is not None:
        for config in holder.peft_config.values():
            config.modules_to_save = [name for name in _saved_modules(config) if name != _NAME] or None
            mix_out(config)
    if child.active_adapters:
        return child.modules_to_save[child.active_adapters[0]]
    return child.original_module


def leaves_out_layer(owner: Any) -> bool:
    return not is_from(owner.dpr, "peft") and any(is_from(module, "peft") for module in owner.modules())


def rename_weights(child: Any, state: dict[str, Any], prefix: str) -> None:
    """Let the weights of a bare layer load into peft's wrapper."""
    if is_from(child, "peft"):
        copies = ["original_module", *(f"modules_to_save.{name}" for name in child.modules_to_save)]
        for key in child.original_module.state_dict():
            if (weight := state.pop(prefix + key, None)) is not None:
                state.update({f"{prefix}{path}.{key}": weight for path in copies})


def _list_layer(holder: Any, adapter_name: str) -> None:
    """Change a copy of the adapter's config: the user may give the original to a model without DPR."""
    config = holder.peft_config[adapter_name] = copy.copy(holder.peft_config[adapter_name])
    if _NAME not in _saved_modules(config):
        config.modules_to_save = [*_saved_modules(config), _NAME]
    if not isinstance(config, NeedsDPR):
        mix_in(config, NeedsDPR)


def _active_adapter(holder: Any) -> str:
    for module in holder.modules():
        if is_from(module, "peft") and getattr(module, "active_adapters", None):
            return module.active_adapters[0]
    return next(iter(holder.peft_config))


def _saved_modules(config: Any) -> list[str]:
    return list(getattr(config, "modules_to_save", None) or ())


def _was_loaded(config: Any) -> bool:
    return config.inference_mode or config.auto_mapping is not None  # which only saving fills in
