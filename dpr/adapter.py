"""Put DPR into a model that already exists, and load a model that was saved with it."""

import json
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import nn

from dpr.common.seeding import seeded
from dpr.hosts import ddp, neuralforecast, optimiser_hook, peft, transformers
from dpr.hosts.attachment import ARGUMENTS_KEY, Attachment, Layers, disconnect
from dpr.hosts.example import Example, ExampleInputs
from dpr.hosts.heads import Heads
from dpr.hosts.mixins import Mixin, SkipsDPR, mix_in, mix_out, subclass, unmixed
from dpr.hosts.module_paths import is_from
from dpr.hosts.placement import Placement, place, refuse_unsound
from dpr.layer import DPR


def attach_dpr(
    model: nn.Module,
    *,
    head: Heads | None = None,
    after: Heads | None = None,
    mask: str | Literal[False] | None = None,
    layout: str | None = None,
    d_model: int | Sequence[int] | None = None,
    example_inputs: ExampleInputs | None = None,
    **layer_options: Any,
) -> Any:
    """Put one DPR layer before a model's prediction head, and return it. Do so before making the optimiser.

    The model changes in place, and gives the same outputs until it is trained. The layer becomes its child
    `dpr`. A known host (docs/adapters.md) needs no other argument, even inside a wrapper.

    Args:
        head: the submodule whose input is recalibrated, or its name, in which `*` matches anything.
            The heads of a list share the layer.
        after: instead of `head`, the submodules whose outputs are recalibrated, each by a layer of its own.
            The end of a name is enough. The result is then a module that lists the layers.
        mask: with `after`, the argument in which those submodules get their padding mask: "name" if it is
            true at real tokens, and "~name" if it is true at padding. False says that a mask which the
            layers do not get marks no padding.
        layout: the axes of that tensor, from B (windows), C (channels), L (steps or patches) and
            d (features): "B L d", "B C d L", "B C (L d)", ... By default it ends in L and d.
        d_model: the size of d, where the model does not tell it. With `after`, it may be a list.
        example_inputs: a tensor, a tuple of arguments or a dictionary of keywords to run the model on once.
            It gives d, checks the layout, and shows what enters an unknown model's likely heads.
        layer_options: passed to `DPR`, such as `num_patterns` and `kernel_sizes`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but should be a torch.nn.Module")
    if _has_dpr(model):
        raise ValueError(f"this {type(model).__name__} already has DPR, and takes no second layer")
    example = None if example_inputs is None else Example(model, example_inputs)
    placement = place(
        model, head=head, after=after, mask=mask, layout=layout, d_model=d_model, example=example,
        **layer_options,
    )  # fmt: skip
    refuse_unsound(placement)
    layer = _install(model, placement)
    for initial in neuralforecast.renew_initial_models(placement.owner):
        if not _has_dpr(initial):
            with seeded(0, placement.layers[0].gamma.device):
                _restore(initial, placement.arguments).load_state_dict(layer.state_dict())
    return layer


def detach_dpr(model: nn.Module) -> Any:
    """Undo `attach_dpr`, and return what it returned."""
    owners: list[Any] = [module for module in model.modules() if "_dpr_attachment" in vars(module)]
    name = type(model).__name__
    if not owners:
        raise ValueError(f"this {name} has no attached DPR layers")
    if len(owners) > 1:
        raise ValueError(f"this {name} has {len(owners)} attached DPR layers: pass one model at a time")
    owner = owners[0]
    for initial in neuralforecast.renew_initial_models(owner):
        if _has_dpr(initial):
            detach_dpr(initial)
    attachment = vars(owner).pop("_dpr_attachment")
    ddp.stop_synchronising(attachment.layer)
    optimiser_hook.remove(owner, attachment.layer)
    attachment.remove()
    for module in owner.modules():
        if "_dpr_link" in vars(module):
            disconnect(module)
    mix_out(owner)
    child = owner._modules.pop("dpr", attachment.layer)  # the user may have deleted it
    return peft.release_layer(child, peft.holder_of(model, owner))


def load_lightning(model_class: type, path: str | os.PathLike[str], **options: Any) -> Any:
    """Lightning's `model_class.load_from_checkpoint` for a module that was saved with DPR."""
    return subclass(_LoadedWithDPR, unmixed(model_class)).load_from_checkpoint(path, **options)


