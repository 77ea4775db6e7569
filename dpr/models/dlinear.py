"""DLinear (Zeng et al., 2023). The axis letters are explained in `dpr.models`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpr.common.checks import check_counts
from dpr.common.tracing import is_tracing
from dpr.models.parts import check_window, refill_constants, register_constant


class DecomposedLinear(nn.Module):
    """[..., L] -> [..., H]: one linear map of a window's moving average, plus another of the remainder.

    The average is linear too, so both maps fold into one matrix, and the windows take one product.
    """

    averaging: Tensor

    def __init__(self, lookback: int, horizon: int, kernel_size: int) -> None:
        super().__init__()
        self.trend_weight = nn.Parameter(torch.empty(horizon, lookback))
        self.remainder_weight = nn.Parameter(torch.empty(horizon, lookback))
        self.bias = nn.Parameter(torch.empty(horizon))
        self.reset_parameters()
        register_constant(self, "averaging", partial(_averaging, lookback, kernel_size))

    def reset_parameters(self) -> None:
        # Both start as the window's mean, so a short training run leaves no random weights behind.
        for weight in (self.trend_weight, self.remainder_weight):
            nn.init.constant_(weight, 1 / weight.shape[1])
        nn.init.zeros_(self.bias)
        refill_constants(self)

    def forward(self, x: Tensor) -> Tensor:
        horizon, lookback = self.trend_weight.shape
        eager_inference = not (self.training or torch.compiler.is_compiling() or is_tracing())
        # For a few windows, folding the weights would take more multiplications than it saves.
        if eager_inference and x.numel() * (lookback + horizon) < horizon * lookback**2:
            trend = F.linear(x, self.averaging)
            return F.linear(trend, self.trend_weight) + F.linear(x - trend, self.remainder_weight, self.bias)
        weight = self.remainder_weight + (self.trend_weight - self.remainder_weight) @ self.averaging
        return F.linear(x, weight, self.bias)


def _averaging(lookback: int, kernel_size: int) -> Tensor:
    """[L, L]: a row for each step's average. Past either end, the first or last value is repeated."""
    taps = torch.arange(lookback)[:, None] + torch.arange(kernel_size) - kernel_size // 2
    shares = torch.full(taps.shape, 1 / kernel_size)
    return torch.zeros(lookback, lookback).scatter_add_(1, taps.clamp(0, lookback - 1), shares)


class DLinear(nn.Module):
    """Forecast each channel linearly from its trend and its remainder: [B, lookback, C] -> [B, horizon, C].

    All channels share the weights, so C may differ from `num_channels`.

    Args:
        kernel_size: the width of the moving average that is the trend.
    """

    def __init__(self, lookback: int, horizon: int, num_channels: int, *, kernel_size: int = 25) -> None:
        super().__init__()
        check_counts(lookback=lookback, horizon=horizon, num_channels=num_channels, kernel_size=kernel_size)
        self.lookback, self.horizon, self.num_channels = lookback, horizon, num_channels
        self.head = DecomposedLinear(lookback, horizon, kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        check_window(x, self.lookback)
        return self.head(x.transpose(1, 2).contiguous()).transpose(1, 2)
