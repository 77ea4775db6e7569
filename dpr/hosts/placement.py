"""Work out where `attach_dpr`'s layers go and what they are like, without changing the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
    layout: str | None = None,
    d_model: int | Sequence[int] | None = None,
    example: Example | None = None,
    **options: Any,
) -> Placement:
    if after is None:
        site = _head_site(model, head, layout, example, options)
    elif head is None:
        site = find_blocks(model, after, layout)
    else:
        raise ValueError(f"pass {argument('head')} or {argument('after')}, but not both")
    owner, host = model.get_submodule(site.root), site.host
    if getattr(owner, "dpr", None) is not None:
        raise ValueError(f"this {type(owner).__name__} already uses the name 'dpr'")
    axes = Layout(_DEFAULT_LAYOUT if site.layout is None else site.layout)
    paths = site.heads[-1:] if host and host.last_only and after is None else site.heads
    links = {owner.get_submodule(path): Link(path, axes) for path in paths}
    for index, (module, link) in enumerate(links.items()):
        if any(map(is_lazy, [*module.parameters(False), *module.buffers(False)])):
            # Its first call sets its class, and so would drop the adapter.
            raise ValueError(f"{link.path!r} is lazy: call the model once before attach_dpr")
        link.follows = after is not None or bool(host and host.autoregressive)
        if after is not None:
            link.index, link.padding = index, padding_of(module)

    options = _defaults(host, list(links.values()), named=head is not None) | options
    sized = list(links.items()) if after is not None else list(links.items())[:1]
    several = after is not None and isinstance(d_model, (list, tuple))
    widths: Any = d_model if several else [d_model] * len(sized)
    if len(widths) != len(sized):
        raise ValueError(f"{argument('d_model')} has {len(widths)} sizes for {len(sized)} modules")
    layers = []
    for (module, link), width in zip(sized, widths, strict=True):
        width = _width(owner, host, module, link, example) if width is None else width
        layers.append(DPR(width, **_device_and_dtype(module, owner) | options))
        layers[-1].keeps_fp32 = options.get("dtype") is None

    convolves = max(layers[0].kernel_sizes) > 1
    for module, link in links.items():
        link.width = layers[link.index or 0].d_model
        link.guessed = convolves and site.layout is None
        link.needs_history = convolves and layers[0].causal and host is None and bool(axes.token)
        if example:
            _try_example(module, link, example)
    arguments: dict[str, Any] = {"head": site.heads, "d_model": layers[0].d_model}
    if after is not None:
        arguments = {"after": site.heads, "d_model": [layer.d_model for layer in layers]}
    arguments |= {name: value for name, value in options.items() if name not in ("device", "dtype")}
    return Placement(owner, host, links, layers, arguments | {"layout": axes.text})


def refuse_unsound(placement: Placement) -> None:
    """Raise where a convolution would make the model's forecasts depend on how it is called."""
    owner, host, links, (layer, *_), _ = placement
    if max(layer.kernel_sizes) == 1:
        return
    pointwise = argument("kernel_sizes", POINT)
    step_heads = {join(s.root, STEP_HEAD) for s in known_sites(owner) if s.host and s.host.autoregressive}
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


def _head_site(
    model: nn.Module, head: Heads | None, layout: str | None, example: Example | None, options: dict[str, Any]
) -> Site:
    advice = f"Pass {argument('example_inputs')} to see what enters them."
    site = find_heads(
        model, head, layout, lambda names: example.likely_heads() if example else f"{names}. {advice}"
    )
    if not site.heads:
        raise ValueError("DLinear has no hidden state for DPR to recalibrate; PCR can correct it")
    if options.get("causal"):
        # After the decoder the layer computes the same in training, and has the history in `generate` too.
        paths = [join(site.root, path) for path in site.heads]
        for known in known_sites(model):
            if known.host and known.host.autoregressive and paths == [join(known.root, STEP_HEAD)]:
                return known._replace(layout=layout or known.layout)
    return site


def _defaults(host: Host | None, links: list[Link], named: bool) -> dict[str, Any]:
    sizes: tuple[int, ...] = STEPS
    if host and host.padded and links[0].index is not None:
        sizes = STEPS if all(link.padding for link in links) else POINT
    elif host and not (host.padded and named):  # saved files name Chronos's head, and leave STEPS unsaid
        sizes = host.kernel_sizes or POINT
    causal = bool(host and host.autoregressive and any(link.path.startswith(host.head) for link in links))
    return {"kernel_sizes": sizes if "L" in links[0].layout.axes else POINT, "causal": causal}


def _device_and_dtype(module: nn.Module, owner: nn.Module) -> dict[str, Any]:
    """At least fp32: AdamW's epsilon is zero in fp16, and small updates round away in bf16."""
    weights = (p for source in (module, owner) for p in source.parameters() if p.is_floating_point())
    weight = next(weights, torch.empty(0))
    return {"device": weight.device, "dtype": torch.promote_types(weight.dtype, torch.float32)}


def _width(
    owner: nn.Module, host: Host | None, module: nn.Module, link: Link, example: Example | None
) -> int:
    axes, width = link.layout, None
    apart = "d" in axes.groups
    if example and apart:
        width = _example_shape(module, link, example)[axes.dims["d"]]
    elif link.index is not None:
        width = _output_width(module) if axes.groups[-1] == "d" else None
    elif host and host.width:
        width = width_of(owner, host.width)
    elif apart:
        width = _input_width(module, axes)
    if not width:
        raise ValueError(
            f"the size of d in layout {axes.text!r} cannot be told from {link.path!r}: pass "
            f"{argument('d_model')}{' or ' + argument('example_inputs') if apart else ''}"
        )
    return width


def _input_width(first: nn.Module, axes: Layout) -> int | None:
    while isinstance(first, nn.Sequential) and len(first):
        first = next((step for step in first if not isinstance(step, nn.Dropout)), first[0])
    if axes.groups[-1] == "d":
        return getattr(first, "in_features", None) or getattr(first, "normalized_shape", [None])[-1]
    return getattr(first, "in_channels", None) if axes.groups[-2] == "d" else None


def _output_width(block: nn.Module) -> int | None:
    """That of its last linear map or layer norm. The first call finds out if this is wrong."""
    for module in reversed(list(block.modules())):
        if width := getattr(module, "out_features", None) or getattr(module, "normalized_shape", [None])[-1]:
            return width
    return None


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
