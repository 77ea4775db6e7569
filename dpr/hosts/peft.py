"""Have peft train, save and load the layer with its own weights.

peft freezes and leaves out whatever is not its own. So the layer joins the adapter's `modules_to_save`, as if
the user had listed it there.
"""

from typing import Any

from torch import nn

from dpr.hosts.module_paths import is_from

_NAME = "dpr"


def holder_of(model: nn.Module, owner: nn.Module) -> Any:
    """The module, the owner or one around it, that peft has been applied to; None if there is none."""
    holders = (m for m in (owner, *model.modules()) if vars(m).get("peft_config") and owner in m.modules())
    return next(holders, None)


def refuse_if_dropped(holder: nn.Module) -> None:
    config = _active_adapter(holder)[1]
    if _was_loaded(config) and _NAME in _saved_modules(config):
        raise ValueError(
            "this peft adapter was saved with DPR, whose weights had no layer to go to: call attach_dpr on "
            "the base model first, and then PeftModel.from_pretrained"
        )


def register_layer(owner: Any, holder: nn.Module) -> None:
    from peft.utils import ModulesToSaveWrapper  # type: ignore[import-not-found, unused-ignore]

    (name, config), layer = _active_adapter(holder), owner._dpr_attachment.layer
    if not is_from(owner.dpr, "peft"):
        owner.dpr = ModulesToSaveWrapper(owner.dpr, name).train(owner.training)
        owner.dpr.set_adapter(name)
        config.modules_to_save = list(dict.fromkeys([*_saved_modules(config), _NAME]))
    wrapper = owner.dpr
    if wrapper.original_module is layer and name in wrapper.modules_to_save:
        # peft trains a copy, but the caller holds the layer that `attach_dpr` returned.
        copy = wrapper.modules_to_save[name]
        layer.requires_grad_(any(p.requires_grad for p in copy.parameters()))
        wrapper.modules_to_save[name], wrapper.original_module = layer, copy.requires_grad_(False)
    owner._dpr_attachment.relink(owner, ())


def after_injection(owner: Any) -> None:
    """peft has just been applied to a model that has DPR. An adapter that is being loaded stays as it is."""
    if is_from(owner.dpr, "peft") or not _was_loaded(_active_adapter(owner)[1]):
        register_layer(owner, owner)
    else:
        owner._dpr_attachment.relink(owner, ())


def release_layer(child: Any, holder: Any) -> Any:
    """The layer that an owner's child `dpr` runs, which peft no longer lists."""
    if not is_from(child, "peft"):
        return child
    for config in holder.peft_config.values() if holder is not None else ():
        config.modules_to_save = [name for name in _saved_modules(config) if name != _NAME] or None
    return child.modules_to_save[child.active_adapters[0]] if child.active_adapters else child.original_module


def leaves_out_layer(owner: Any) -> bool:
    return not is_from(owner.dpr, "peft") and any(is_from(module, "peft") for module in owner.modules())


def rename_weights(child: Any, state: dict[str, Any], prefix: str) -> None:
    """Let the weights of a bare layer load into peft's wrapper."""
    if is_from(child, "peft"):
        copies = ["original_module", *(f"modules_to_save.{name}" for name in child.modules_to_save)]
        for key in child.original_module.state_dict():
            if (weight := state.pop(prefix + key, None)) is not None:
                state.update({f"{prefix}{copy}.{key}": weight for copy in copies})


def _active_adapter(holder: Any) -> tuple[str, Any]:
    layers = (module for module in holder.modules() if is_from(module, "peft"))
    active = (name for layer in layers for name in getattr(layer, "active_adapters", ()))
    name = next(active, next(iter(holder.peft_config)))
    return name, holder.peft_config[name]


def _saved_modules(config: Any) -> list[str]:
    return list(getattr(config, "modules_to_save", None) or ())


def _was_loaded(config: Any) -> bool:
    return config.inference_mode or config.auto_mapping is not None  # which only saving fills in
