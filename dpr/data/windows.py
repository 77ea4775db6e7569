"""Standardised rows, and the windows over them."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_LARGEST = 1e15  # models square their inputs, in fp32


class Scaler(NamedTuple):
    """Each channel's mean and standard deviation. In float64, which keeps a small signal on a huge offset."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        if np.abs(values).max() > 1e150:
            raise ValueError("the data holds values past 1e150, whose squares overflow; rescale it")
        std = values.std(axis=0)
        # A constant's computed deviation is rounding error, and not always zero.
        return cls(values.mean(axis=0), np.where((np.ptp(values, axis=0) == 0) | (std == 0), 1.0, std))

    def standardise(self, values: np.ndarray, device: torch.device) -> Tensor:
        scaled = (values - self.mean) / self.std
        if np.abs(scaled).max() > _LARGEST:
            value = values.flat[np.abs(scaled).argmax()]
            raise ValueError(f"the value {value:g} is over {_LARGEST:g} deviations from its training mean")
        return torch.from_numpy(scaled).to(device, torch.float32)

    def restore(self, scaled: Tensor) -> np.ndarray:
        return scaled.cpu().double().numpy() * self.std + self.mean


class Windows:
    """Every run of `lookback + horizon` rows of a [rows, C] series, as one view. Only a batch is copied."""

    def __init__(self, series: Tensor, lookback: int, horizon: int) -> None:
        self.lookback = lookback
        self.view = series.unfold(0, lookback + horizon, 1).transpose(1, 2)  # [windows, L + H, C]

    def __len__(self) -> int:
        return len(self.view)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each window once, as inputs [B, L, C] and targets [B, H, C]."""
        count = len(self)
        order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
        for indices in order.to(self.view.device).split(size):
            batch = self.view[indices]
            yield batch[:, : self.lookback], batch[:, self.lookback :]
