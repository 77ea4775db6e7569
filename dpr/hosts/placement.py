"""Work out where `attach_dpr`'s layers go and what they are like, without changing the model."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from dpr.common.messages import argument
from dpr.hosts.attachment import Link
from dpr.hosts.example import Example
from dpr.hosts.heads import Heads, Site, find_blocks, find_heads, known_sites, width_of
from dpr.hosts.layout import Layout
from dpr.hosts.module_paths import class_keys, join, modules_along
from dpr.hosts.padding import padding_of
from dpr.hosts.registry import POINT, STEP_HEAD, STEPS, Host
from dpr.layer import DPR

_DEFAULT_LAYOUT = "B ... L d"


class Placement(NamedTuple):
    owner: nn.Module
    host: Host | None
    links: dict[nn.Module, Link]  # a module with two names, once
    layers: list[DPR]  # one for all heads, or one for each module of `after`
    arguments: dict[str, Any]  # with which `attach_dpr(owner)` does the same


def place(
    model: nn.Module,
    *,
    head: Heads | None = None,
    after: Heads | None = None,
    mask: str | Literal[False] | None = None,
    layout: str | None = None,
    d_model: int | Sequence[int] | None = None,
    example: Example | None = None,
    **options: Any,
) -> Placement:
    """Takes the arguments of `attach_dpr`."""
    _check_arguments(head, after, mask)
    if after is None:
        site = _head_site(model, head, layout, example, options)
    else:
        site = find_blocks(model, after, layout)
    owner, host = model.get_submodule(site.root), site.host
    if getattr(owner, "dpr", None) is not None:
        raise ValueError(f"this {type(owner).__name__} already uses the name 'dpr'")

    axes = Layout(_DEFAULT_LAYOUT if site.layout is None else site.layout)
    links = _head_links(owner, site, axes) if after is None else _block_links(owner, site, axes, mask or None)
    _refuse_lazy(links)
    options = _defaults(host, list(links.values()), head_is_named=head is not None) | options
    layers = _new_layers(owner, host, links, d_model, example, options)

    convolves = max(layers[0].kernel_sizes) > 1 and bool(axes.token)
    for module, link in links.items():
        link.width = layers[link.index or 0].d_model
        link.guessed = convolves and site.layout is None
        if convolves and host is None:  # the registry answers these for a known host
            link.needs_history = layers[0].causal
            link.refuses_padding = after is not None and mask is None and link.padding is None
        if example:
            _try_example(module, link, example)

    arguments = {name: value for name, value in options.items() if name not in ("device", "dtype")}
    if after is None:
        arguments.update(head=site.heads, d_model=layers[0].d_model)
    else:
        arguments.update(after=site.heads, d_model=[layer.d_model for layer in layers], mask=mask)
    return Placement(owner, host, links, layers, arguments | {"layout": axes.text})


def refuse_unsound(placement: Placement) -> None:
    """Raise where a convolution would make the model's forecasts depend on how it is called."""
    owner, host, links, (layer, *_), _ = placement
    if max(layer.kernel_sizes) == 1:
        return
    pointwise = argument("kernel_sizes", POINT)
    step_heads = _step_heads(owner)
    for link in links.values():
        around = modules_along(owner, link.path)
        if link.path in step_heads:
            raise ValueError(
                f"{link.path!r} gets the true future in training, and one step at a time in generate(): pass "
                f"{argument('causal', True)} with it as {argument('head')}, or {pointwise}"
            )
        if layer.causal and any(("transformers", "GenerationMixin") in class_keys(m) for m in around):
            raise ValueError(
                f"generate() shows {link.path!r} one step without its history, so it would differ from "
                f"training: pass {pointwise}"
            )
        if host and host.padded and link.index is not None and not link.padding:
            raise ValueError(
                f"{link.path!r} is not told which tokens are padding, so a forecast would depend on the rest "
                f"of its batch: pass {argument('after', 'encoder.block.*')}, or {pointwise}"
            )
        if link.guessed and any(map(_is_time_first, around)):
            raise ValueError(
                f"{link.path!r} has batch_first=False, so the default layout would convolve across windows: "
                f"pass {argument('layout', 'L B d')}"
            )


def _check_arguments(head: Heads | None, after: Heads | None, mask: object) -> None:
    if head is not None and after is not None:
        raise ValueError(f"pass {argument('head')} or {argument('after')}, but not both")
    if mask is None:
        return
    if after is None:
        raise ValueError(f"{argument('mask')} names an argument of the blocks in {argument('after')}")
    if mask is not False and not (isinstance(mask, str) and mask):
        raise TypeError(f"{argument('mask')} is {mask!r}, but should be the name of an argument, or False")


def _head_site(
    model: nn.Module, head: Heads | None, layout: str | None, example: Example | None, options: dict[str, Any]
) -> Site:
    advice = f"Pass {argument('example_inputs')} to see what enters them."
    site = find_heads(
        model, head, layout, lambda names: example.likely_heads() if example else f"{names}. {advice}"
    )
    if not site.heads:
        raise ValueError("DLinear has no hidden state for DPR to recalibrate; PCR can correct it")
    paths = [join(site.root, path) for path in site.heads]
    if options.get("causal") and len(paths) == 1 and (known := _step_heads(model).get(paths[0])):
        # Follow the decoder instead. That is the same in training, and has the history in `generate` too.
        return known._replace(layout=layout or known.layout)
    return site


def _step_heads(model: nn.Module) -> dict[str, Site]:
    """The path of each head that `generate` calls with one step at a time, and its host's site."""
    sites = [site for site in known_sites(model) if site.host and site.host.autoregressive]
    return {join(site.root, STEP_HEAD): site for site in sites}