def load_neuralforecast(path: str | os.PathLike[str], **options: Any) -> Any:
    """`NeuralForecast.load` for a local folder in which some models have DPR."""
    if any(Path(path).glob("*.ckpt")):
        return neuralforecast.load_checkpoints(Path(path), _LoadedWithDPR, **options)
    forecaster, adapted = neuralforecast.load(Path(path), **options)
    for model, arguments, weights in adapted:
        _restore(model, arguments).load_state_dict(weights)
    return forecaster


def load_pretrained(model_class: type, path: str | os.PathLike[str], **options: Any) -> Any:
    """transformers' `model_class.from_pretrained` for a model that was saved with DPR."""
    options[transformers.WEIGHTS_KEY] = None
    return subclass(_BuiltWithDPR, unmixed(model_class)).from_pretrained(path, **options)


class _BuiltWithDPR(Mixin):
    """Attaches in the constructor, so that `from_pretrained` loads the layer with the rest."""

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        mix_out(self)
        arguments = vars(config).pop("dpr", None)
        self.__init__(config, *args, **kwargs)
        if arguments and not _has_dpr(self):
            _restore(self, json.loads(arguments))


class _LoadedWithDPR(Mixin):
    """Attaches the layers that a state dict's metadata describes, just before their weights are loaded."""

    def on_load_checkpoint(self: Any, checkpoint: dict[str, Any]) -> None:
        # `WeightAveraging` saves the averages in a plain dict, and the metadata with the latest weights.
        if metadata := getattr(checkpoint.get("current_model_state"), "_metadata", None):
            checkpoint["state_dict"] = OrderedDict(checkpoint["state_dict"])
            checkpoint["state_dict"]._metadata = metadata
        super().on_load_checkpoint(checkpoint)  # type: ignore[misc]

    def load_state_dict(self: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        mix_out(self)
        for path, metadata in getattr(state_dict, "_metadata", {}).items():
            if ARGUMENTS_KEY in metadata and not _has_dpr(owner := self.get_submodule(path)):
                _restore(owner, json.loads(metadata[ARGUMENTS_KEY]))
        # `strict=False` would drop the weights of a layer that is still missing.
        if not _has_dpr(self) and any("dpr" in key.split(".") for key in state_dict):
            raise ValueError(
                "this checkpoint has DPR weights, but its state dict was rebuilt without the metadata that "
                "says where they go: call attach_dpr in the module's __init__"
            )
        return self.load_state_dict(state_dict, *args, **kwargs)


def _restore(owner: nn.Module, arguments: dict[str, Any]) -> nn.Module:
    """Attach as was done before, without refusals, so that a trained model gives the numbers that it gave."""
    if "after" in arguments:
        arguments = {"mask": False} | arguments  # not every saved model names its mask
    return _install(owner, place(owner, **arguments))


def _install(model: nn.Module, placement: Placement) -> nn.Module:
    owner, _, links, layers, arguments = placement
    groups = ddp.process_groups(model, owner)
    holder = peft.holder_of(model, owner)
    if holder is not None:
        peft.refuse_if_dropped(holder)

    # Nothing below can fail, so a refusal leaves the model as it was.
    layer = Layers(layers) if "after" in arguments else layers[0]
    owner.dpr = layer.train(owner.training)
    if mixin := _mixin_for(owner):
        mix_in(owner, mixin)
    for module, link in links.items():
        link.connect(module, layer)
    vars(owner)["_dpr_attachment"] = Attachment(owner, list(links.values()), arguments)
    ddp.synchronise(layer, groups)
    if holder is not None:
        peft.register_layer(owner, holder)
    optimiser_hook.add_owner(owner)
    return layer


def _has_dpr(model: nn.Module) -> bool:
    """A head may also have it from a parent of the model, or from another model that shares the head."""
    return any(isinstance(module, DPR) or "_dpr_link" in vars(module) for module in model.modules())


def _mixin_for(owner: nn.Module) -> type[Mixin] | None:
    if is_from(owner, "neuralforecast") and hasattr(owner, "serialize"):
        return neuralforecast.SavesDPR
    if is_from(owner, "transformers") and hasattr(owner, "save_pretrained"):
        return transformers.SavesDPR
    return SkipsDPR if isinstance(owner, (nn.Sequential, nn.ModuleList)) else None
