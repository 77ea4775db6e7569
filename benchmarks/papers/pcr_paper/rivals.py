"""MoLE, CCM and VE, as corrections of a frozen backbone. They have PCR's experts, and routers of their own.

    forecast_c + a_c * sum_e weights[c, e] * A_e z_c

A router maps windows [B, L, C] and the calendar of their first steps [B, T] to weights [B, C, E] or [C, E].
benchmarks/results/papers/README.md says where each departs from its paper.
"""

import copy
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.papers.auxiliary import with_loss
from dpr.hosts.tap import Tap
from dpr.training.windows import Scaler

EXPERTS, RANK = 8, 16  # PCR-K4's bank
CLUSTER_WEIGHT = 0.3
_TEMPERATURE, _SHARPNESS = 0.05, 5  # of the assignment and of the similarity, in the code of CCM's authors
_EMBEDDING = 64


class MoLE(nn.Module):
    """Ni et al., 2024: two layers turn the calendar into every channel's weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, mean: Tensor, std: Tensor) -> None:
        """`mean` and `std` undo `Forecaster`'s scaling, which would blow up the dates of a short table."""
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)
        width = channels * EXPERTS
        self.layers = nn.Sequential(nn.Linear(len(mean), width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, _: Tensor, calendar: Tensor) -> Tensor:
        return self.layers(calendar * self.std + self.mean).unflatten(1, (-1, EXPERTS)).softmax(-1)


class CCM(nn.Module):
    """Chen et al., 2024: a channel's window is embedded, and assigned to prototypes by its cosines."""

    def __init__(self, lookback: int) -> None:
        super().__init__()
        self.embed = nn.Linear(lookback, _EMBEDDING)
        self.prototypes = nn.Parameter(torch.randn(EXPERTS, _EMBEDDING) / _EMBEDDING**0.5)

    def forward(self, x: Tensor, _: Tensor) -> Tensor:
        series = x.mT.contiguous()
        cosines = F.normalize(self.embed(series), dim=-1) @ F.normalize(self.prototypes, dim=-1).T
        weights = (cosines / _TEMPERATURE).softmax(-1)
        if not self.training:
            return weights
        return with_loss(weights, CLUSTER_WEIGHT * cluster_loss(series, weights))


def cluster_loss(series: Tensor, weights: Tensor) -> Tensor:
    """Least when similar channels of [B, C, L] share a cluster, and the others do not."""
    distances = torch.cdist(series, series).square()
    similarity = (-_SHARPNESS * distances / distances.amax((1, 2), keepdim=True).clamp(min=1e-12)).exp()
    # Without the centring, one cluster for all channels would be best.
    similarity = similarity - similarity.mean((1, 2), keepdim=True)
    return -(weights * (similarity @ weights)).sum() / similarity.numel()


class VE(nn.Module):
    """Wang et al., 2024: the softmax of a learned embedding for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(channels, EXPERTS) / EXPERTS**0.5)

    def forward(self, *_: Tensor) -> Tensor:
        return self.embedding.softmax(-1)


class Rival(nn.Module):
    """[B, L, C + T] -> [B, H, C + T]. It starts as the backbone.

    The last T columns, if any, are a calendar. Only the router sees them, and only at the first step. Their
    forecast is 0, which adds a constant to the loss.
    """

    def __init__(self, backbone: nn.Module, router: nn.Module, window: Tensor) -> None:
        """`window` is an input of the backbone's."""
        super().__init__()
        self.backbone, self.router = copy.deepcopy(backbone).eval().requires_grad_(False), router
        self.channels, self._tap = window.shape[2], Tap(self.backbone)
        reading = self._tap.read(self.backbone, window)
        self.down = nn.Linear(reading.features.shape[2], EXPERTS * RANK)
        self.up = nn.Parameter(torch.zeros(EXPERTS * RANK, reading.forecast.shape[1]))

    def forward(self, x: Tensor) -> Tensor:
        window, calendar = x[..., : self.channels], x[:, 0, self.channels :]
        reading, weights = self._tap.read(self.backbone, window), self.router(window, calendar)
        if reading.scale is not None:
            weights = weights * reading.scale[..., None]
        codes = self.down(reading.features).unflatten(-1, (EXPERTS, RANK)) * weights[..., None]
        return F.pad(reading.forecast + (codes.flatten(2) @ self.up).mT, (0, calendar.shape[1]))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self


def build_rival(name: str, backbone: nn.Module, window: Tensor, calendar: np.ndarray | None) -> Rival:
    """Only MoLE has a `calendar`: that of the training rows, [rows, T]."""
    _, lookback, channels = window.shape
    if calendar is not None:
        return Rival(
            backbone, MoLE(channels, *(torch.tensor(a).float() for a in Scaler.fit(calendar))), window
        )
    return Rival(backbone, {"CCM": CCM(lookback), "VE": VE(channels)}[name], window)
