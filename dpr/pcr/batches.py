"""A user's batches, and what a backbone makes of them."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpr.hosts.tap import Tap
from dpr.pcr.series import check_rows, positions_of, series_names
from dpr.pcr.taps import ChronosTap, QuantileReading

Batches = Iterable[Any] | Callable[[], Iterable[Any]]


class NotFiniteError(ValueError):
    pass


class Batch(NamedTuple):
    inputs: Any
    targets: Tensor
    series: list[str] | None  # of each row, for a univariate backbone


class Quantiles(NamedTuple):
    errors: Tensor  # [B, C, Q, H]: targets - quantiles, and 0 where a target is missing
    levels: Tensor  # [Q]


class Rows(NamedTuple):
    """One batch, in fp32 or wider. A row is one channel of one window.

    Where the caller names each row's series, B is 1 and the rows lie along C, in any order and with repeats.
    """

    features: Tensor  # [B, C, F]
    scale: Tensor | None  # [B, C]
    residual: Tensor  # [B, C, H]: targets - forecast, and 0 where a target is missing
    observed: Tensor | None  # [B, C, H], or None if no target is missing
    quantiles: Quantiles | None = None
    series: Tensor | None = None  # [C]: each named row's channel
    num_series: int = 0

    @property
    def channels(self) -> int:
        return self.num_series or self.residual.shape[1]

    def by_channel(self, values: Tensor) -> Tensor:
        """[C, ...] -> [channels, ...], summed over the rows of each series."""
        if self.series is None:
            return values
        return values.new_zeros(self.num_series, *values.shape[1:]).index_add_(0, self.series, values)

    def changed(self, change: Callable[[Tensor], Tensor], series: Tensor | None) -> "Rows":
        """With `change` made to each tensor [B, C, ...]."""
        features, residual = change(self.features), change(self.residual)
        scale, observed = (None if each is None else change(each) for each in (self.scale, self.observed))
        quantiles = self.quantiles and self.quantiles._replace(errors=change(self.quantiles.errors))
        return Rows(features, scale, residual, observed, quantiles, series, self.num_series)

    def masked(self, values: Tensor) -> Tensor:
        return values if self.observed is None else values * self.observed

    def scaled(self, values: Tensor) -> Tensor:
        """[B, C, n], times each row's scale."""
        return values if self.scale is None else values * self.scale[..., None]

    def counts(self) -> Tensor:
        """[B, C]: 1 for a row that has a target."""
        if self.observed is None:
            return self.residual.new_ones(self.residual.shape[:2])
        return self.observed.any(-1).to(self.residual.dtype)


