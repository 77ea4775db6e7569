"""Run a forecaster, and see what entered its prediction head.

Each call runs a shallow copy of the modules between the model and its heads. So the model itself is never
changed, threads share nothing, and `torch.compile` has no hook to miss.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpr.common.seeding import seeded
from dpr.hosts import model_output
from dpr.hosts.heads import Heads, find_heads
from dpr.hosts.layout import Layout
from dpr.hosts.mixins import Mixin, blank, subclass
from dpr.hosts.module_paths import first_parameter, join, unwrap, wrapped_name
from dpr.hosts.point_forecasts import check_point_forecast
from dpr.hosts.registry import TSLIB
from dpr.hosts.scales import ObservedDeviation, Scale

_WINDOW_KEY = "insample_y"  # in neuralforecast's dictionary of inputs


class Reading(NamedTuple):
    forecast: Tensor  # [B, H, C]: the median, if there are quantiles
    features: Tensor  # [B, C, F]: what each channel's forecast was made from
    scale: Tensor | None  # [B, C]: what undoes the window normalisation, if the model has one
    with_forecast: Callable[[Tensor], Any]  # the model's own output, holding this forecast instead
    conditions: Tensor | None = None  # see `conditions_of`; None if the model takes only one kind of input
    quantiles: Tensor | None = None  # [B, Q, H, C]: `with_forecast` moves them all with the forecast
    levels: Sequence[float] = ()  # [Q]


def conditions_of(context: Tensor, group: Tensor | None = None, covariates: Tensor | None = None) -> Tensor:
    """[B, C, 3]: what a forecast was made from. An axis has size 1 where its values would all be the same.

    The three counts are the steps of context, the rows that the model read together, and how many of those
    have a known future. By default a row is read alone.
    """
    group = torch.ones_like(context) if group is None else group
    covariates = torch.zeros_like(context) if covariates is None else covariates
    return torch.stack([context, group, covariates], -1)


class Tap:
    """Knows where one kind of model keeps its head. Holds no reference to the model.

    A channel's features are its share of what enters the heads: side by side for several heads, and summed
    over the calls of one. A head whose layout has no C makes every channel from the same hidden state; the
    features are then the channel's own window and forecast, in the units of the scale. DLinear's are its
    window.

    Args:
        head, layout: as for `attach_dpr`, but the layout is "B C ... d" by default.
        normalises: whether the model divides each window by its deviation, and multiplies the forecast by
            it. A known host has its own rule. Any other model is measured, at the first `read`.
    """

    univariate = False  # the model takes rows [B, L], and targets may be shorter than its horizon
    recent_steps = 0  # inputs that join the head's features; a correction that 0.2.0 saved has none
    _fixed_lookback = False

    def __init__(
        self,
        model: nn.Module,
        head: Heads | None = None,
        layout: str | None = None,
        normalises: bool | None = None,
    ) -> None:
        site = find_heads(model, head, layout)
        host, (top, inner) = site.host, unwrap(model)
        check_point_forecast(model)
        self._layout = Layout(site.layout or "B C ... d")
        if site.heads and "B" not in self._layout.axes:
            raise ValueError(f"layout is {layout!r}, but should say where B is, and C if the head has one")
        self._heads = tuple(_unwrapped_path(model, join(site.root, path)) for path in site.heads)
        self._window_name = first_parameter(inner)
        self._extra_tokens = bool(host and host.extra_tokens)
        self._last_channels = bool(host and host.library == TSLIB)  # many channels in, the last ones out
        # A module of the user's around a known host may normalise on its own account.
        outermost = host if site.root == top else None
        self._key = host.forecast if host else "prediction"
        self._fixed_lookback = bool(outermost and outermost.library == "dpr")
        self._scale: Scale | None = ObservedDeviation(1e-5)
        self.normalises = normalises
        if outermost and normalises is None:
            self._scale, self.normalises = outermost.scale, outermost.scale is not None
        for path in site.heads:
            subclass(_Watched, type(model.get_submodule(join(site.root, path))))  # Dynamo cannot make one

    def read(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Reading:
        """Call `model(*args, **kwargs)`, without any DataParallel, DDP or `torch.compile` around it."""
        model = unwrap(model)[1]
        window = self._window(args, kwargs)
        if self.normalises is None:
            self.normalises = self._measure(model, window, args, kwargs)
        output, forecast, entered = self._run(model, args, kwargs)
        batch, _, channels = forecast.shape
        by_channel = bool(entered) and "C" in self._layout.axes
        scale = None
        if self.normalises or not by_channel:
            fits = window.dim() == 3 and window.shape[0] == batch and window.shape[2] >= channels
            if not fits or (window.shape[2] > channels and not self._last_channels):
                raise ValueError(
                    f"the model maps shape {list(window.shape)} to {list(forecast.shape)}, "
                    "but should map [B, L, C] to [B, H, C]"
                )
            if window.shape[2] > channels:
                window = window[..., -channels:]
            scale = self._scale(model, window, output) if self._scale and self.normalises else None
        if by_channel:
            parts = [self._by_channel(x, batch, channels) for x in entered]
            features = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        else:
            series = torch.cat([window, forecast], 1) if entered else window
            features = series.mT if scale is None else (series - window.mean(1, True)).mT / scale[..., None]
            features = features.where(~features.isnan(), 0)  # the model may take gaps in its window
        conditions = None
        if not self._fixed_lookback and window.dim() == 3:
            conditions = conditions_of(torch.full((1, 1), window.shape[1], device=forecast.device))
        with_forecast = partial(model_output.with_tensor, output, self._key)
        return Reading(forecast, features, scale, with_forecast, conditions)

    def paths(self, model: nn.Module) -> int:
        """The rows that the model's pipeline makes of each series, to forecast past the model's horizon."""
        return 1

    def _window(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        first = args[0] if args else kwargs.get(self._window_name)
        window = first.get(_WINDOW_KEY) if isinstance(first, Mapping) else first
        if not isinstance(window, Tensor):
            raise TypeError(f"the model's first argument is a {type(first).__name__}, but should be a tensor")
        return window

    def _run(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Tensor, list[Tensor]]:
        """Return the model's output, the forecast in it, and what entered each head."""
        calls: list[list[Tensor]] = [[] for _ in self._heads]
        for path, seen in zip(self._heads, calls, strict=True):
            model = _watching(model, path.split("."), seen)
        output = model(*args, **kwargs)
        # Where the registry names a key, a tuple might start with a loss, and lacks the scale.
        named = self._key == "prediction" or isinstance(output, Mapping)
        forecast = model_output.get_tensor(output, self._key) if named else None
        if not isinstance(forecast, Tensor) or forecast.dim() != 3:
            got = f"shape {list(forecast.shape)}" if isinstance(forecast, Tensor) else type(output).__name__
            raise ValueError(
                f"the model returned {got}, but should return a forecast [B, H, C], or a mapping that has "
                f"one under {self._key!r}"
            )
        for path, seen in zip(self._heads, calls, strict=True):
            if not seen:
                raise RuntimeError(f"the model never called head {path!r}: pass a head= that it calls")
        return output, forecast, [x for seen in calls for x in _summed(seen)]

    def _by_channel(self, x: Tensor, batch: int, channels: int) -> Tensor:
        """[B, C, F] from what entered a head."""
        layout, shape = self._layout, x.shape
        layout.check(x)
        group, rows = layout.groups[layout.dims["C"]], layout.dims["B"]
        if "d" in group:
            raise ValueError(f"layout is {layout.text!r}, but should not join C with d here")
        if group == "C":
            x = x if layout.axes.startswith("BC") else x.movedim((rows, layout.dims["C"]), (0, 1))
            x = x[:, :channels] if self._extra_tokens else x
        elif x.shape[rows] == batch * channels:
            x = x.movedim(rows, 0).unflatten(0, (batch, channels) if group == "BC" else (channels, batch))
            x = x if group == "BC" else x.transpose(0, 1)
        if x.shape[:2] != (batch, channels) or (group != "C" and x.dim() == len(shape)):
            raise ValueError(
                f"the head got shape {list(shape)}, which does not fit layout {layout.text!r} with "
                f"B = {batch} and C = {channels}: pass the right layout="
            )
        return x.flatten(2)

    @torch.no_grad()
    def _measure(
        self, model: nn.Module, window: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        """Whether a larger window makes the forecast as much larger, and leaves the heads' input alone."""
        factor, tolerance = 8, 0.1  # a model that does not normalise is off by about 7 or 7 / 8
        noise = torch.randn(window.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(window)
        first, runs = args[0] if args else kwargs[self._window_name], []
        for probe in noise.clone(), factor * noise:
            given = {**first, _WINDOW_KEY: probe} if isinstance(first, Mapping) else probe
            call = ((given, *args[1:]), kwargs) if args else (args, kwargs | {self._window_name: given})
            with seeded(0, window.device):  # some attention samples its keys, even in evaluation
                runs.append(self._run(_evaluating(model), *call))
        (_, small, entered), (_, large, entered_again) = runs
        pairs = [(small, large / factor), *zip(entered, entered_again, strict=True)]
        return all((a - b).float().norm() <= tolerance * a.float().norm() for a, b in pairs)


class _Watched(Mixin):
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        head: Any = super()
        self._seen.append(args[0] if args else kwargs[first_parameter(head)])
        return head.forward(*args, **kwargs)


def _unwrapped_path(module: nn.Module, path: str) -> str:
    names = []
    for name in path.split("."):
        names.append("" if wrapped_name(module) else name)
        module = module.get_submodule(name)
    return join(*names)


def _summed(calls: list[Tensor]) -> list[Tensor]:
    """One head called for each scale, with its outputs added, is that head called on the sum."""
    same = all(x.shape == calls[0].shape for x in calls)
    return [sum(calls[1:], calls[0])] if same else calls


def _fill(copy: Any, module: nn.Module, **changes: Any) -> nn.Module:
    copy.__dict__.update(module.__dict__)
    copy.__dict__.update(changes, _compiled_call_impl=None)  # which `module.compile()` binds to the original
    return copy


def _watching(module: Any, path: list[str], seen: list[Tensor]) -> nn.Module:
    """A copy of the module that shares everything but the way to one head, whose inputs go to `seen`."""
    module = unwrap(module)[1]
    if not path:
        return _fill(blank(_Watched, type(module)), module, _seen=seen)
    children = {**module._modules, path[0]: _watching(module._modules[path[0]], path[1:], seen)}
    return _fill(object.__new__(type(module)), module, _modules=children)


def _evaluating(module: Any) -> nn.Module:
    """A copy in evaluation mode that shares the weights."""
    module = unwrap(module)[1]
    children = {
        name: None if child is None else _evaluating(child) for name, child in module._modules.items()
    }
    return _fill(object.__new__(type(module)), module, _modules=children, training=False)
