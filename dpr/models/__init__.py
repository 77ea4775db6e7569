"""The built-in forecasters. Each is built as `Model(lookback, horizon, num_channels, **options)`.

Axes: B windows, L look-back steps, H horizon steps, C channels, P patches, d features.
Every model maps [B, L, C] to [B, H, C], and its last layer, `head`, maps [B, C, features] to [B, C, H].
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from dpr.models.dlinear import DLinear
from dpr.models.dprnet import DPRNet
from dpr.models.itransformer import ITransformer
from dpr.models.patchtst import PatchTST

MODELS: dict[str, Callable[..., nn.Module]] = {
    "dprnet": DPRNet,
    "dlinear": DLinear,
    "patchtst": PatchTST,
    "itransformer": ITransformer,
}

# Where `Forecaster` departs from a model's own defaults, which are its paper's.
# On ETTh1's validation rows, a DPRNet of width 128 gained nothing over 64.
FIT_OPTIONS: dict[str, dict[str, Any]] = {"dprnet": {"d_model": 64}}
