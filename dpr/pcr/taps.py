"""How PCR reads the pretrained families, whose inputs, scales and quantiles are their own."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpr.hosts import model_output
from dpr.hosts.heads import Heads, find_heads
from dpr.hosts.module_paths import unwrap
from dpr.hosts.scales import ObservedDeviation as ObservedDeviation  # saved pickles name it here
from dpr.hosts.scales import OwnScaler
from dpr.hosts.tap import Reading, Tap, conditions_of

GapTap = Tap  # its name in saved pickles
_RECENT_STEPS = 192


class ChronosTap(Tap):
    """Chronos-Bolt and Chronos-2 map rows [B, L] to quantiles [B, Q, H]. A row is read as one channel.

    Its features are what enters the head, then its last inputs and its median forecast. Those let a
    correction trade the model's forecast for a linear one, which the head's input alone cannot express.
    """

    univariate = True

    def __init__(self, model: nn.Module, head: Heads | None) -> None:
        super().__init__(model, head)
        self.recent_steps = _RECENT_STEPS

    def read(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Reading:
        output, quantiles, (hidden,) = self._run(unwrap(model)[1], args, kwargs)
        chronos = pretrained_model(model)
        config, given = chronos.chronos_config, _arguments(chronos, args, kwargs)
        context = given["context"][:, -config.context_length :]
        _, (_, scale) = chronos.instance_norm(context)
        observed = _observed(context, given.get("mask", given.get("context_mask")))
        conditions = conditions_of(_context_lengths(observed), *_groups(given))[:, None]
        quantiles = quantiles[..., None]
        median = quantiles[:, config.quantiles.index(0.5)]

        def with_forecast(forecast: Tensor) -> Any:
            return model_output.with_tensor(output, self._key, _shifted(quantiles, median, forecast)[..., 0])

        features = hidden.flatten(1)
        if self.recent_steps:
            inputs = F.pad(context.where(observed, torch.nan), (self.recent_steps, 0), value=torch.nan)
            values = torch.cat([inputs[:, -self.recent_steps :], median[..., 0]], 1)
            features = torch.cat([features, ((values - inputs[:, -1:]) / scale).nan_to_num()], 1)
        return Reading(
            median, features[:, None], scale, with_forecast, conditions, quantiles, config.quantiles
        )

    def paths(self, model: nn.Module) -> int:
        return len(pretrained_model(model).chronos_config.quantiles)


class MixerTap(Tap):
    """PatchTSMixer and TTM may forecast only some channels, and TTM may add quantiles."""

    def read(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Reading:
        output, forecast, entered = self._run(unwrap(model)[1], args, kwargs)
        mixer = pretrained_model(model)
        given = _arguments(mixer, args, kwargs)
        window, mask = given["past_values"], given.get("past_observed_mask", given.get("observed_mask"))
        chosen = mixer.config.prediction_channel_indices or slice(None)
        if isinstance(self._scale, OwnScaler):
            scale = self._scale(mixer, window, output, mask)
        elif output.scale is not None:
            scale = output.scale[:, 0]
        else:
            raise ValueError("PCR needs the scale that this model's output leaves out: set light_mode=False")
        features = torch.cat([hidden[:, chosen].flatten(2) for hidden in entered], -1)
        observed = _observed(window, mask)[:, -mixer.config.context_length :, chosen]
        conditions, quantiles = conditions_of(_context_lengths(observed)), output.get("quantile_outputs")

        def with_forecast(new: Tensor) -> Any:
            result = model_output.with_tensor(output, self._key, new)
            if quantiles is None:
                return result
            return model_output.with_tensor(result, "quantile_outputs", _shifted(quantiles, forecast, new))

        levels = () if quantiles is None else sorted(mixer.config.quantile_levels)
        return Reading(forecast, features, scale, with_forecast, conditions, quantiles, levels)


_PRETRAINED: dict[str, type[ChronosTap | MixerTap]] = {
    "ChronosBoltModelForForecasting": ChronosTap,
    "Chronos2Model": ChronosTap,
    "PatchTSMixerForPrediction": MixerTap,
    "TinyTimeMixerForPrediction": MixerTap,
    "TinyTimeMixerForDecomposedPrediction": MixerTap,
}


def tap_for(model: nn.Module, head: Heads | None, layout: str | None, normalises: bool | None) -> Tap:
    site = find_heads(model, head, layout)
    kind = _PRETRAINED.get(site.host.name) if site.host else None
    if kind and model.get_submodule(site.root) is pretrained_model(model):
        if layout is not None or normalises is not None:
            name = type(pretrained_model(model)).__name__
            raise ValueError(f"PCR knows the layout and the scale of {name}: leave out layout and normalises")
        return kind(model, head)
    tap = Tap(model, head, layout, normalises)
    if kind:  # the user's module around it returns a forecast of its own
        tap._key = "prediction"
    return tap


def pretrained_model(model: nn.Module) -> Any:
    """The model inside any wrappers of PyTorch's or peft's."""
    inner: Any = unwrap(model)[1]
    return inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner


def _arguments(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, all by name."""
    return dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs


def _observed(values: Tensor, mask: Tensor | None) -> Tensor:
    """Which of [B, steps, ...] the model reads. `values` may have been cut to its last steps."""
    return ~values.isnan() if mask is None else mask[:, -values.shape[1] :] != 0


def _context_lengths(observed: Tensor) -> Tensor:
    """[B, L, ...] -> [B, ...]: the steps from the first observed one, since what comes before is padding."""
    return (observed.cumsum(1) > 0).sum(1)


def _groups(given: dict[str, Any]) -> tuple[Tensor | None, Tensor | None]:
    """[B] each, for Chronos-2: the rows in each row's group, and how many of those have a known future."""
    groups, future = given.get("group_ids"), given.get("future_covariates")
    known = None if future is None else _observed(future, given.get("future_covariates_mask")).any(1)
    if groups is None:
        return None, None if known is None else known.long()
    together = groups[:, None] == groups
    return together.sum(1), None if known is None else (together & known).sum(1)


def _shifted(quantiles: Tensor, median: Tensor, forecast: Tensor) -> Tensor:
    return quantiles + (forecast - median)[:, None]
