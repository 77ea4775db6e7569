"""How PCR reads a backbone: its forecast, its head's features and its scale, and any quantiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpr.hosts import model_output
from dpr.hosts.heads import Heads, find_heads
from dpr.hosts.module_paths import unwrap
from dpr.hosts.scales import Deviation
from dpr.hosts.tap import Reading, Tap


class QuantileReading(NamedTuple):
    """A `Reading` whose forecast is the median. A new forecast moves every quantile with it."""

    forecast: Tensor
    features: Tensor
    scale: Tensor | None
    with_forecast: Callable[[Tensor], Any]
    quantiles: Tensor  # [B, Q, H, C]
    levels: list[float]


class GapTap(Tap):
    """Reads a model that maps [B, L, C] to [B, H, C], and that may take NaN for a missing input."""

    def __init__(self, model: nn.Module, head: Heads | None, layout: str | None, normalises: bool | None):
        super().__init__(model, head, layout, normalises)
        if self._scale == Deviation(1e-5):
            self._scale = ObservedDeviation(1e-5)

    def read(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Reading:
        reading = super().read(model, *args, **kwargs)
        if self._heads and "C" in self._layout.axes:
            return reading
        features = reading.features  # which hold the window itself, gaps and all
        return reading._replace(features=features.where(~features.isnan(), 0))


class ObservedDeviation(Deviation):
    """The deviation of the values that are there."""

    def __call__(self, model: nn.Module, window: Tensor, output: Any) -> Tensor:
        window = window.to(torch.promote_types(window.dtype, torch.float32))
        observed = ~window.isnan()
        count = observed.sum(1, keepdim=True).clamp(min=1)
        centred = (window - window.where(observed, 0).sum(1, keepdim=True) / count).where(observed, 0)
        return (centred.square().sum(1) / count[:, 0] + self.eps).sqrt()


class ChronosTap(Tap):
    """Chronos-Bolt and Chronos-2 map rows [B, L] to quantiles [B, Q, H]. A row is read as one channel."""

    def read(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output, quantiles, (hidden,) = self._run(unwrap(model)[1], args, kwargs)
        chronos = pretrained_model(model)
        config, context = chronos.chronos_config, args[0] if args else kwargs["context"]
        _, (_, scale) = chronos.instance_norm(context[:, -config.context_length :])
        quantiles = quantiles[..., None]
        median = quantiles[:, config.quantiles.index(0.5)]

        def with_forecast(forecast: Tensor) -> Any:
            return model_output.with_tensor(output, self._key, _shifted(quantiles, median, forecast)[..., 0])

        features = hidden.flatten(1)[:, None]
        return QuantileReading(median, features, scale, with_forecast, quantiles, config.quantiles)

    def unrolled(self, model: nn.Module, channels: Tensor, rows: int) -> Tensor:
        """Past the model's horizon, the pipeline forecasts each series again from each of its quantiles."""
        paths = len(pretrained_model(model).chronos_config.quantiles)
        return channels.repeat_interleave(paths) if rows == paths * len(channels) else channels


class MixerTap(Tap):
    """PatchTSMixer and TTM report their scale, may forecast only some channels, and TTM may add quantiles."""

    def read(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output, forecast, (hidden,) = self._run(unwrap(model)[1], args, kwargs)
        mixer = pretrained_model(model)
        if output.scale is None:
            raise ValueError("PCR needs the scale that this model's output leaves out: set light_mode=False")
        if (chosen := mixer.head.prediction_channel_indices) is not None:
            hidden = hidden[:, chosen]
        features, scale, quantiles = hidden.flatten(2), output.scale[:, 0], output.get("quantile_outputs")

        def with_forecast(new: Tensor) -> Any:
            result = model_output.with_tensor(output, self._key, new)
            if quantiles is None:
                return result
            return model_output.with_tensor(result, "quantile_outputs", _shifted(quantiles, forecast, new))

        if quantiles is None:
            return Reading(forecast, features, scale, with_forecast)
        levels = sorted(mixer.config.quantile_levels)
        return QuantileReading(forecast, features, scale, with_forecast, quantiles, levels)


_PRETRAINED: dict[str, type[Tap]] = {
    "ChronosBoltModelForForecasting": ChronosTap,
    "Chronos2Model": ChronosTap,
    "PatchTSMixerForPrediction": MixerTap,
    "TinyTimeMixerForPrediction": MixerTap,
}


def tap_for(model: nn.Module, head: Heads | None, layout: str | None, normalises: bool | None) -> Tap:
    site = find_heads(model, head, layout)
    kind = _PRETRAINED.get(site.host.name) if site.host else None
    if kind and model.get_submodule(site.root) is pretrained_model(model):
        if layout is not None or normalises is not None:
            name = type(pretrained_model(model)).__name__
            raise ValueError(f"PCR knows the layout and the scale of {name}: leave out layout and normalises")
        return kind(model, head)
    tap = GapTap(model, head, layout, normalises)
    if kind:  # the user's module around it returns a forecast of its own
        tap._key = "prediction"
    return tap


def pretrained_model(model: nn.Module) -> Any:
    """The model inside any wrappers of PyTorch's or peft's."""
    inner: Any = unwrap(model)[1]
    return inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner


def _shifted(quantiles: Tensor, median: Tensor, forecast: Tensor) -> Tensor:
    return quantiles + (forecast - median)[:, None]