@dataclass
class Source:
    """Batches of (inputs, targets) that can be gone through again and again, as a backbone's `Rows`."""

    name: str
    batches: Batches
    backbone: nn.Module
    tap: Tap
    device: torch.device
    channels: int | None  # if not given, the first batch's
    names: tuple[str, ...] | None  # of the channels
    by_row: bool | None = None  # whether the batches name their series; if not given, as the first does

    def __post_init__(self) -> None:
        if isinstance(self.batches, Iterator):
            raise TypeError(
                f"{self.name} is an iterator, which is empty after one pass; give a list, a DataLoader, "
                "or a function that starts again, such as `lambda: windows.batches(64)`"
            )

    def __iter__(self) -> Iterator[Rows]:
        return map(self.read, self.unread())

    def find_series(self) -> None:
        """Learn the channels' names from the batches, if they name their series."""
        if self.names is None and next(self.unread()).series:
            self.names = tuple(dict.fromkeys(name for batch in self.unread() for name in batch.series or ()))
            self.channels = len(self.names)

    def halves(self) -> Iterator[tuple[int, Rows]]:
        """Yield the batches in parts: 0 with the first half of each channel's windows, 1 with the rest."""
        totals: Counter[str] = Counter()
        for batch in self.unread():
            totals.update(batch.series or {"": len(batch.targets)})
        seen: Counter[str] = Counter()
        for batch in self.unread():
            rows, later = self.read(batch), []
            for name in batch.series or [""] * len(batch.targets):
                seen[name] += 1
                later.append(int(2 * seen[name] > totals[name]))
            for half in sorted(set(later)):
                kept = torch.tensor(later, device=self.device) == half
                yield half, rows if kept.all() else _part(rows, kept)

    def sample(self, count: int) -> list[Batch]:
        """`count` batches drawn at random, or all if there are fewer. The backbone does not run."""
        return heapq.nsmallest(count, self.unread(), key=lambda _: torch.rand(()).item())

    def unread(self) -> Iterator[Batch]:
        empty = True
        for batch in self.batches() if callable(self.batches) else self.batches:
            if not (
                isinstance(batch, tuple | list) and len(batch) in (2, 3) and isinstance(batch[1], Tensor)
            ):
                raise TypeError(
                    f"each {self.name} batch should be (inputs, targets), with targets a tensor, or for a "
                    "univariate backbone (inputs, targets, series)"
                )
            if self.by_row not in (None, len(batch) == 3):
                raise ValueError(
                    f"either every batch or none should name its series, but a {self.name} one differs"
                )
            self.by_row, series = len(batch) == 3, None
            if self.by_row:
                series = series_names(batch[2])
                check_rows(len(series), len(batch[1]), 1)
                series = series * len(batch[1]) if len(series) == 1 else series
            if batch[1].numel():
                empty = False
                yield Batch(batch[0], batch[1], series)
        if empty:
            raise ValueError(f"{self.name} gave no windows; it should give them again on every pass")

    def run(self, inputs: Any) -> Any:
        inputs = map_tensors(inputs, lambda tensor: tensor.to(self.device))
        if isinstance(inputs, Mapping):
            return self.tap.read(self.backbone, **inputs)
        return self.tap.read(self.backbone, *(inputs if isinstance(inputs, tuple) else (inputs,)))

    def read(self, batch: Batch) -> Rows:
        reading = self.run(batch.inputs)
        targets = self._targets(batch.targets.to(self.device), reading.forecast)
        dtype = torch.promote_types(reading.features.dtype, torch.float32)
        # The first operand sets the result's layout, so this is the only transposing pass.
        residual = (-reading.forecast.mT.to(dtype)).contiguous().add_(targets.mT)
        observed = None
        if not residual.sum().isfinite():
            observed = ~targets.mT.isnan().contiguous()
            residual = residual.where(observed, 0)
            if not (residual.isfinite().all() and reading.forecast.isfinite().all()):
                raise NotFiniteError(
                    f"a {self.name} batch has an infinite target, or a forecast that is not finite; "
                    "if the backbone does not take NaN, fill the gaps in the inputs"
                )
        scale = None if reading.scale is None else reading.scale.to(dtype)
        quantiles = None
        if isinstance(reading, QuantileReading):
            errors = (targets[:, None] - reading.quantiles.to(dtype)).permute(0, 3, 1, 2).to(dtype)
            errors = errors if observed is None else errors.where(observed[:, :, None], 0)
            quantiles = Quantiles(errors, errors.new_tensor(reading.levels))
        rows = Rows(reading.features.to(dtype), scale, residual, observed, quantiles)

        if batch.series is not None:
            assert self.names is not None
            check_rows(len(batch.series), len(targets), targets.shape[2])
            if unknown := set(batch.series).difference(self.names):
                raise ValueError(
                    f"a {self.name} batch has series {min(unknown)!r}, which is not a channel of the fit"
                )
            series = positions_of(batch.series, self.names, self.device)
            return rows._replace(num_series=len(self.names)).changed(lambda t: t.transpose(0, 1), series)
        self.channels = self.channels or rows.channels
        if rows.channels != self.channels:
            advice = (
                "; give (inputs, targets, series) to say which series each row is"
                if rows.channels == 1
                else ""
            )
            raise ValueError(f"a {self.name} batch has {rows.channels} channels, not {self.channels}{advice}")
        return rows

    def _targets(self, given: Tensor, forecast: Tensor) -> Tensor:
        """[B, H, C]. One channel needs no axis, and Chronos, whose horizon is fixed, takes a shorter one."""
        targets = given[..., None] if given.dim() == 2 else given
        if isinstance(self.tap, ChronosTap) and targets.dim() == 3 and targets.shape[1] < forecast.shape[1]:
            targets = F.pad(targets.float(), (0, 0, 0, forecast.shape[1] - targets.shape[1]), value=torch.nan)
        if targets.shape != forecast.shape:
            raise ValueError(
                f"{self.name} targets have shape {list(given.shape)}, "
                f"but the backbone's forecast has shape [B, H, C] = {list(forecast.shape)}"
            )
        return targets


def _part(rows: Rows, kept: Tensor) -> Rows:
    if rows.series is None:
        return rows.changed(lambda tensor: tensor[kept], None)
    return rows.changed(lambda tensor: tensor[:, kept], rows.series[kept])


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a batch's inputs, with each tensor changed."""
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list):  # a DataLoader turns tuples into lists
        return tuple(map_tensors(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value
