"""Put a DPR layer before the prediction head of a model that already exists."""

import json
import os
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from dpr.hosts import ddp, neuralforecast, optimiser_hook, transformers
from dpr.hosts.attachment import Attachment, FollowedByDPR, Link, PrecededByDPR
from dpr.hosts.heads import Heads, Site, find_heads, width_of
from dpr.hosts.layout import Layout
from dpr.hosts.mixins import Mixin, SkipsDPR, mix_in, mix_out, subclass
from dpr.layer import DPR


def attach_dpr(
    model: nn.Module,
    *,
    head: Heads | None = None,
    layout: str | None = None,
    d_model: int | None = None,
    **layer_options: Any,
) -> DPR:
    """Put one DPR layer before a model's prediction head, and return it. Do so before making the optimiser.

    The model changes in place, and gives the same outputs until it is trained. The layer becomes its child
    `dpr`. A known host (docs/adapters.md) needs no other argument, even inside a wrapper.

    Args:
        head: the submodule whose input is recalibrated, or its name, in which `*` matches anything.
            The heads of a list share the layer.
        layout: the axes of that input, from B (windows), C (channels), L (steps or patches) and
            d (features): "B L d", "B C d L", "B C (L d)", ... By default it ends in L and d.
        d_model: the size of d, where the head does not tell it.
        layer_options: passed to `DPR`, such as `num_patterns` and `kernel_sizes`.
    """
    if isinstance(model, nn.Module) and _has_dpr(model):
        raise ValueError(f"this {type(model).__name__} already has DPR, and takes no second layer")
    site = find_heads(model, head, layout)
    owner, host = model.get_submodule(site.root), site.host
    if not site.heads:
        raise ValueError("DLinear has no hidden state for DPR to recalibrate; PCR can correct it")
    if getattr(owner, "dpr", None) is not None:
        raise ValueError(f"this {type(owner).__name__} already uses the name 'dpr'")
    paths = site.heads[-1:] if host and host.last_only else site.heads
    axes = Layout("B ... L d" if site.layout is None else site.layout)
    heads = {owner.get_submodule(path): Link(path, axes) for path in paths}  # a head with two names, once
    for module, link in heads.items():
        if any(map(is_lazy, [*module.parameters(False), *module.buffers(False)])):
            # Its first call sets its class, and so would drop the adapter.
            raise ValueError(f"head {link.path!r} is lazy: call the model once before attach_dpr")

    defaults: dict[str, Any] = {"kernel_sizes": (3, 7) if "L" in axes.axes else (1,)}
    if host:
        defaults = {"kernel_sizes": host.kernel_sizes, "causal": host.autoregressive}
    weights = (p for module in (*heads, owner) for p in module.parameters() if p.is_floating_point())
    if (weight := next(weights, None)) is not None:
        defaults |= {"device": weight.device, "dtype": weight.dtype}
    layer = DPR(_width(owner, site, axes) if d_model is None else d_model, **defaults | layer_options)
    groups = ddp.process_groups(model, owner)

    # Nothing below can fail, so a refusal leaves the model as it was.
    owner.dpr = layer.train(owner.training)
    if mixin := _mixin_for(owner):
        mix_in(owner, mixin)
    for module, link in heads.items():
        vars(module).update(_dpr_layer=layer, _dpr_link=link)
        mix_in(module, FollowedByDPR if host and host.autoregressive else PrecededByDPR)
    arguments = {"head": site.heads, "layout": axes.text, "d_model": layer.d_model}
    arguments |= {name: value for name, value in layer_options.items() if name not in ("device", "dtype")}
    vars(owner)["_dpr_attachment"] = Attachment(owner, list(heads.values()), arguments)
    ddp.synchronise(layer, groups)
    optimiser_hook.add_owner(owner)
    return layer


def detach_dpr(model: nn.Module) -> DPR:
    """Undo `attach_dpr`, and return the layer."""
    owners: list[Any] = [module for module in model.modules() if "_dpr_attachment" in vars(module)]
    if len(owners) != 1:
        advice = ": pass one model at a time" if owners else ""
        raise ValueError(f"this {type(model).__name__} has {len(owners) or 'no'} attached DPR layers{advice}")
    owner = owners[0]
    attachment = vars(owner).pop("_dpr_attachment")
    ddp.stop_synchronising(attachment.layer)
    optimiser_hook.remove(owner, attachment.layer)
    for handle in attachment.handles:
        handle.remove()
    for module in owner.modules():
        if "_dpr_link" in vars(module):
            del vars(module)["_dpr_layer"], vars(module)["_dpr_link"]
            mix_out(module)
    mix_out(owner)
    return owner._modules.pop("dpr", attachment.layer)  # which the user may have deleted


def load_neuralforecast(path: str | os.PathLike[str], **options: Any) -> Any:
    """`NeuralForecast.load` for a local folder in which some models have DPR."""
    forecaster, adapted = neuralforecast.load(Path(path), **options)
    for model, arguments, weights in adapted:
        attach_dpr(model, **arguments).load_state_dict(weights)
    return forecaster


def load_pretrained(model_class: type, path: str | os.PathLike[str], **options: Any) -> Any:
    """transformers' `model_class.from_pretrained` for a model that was saved with DPR."""
    options[transformers.WEIGHTS_KEY] = None
    return subclass(_BuiltWithDPR, model_class).from_pretrained(path, **options)


class _BuiltWithDPR(Mixin):
    """Attaches in the constructor, so that `from_pretrained` loads the layer with the rest."""

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        mix_out(self)
        arguments = vars(config).pop("dpr", None)
        self.__init__(config, *args, **kwargs)
        if arguments and not _has_dpr(self):
            attach_dpr(self, **json.loads(arguments))


def _has_dpr(model: nn.Module) -> bool:
    """A head may also have it from a parent of the model, or from another model that shares the head."""
    return any(isinstance(module, DPR) or "_dpr_link" in vars(module) for module in model.modules())


def _mixin_for(owner: nn.Module) -> type[Mixin] | None:
    packages = {cls.__module__.partition(".")[0] for cls in type(owner).__mro__}
    if "neuralforecast" in packages and hasattr(owner, "serialize"):
        return neuralforecast.SavesDPR
    if "transformers" in packages and hasattr(owner, "save_pretrained"):
        return transformers.SavesDPR
    return SkipsDPR if isinstance(owner, (nn.Sequential, nn.ModuleList)) else None


def _width(owner: nn.Module, site: Site, axes: Layout) -> int:
    width = None
    if site.host and site.host.width:
        width = width_of(owner, site.host.width)
    elif "d" in axes.groups:
        first = owner.get_submodule(site.heads[0])
        while isinstance(first, nn.Sequential) and len(first):
            first = next((step for step in first if not isinstance(step, nn.Dropout)), first[0])
        if axes.groups[-1] == "d":
            width = getattr(first, "in_features", None) or getattr(first, "normalized_shape", [None])[-1]
        elif axes.groups[-2] == "d":
            width = getattr(first, "in_channels", None)
    if not width:
        raise ValueError(
            f"the size of d in layout {axes.text!r} cannot be told from head {site.heads[0]!r}: pass d_model="
        )
    return width
