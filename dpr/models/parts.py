"""Parts of a patch-based forecaster. The axis letters are explained in `dpr.models`."""

import torch
from torch import Tensor, nn

from dpr.checks import check_counts


class RevIN(nn.Module):
    """Reversible instance normalisation (Kim et al., 2022) of [B, C, L], along L."""

    EPS = 1e-6

    def __init__(self, num_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_channels, 1))
        self.bias = nn.Parameter(torch.zeros(num_channels, 1))

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the normalised windows, and the statistics that `restore` needs."""
        mean = x.mean(-1, keepdim=True)
        centred = x - mean
        std = (centred.square().mean(-1, keepdim=True) + self.EPS).sqrt()
        return centred / std * self.weight + self.bias, (mean, std)

    def restore(self, y: Tensor, statistics: tuple[Tensor, Tensor]) -> Tensor:
        mean, std = statistics
        return (y - self.bias) * (std / (self.weight + self.EPS**2)) + mean


class PatchEmbedding(nn.Module):
    """[B, C, L] -> [B, C, P, d]: overlapping patches, projected, plus a sinusoidal position."""

    position: Tensor

    def __init__(self, lookback: int, patch_length: int, stride: int, d_model: int) -> None:
        super().__init__()
        check_counts(patch_length=patch_length, stride=stride, d_model=d_model)
        if stride > patch_length:
            raise ValueError(f"stride is {stride}, but should be at most patch_length = {patch_length}")
        self.patch_length, self.stride = patch_length, stride
        # Repeating the last value for one stride puts the newest steps in a patch, whatever L is.
        self.padding = max(stride, patch_length - lookback)
        self.num_patches = (lookback + self.padding - patch_length) // stride + 1
        self.project = nn.Linear(patch_length, d_model)
        self.register_buffer("position", _sinusoids(self.num_patches, d_model), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        padded = torch.cat([x, x[..., -1:].expand(-1, -1, self.padding)], -1)
        patches = padded.unfold(-1, self.patch_length, self.stride).contiguous()
        return self.project(patches) + self.position


def _sinusoids(positions: int, d_model: int) -> Tensor:
    angles = torch.arange(positions)[:, None] * 10_000 ** -(torch.arange(0, d_model, 2) / d_model)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :d_model]