def _head_links(owner: nn.Module, site: Site, axes: Layout) -> dict[nn.Module, Link]:
    paths = site.heads[-1:] if site.host and site.host.last_only else site.heads
    links = {owner.get_submodule(path): Link(path, axes) for path in paths}
    for link in links.values():
        link.follows = bool(site.host and site.host.autoregressive)
    return links


def _block_links(owner: nn.Module, site: Site, axes: Layout, mask: str | None) -> dict[nn.Module, Link]:
    links = {owner.get_submodule(path): Link(path, axes) for path in site.heads}
    for index, (block, link) in enumerate(links.items()):
        link.follows = True
        link.index = index
        link.padding = padding_of(block, link.path, mask)
    return links


def _refuse_lazy(links: dict[nn.Module, Link]) -> None:
    """A lazy module's first call sets its class, and so would drop the adapter."""
    for module, link in links.items():
        if any(map(is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
            raise ValueError(f"{link.path!r} is lazy: call the model once before attach_dpr")


def _defaults(host: Host | None, links: list[Link], head_is_named: bool) -> dict[str, Any]:
    in_decoder = host and host.autoregressive and any(link.path.startswith(host.head) for link in links)
    return {"kernel_sizes": _default_kernel_sizes(host, links, head_is_named), "causal": bool(in_decoder)}


def _default_kernel_sizes(host: Host | None, links: list[Link], head_is_named: bool) -> tuple[int, ...]:
    if "L" not in links[0].layout.axes:
        return POINT
    if host is None:
        return STEPS
    if host.padded and links[0].index is not None:
        return STEPS if all(link.padding for link in links) else POINT
    if host.padded and head_is_named:  # saved models that name Chronos's head have weights of these sizes
        return STEPS
    return host.kernel_sizes or POINT


def _new_layers(
    owner: nn.Module,
    host: Host | None,
    links: dict[nn.Module, Link],
    d_model: int | Sequence[int] | None,
    example: Example | None,
    options: dict[str, Any],
) -> list[DPR]:
    modules = list(links)
    follows_blocks = links[modules[0]].index is not None
    if not follows_blocks:
        modules = modules[:1]  # heads share one layer
    widths: Any = [d_model] * len(modules)
    if follows_blocks and isinstance(d_model, (list, tuple)):
        widths = d_model
    if len(widths) != len(modules):
        raise ValueError(f"{argument('d_model')} has {len(widths)} sizes for {len(modules)} modules")

    layers = []
    for module, width in zip(modules, widths, strict=True):
        if width is None:
            width = _width(owner, host, module, links[module], example)
        layer = DPR(width, **_device_and_dtype(module, owner) | options)
        layer.keeps_fp32 = options.get("dtype") is None
        layers.append(layer)
    return layers


def _device_and_dtype(module: nn.Module, owner: nn.Module) -> dict[str, Any]:
    """At least fp32: AdamW's epsilon is zero in fp16, and small updates round away in bf16."""
    weights = (p for source in (module, owner) for p in source.parameters() if p.is_floating_point())
    weight = next(weights, torch.empty(0))
    return {"device": weight.device, "dtype": torch.promote_types(weight.dtype, torch.float32)}


def _width(
    owner: nn.Module, host: Host | None, module: nn.Module, link: Link, example: Example | None
) -> int:
    axes, width = link.layout, None
    d_has_own_axis = "d" in axes.groups
    if example and d_has_own_axis:
        width = _example_shape(module, link, example)[axes.dims["d"]]
    elif link.index is not None:
        width = _output_width(module) if axes.groups[-1] == "d" else None
    elif host and host.width:
        width = width_of(owner, host.width)
    elif d_has_own_axis:
        width = _input_width(module, axes)
    if not width:
        cure = argument("d_model")
        if d_has_own_axis:
            cure += f" or {argument('example_inputs')}"
        raise ValueError(
            f"the size of d in layout {axes.text!r} cannot be told from {link.path!r}: pass {cure}"
        )
    return width


def _input_width(head: nn.Module, axes: Layout) -> int | None:
    """The width that the head's first layer expects."""
    first = head
    while isinstance(first, nn.Sequential) and len(first):
        first = next((step for step in first if not isinstance(step, nn.Dropout)), first[0])
    if axes.groups[-1] == "d":
        return getattr(first, "in_features", None) or _norm_width(first)
    return getattr(first, "in_channels", None) if axes.groups[-2] == "d" else None


def _output_width(block: nn.Module) -> int | None:
    """The width of the block's last linear map or layer norm. The first call finds out if this is wrong."""
    for module in reversed(list(block.modules())):
        if width := getattr(module, "out_features", None) or _norm_width(module):
            return width
    return None


def _norm_width(module: nn.Module) -> int | None:
    shape = getattr(module, "normalized_shape", None)
    return shape[-1] if shape else None


def _example_shape(module: nn.Module, link: Link, example: Example) -> torch.Size:
    shape = (example.leaving if link.follows else example.entering).get(module)
    if shape is None:
        raise ValueError(f"no tensor passed through {link.path!r} on {argument('example_inputs')}")
    link.layout.check(torch.empty(shape, device="meta"))
    return shape


def _try_example(module: nn.Module, link: Link, example: Example) -> None:
    """Make now the checks that would otherwise wait for the first call."""
    x = torch.empty(_example_shape(module, link, example), device="meta")
    link.tokens = link.layout.to_sequences(x, link.width).shape[-2]
    link.refuse_mixed_channels(example.window, example.output)


def _is_time_first(module: nn.Module) -> bool:
    if isinstance(module, (nn.TransformerEncoder, nn.TransformerDecoder)):
        module = module.layers[0]
    if isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
        module = module.self_attn
    return isinstance(module, (nn.MultiheadAttention, nn.RNNBase)) and not module.batch_first
