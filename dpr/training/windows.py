"""Standardised rows, and the windows over them. A missing value is NaN until a window's input needs it."""

import copy
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_LARGEST = 1e15  # models square their inputs, in fp32


def varies(values: np.ndarray) -> np.ndarray:
    """Whether each channel of [rows, C] takes values that differ by more than rounding."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    return high - low > 2 * np.spacing(np.abs(high))


def window_deviation(inputs: Tensor) -> Tensor:
    """Each window's standard deviation, [B, 1, C]."""
    return (inputs - inputs.mean(1, keepdim=True)).square_().mean(1, keepdim=True).sqrt_()


class Scaler(NamedTuple):
    """Each channel's mean and standard deviation. In float64, which keeps a small signal on a huge offset."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        """Take the statistics of the values that are there. A constant's deviation is taken as 1."""
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if (np.maximum(-low, high) > 1e150).any():
            raise ValueError("the data holds values past 1e150, whose squares overflow; rescale it")
        # Summed within [0, 1], so that neither an offset nor a tiny unit costs digits.
        moving = varies(values)
        span = np.where(moving, high - low, 1.0)
        unit = (values - low) / span
        return cls(low + span * np.nanmean(unit, 0), np.where(moving, span * np.nanstd(unit, 0), 1.0))

    def standardise(self, values: np.ndarray, device: torch.device) -> Tensor:
        with np.errstate(over="ignore"):
            scaled = values - self.mean
            scaled /= self.std
        if (far := np.abs(scaled) > _LARGEST).any():
            value = values[far][0]
            raise ValueError(f"the value {value:g} is over {_LARGEST:g} deviations from its training mean")
        return torch.from_numpy(scaled.astype(np.float32, order="C")).to(device)

    def restore(self, scaled: Tensor) -> np.ndarray:
        return scaled.cpu().double().numpy() * self.std + self.mean


class _Gaps(NamedTuple):
    bridged: Tensor  # the series with its gaps interpolated
    latest: Tensor  # the row of each cell's latest known value, or -1


class Windows:
    """Every run of `lookback + horizon` rows of a [rows, C] series, as one view. Only a batch is copied.

    An input is filled from its own past alone. A gap that closes within it is bridged by a straight line,
    and one that is still open at its end holds the last value. Before a channel starts, its first value
    stands in; if that is yet to come, the input is 0 and the targets count as missing.
    """

    def __init__(self, series: Tensor, lookback: int, horizon: int) -> None:
        self.series, self.lookback, self.horizon = series, lookback, horizon
        self.view = series.unfold(0, lookback + horizon, 1).transpose(1, 2)  # [windows, L + H, C]
        self._first = 0  # the row at which the first window starts
        self._gaps = _bridge(series) if series.isnan().any() else None

    def __len__(self) -> int:
        return len(self.view)

    @property
    def has_gaps(self) -> bool:
        return self._gaps is not None

    @property
    def target_rows(self) -> range:
        """The rows of `series` that these windows forecast."""
        first = self._first + self.lookback
        return range(first, first + len(self) + self.horizon - 1)

    def count_targets(self) -> int:
        """The values that these windows forecast and can be scored on, each counted once."""
        rows = self.target_rows
        known = ~self.series[rows.start : rows.stop].isnan()
        if self._gaps is not None:  # a value counts if its channel had started in the last window to hold it
            ends = torch.arange(len(rows), device=known.device).clamp(max=len(self) - 1) + rows.start - 1
            known &= self._gaps.latest[ends] >= 0
        return int(known.count_nonzero())

    def within(self, rows: slice) -> Self:
        """The windows that lie in `rows`. Their gaps are still filled from the rows before."""
        part = copy.copy(self)
        part.view = self.view[rows.start : rows.stop - self.lookback - self.horizon + 1]
        part._first += rows.start
        return part

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each window once, as finite inputs [B, L, C] and targets [B, H, C] that may hold NaN."""
        count = len(self)
        order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
        return map(self.take, order.to(self.view.device).split(size))

    def sample(self, size: int, most: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of at most `most` windows in all, oldest first, and always the same ones."""
        return map(self.take, self.drawn(most).split(size))

    def drawn(self, most: int) -> Tensor:
        """The indices of a sample: a random one, as an even spacing could keep to one phase of a season."""
        drawn = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:most]
        return drawn.sort().values.to(self.view.device)

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs and targets of the windows at `indices`, which count from 0."""
        batch = self.view[indices]
        inputs, targets = batch[:, : self.lookback], batch[:, self.lookback :]
        if self._gaps is None:
            return inputs, targets
        bridged, latest = self._gaps
        rows = self._first + indices[:, None] + torch.arange(self.lookback, device=indices.device)  # [B, L]
        last_known = latest[rows[:, -1]].long()  # [B, C]
        started = last_known >= 0
        held = bridged.gather(0, last_known.clamp(min=0)).where(started, 0)
        # Past the last known row, the bridge leads to a value that the window has not seen yet.
        inputs = bridged[rows].where(rows[..., None] <= last_known[:, None], held[:, None])
        return inputs, targets.where(started[:, None], torch.nan)


def _bridge(series: Tensor) -> _Gaps:
    bridged = series.cpu().numpy().copy()
    known, rows = ~np.isnan(bridged), np.arange(len(series), dtype=np.int32)
    for channel in np.flatnonzero(known.any(0) & ~known.all(0)):
        there = known[:, channel]
        bridged[:, channel] = np.interp(rows, rows[there], bridged[there, channel])
    latest = np.maximum.accumulate(np.where(known, rows[:, None], -1))
    return _Gaps(torch.from_numpy(bridged).to(series.device), torch.from_numpy(latest).to(series.device))
