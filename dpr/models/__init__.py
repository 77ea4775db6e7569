"""The built-in forecasters. Each is built as `Model(lookback, horizon, num_channels, **options)`.

Axes: B windows, L look-back steps, H horizon steps, C channels, P patches, d features.
Every model maps [B, L, C] to [B, H, C], and its last layer is the `nn.Linear` named `head`.
"""

from collections.abc import Callable

from torch import nn

from dpr.models.dprnet import DPRNet

MODELS: dict[str, Callable[..., nn.Module]] = {"dprnet": DPRNet}
