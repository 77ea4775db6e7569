"""A user's batches, and what a backbone makes of them."""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpr.hosts.tap import Reading, Tap
from dpr.pcr.series import channel_names, check_rows, positions_of, series_names

Batches = Iterable[Any] | Callable[[], Iterable[Any]]


class NotFiniteError(ValueError):
    pass


class Batch(NamedTuple):
    inputs: Any
    targets: Tensor
    series: Tensor | None  # [B]: each row's channel, for a univariate backbone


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
    conditions: Tensor | None = None  # [B, C, 3], as in a `Reading`
    series: Tensor | None = None  # [C]: each named row's channel
    num_series: int = 0

    @property
    def channels(self) -> int:
        return self.num_series or self.residual.shape[1]

    def of_rows(self, values: Tensor) -> Tensor:
        """[channels] -> [B, C]: the value of each row's channel."""
        return (values if self.series is None else values[self.series]).expand(self.residual.shape[:2])

    def by_channel(self, values: Tensor) -> Tensor:
        """[C, ...] -> [channels, ...], summed over the rows of each series."""
        if self.series is None:
            return values
        return values.new_zeros(self.num_series, *values.shape[1:]).index_add_(0, self.series, values)

    def changed(self, change: Callable[[Tensor], Tensor], series: Tensor | None) -> "Rows":
        """With `change` made to each tensor [B, C, ...]."""
        features, residual = change(self.features), change(self.residual)
        scale, observed, conditions = (
            None if each is None else change(each) for each in (self.scale, self.observed, self.conditions)
        )
        quantiles = self.quantiles and self.quantiles._replace(errors=change(self.quantiles.errors))
        return Rows(features, scale, residual, observed, quantiles, conditions, series, self.num_series)

    def times(self, factors: Tensor) -> "Rows":
        """With each row's error, and any correction of it, multiplied by its factor [B, C]."""
        scale = factors if self.scale is None else self.scale * factors
        return self._replace(scale=scale, residual=self.residual * factors[..., None])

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


@dataclass(frozen=True)
class Source:
    """Batches of (inputs, targets) that can be gone through again and again, as a backbone's `Rows`."""

    name: str
    batches: Batches
    backbone: nn.Module
    tap: Tap
    device: torch.device
    channels: tuple[str, ...]
    named_rows: bool  # whether the batches say which channel each row is

    @classmethod
    def of(
        cls,
        name: str,
        batches: Batches,
        backbone: nn.Module,
        tap: Tap,
        device: torch.device,
        channels: tuple[str, ...] | None,
    ) -> Self:
        """Find out from the batches whether they name their rows, and the channels if none are given."""
        _, targets, *series = next(_checked(name, batches))
        if channels is None and series:
            names = (series_names(each) for batch in _checked(name, batches) for each in batch[2:])
            channels = tuple(dict.fromkeys(itertools.chain.from_iterable(names)))
        channels = channels or channel_names(range(targets.shape[2] if targets.dim() == 3 else 1))
        return cls(name, batches, backbone, tap, device, channels, bool(series))

    def __iter__(self) -> Iterator[Rows]:
        return map(self.read, self.unread())

    def parts(self, *borders: float) -> Iterator[tuple[int, Rows]]:
        """Cut each channel's windows at these shares of their number, and yield the rows with their part's.

        With borders 0, 0.5 and 1, the earlier half comes with 0 and the later half with 1.
        """
        totals = Counter(channel for batch in self.unread() for channel in _channels_of(batch))
        seen: Counter[int] = Counter()
        for batch in self.unread():
            numbers = []
            for channel in _channels_of(batch):
                seen[channel] += 1
                numbers.append(bisect.bisect_left(borders, seen[channel] / totals[channel]) - 1)
            if wanted := sorted(set(numbers).intersection(range(len(borders) - 1))):
                rows = self.read(batch)
                for number in wanted:
                    kept = torch.tensor(numbers, device=self.device) == number
                    yield number, rows if kept.all() else _part(rows, kept)

    def sample(self, count: int) -> list[Batch]:
        """`count` batches drawn at random, or all if there are fewer. The backbone does not run."""
        return heapq.nsmallest(count, self.unread(), key=lambda _: torch.rand(()).item())

    def unread(self) -> Iterator[Batch]:
        for inputs, targets, *series in _checked(self.name, self.batches):
            if bool(series) != self.named_rows:
                form = "(inputs, targets, series)" if self.named_rows else "(inputs, targets)"
                raise ValueError(
                    f"either every batch or none should name its series, so a {self.name} batch should be "
                    f"{form}, as the fit's first was"
                )
            yield Batch(inputs, targets, self._positions(series[0], len(targets)) if series else None)

    def run(self, inputs: Any) -> Reading:
        inputs = map_tensors(inputs, lambda tensor: tensor.to(self.device))
        if isinstance(inputs, Mapping):
            return self.tap.read(self.backbone, **inputs)
        return self.tap.read(self.backbone, *(inputs if isinstance(inputs, tuple) else (inputs,)))

    def read(self, batch: Batch) -> Rows:
        reading = self.run(batch.inputs)
        rows = self._rows(reading, self._targets(batch.targets.to(self.device), reading.forecast))
        if batch.series is not None:
            check_rows(len(batch.series), len(batch.targets), rows.channels)
            rows = rows._replace(num_series=len(self.channels))
            return rows.changed(lambda tensor: tensor.transpose(0, 1), batch.series.to(self.device))
        if rows.channels != len(self.channels):
            problem = f"a {self.name} batch has {rows.channels} channels, not {len(self.channels)}"
            advice = "; give (inputs, targets, series) to say which series each row is"
            raise ValueError(problem + advice if rows.channels == 1 else problem)
        return rows

    def _rows(self, reading: Reading, targets: Tensor) -> Rows:
        dtype = torch.promote_types(reading.features.dtype, torch.float32)
        # The first operand sets the result's layout, so this is the only transposing pass.
        residual = (-reading.forecast.mT.to(dtype)).contiguous().add_(targets.mT)
        observed = scale = quantiles = conditions = None
        if not residual.sum().isfinite():
            observed = ~targets.mT.isnan().contiguous()
            residual = residual.where(observed, 0)
            if not (residual.isfinite().all() and reading.forecast.isfinite().all()):
                raise NotFiniteError(
                    f"a {self.name} batch has an infinite target, or a forecast that is not finite; "
                    "if the backbone does not take NaN, fill the gaps in the inputs"
                )
        if reading.scale is not None:
            scale = reading.scale.to(dtype)
        if reading.quantiles is not None:
            errors = (targets[:, None] - reading.quantiles.to(dtype)).permute(0, 3, 1, 2).to(dtype)
            errors = errors if observed is None else errors.where(observed[:, :, None], 0)
            quantiles = Quantiles(errors, errors.new_tensor(reading.levels))
        if reading.conditions is not None:
            conditions = reading.conditions.expand(*residual.shape[:2], -1)
        return Rows(reading.features.to(dtype), scale, residual, observed, quantiles, conditions)

    def _positions(self, series: Any, rows: int) -> Tensor:
        positions, unknown = positions_of(series_names(series), self.channels)
        check_rows(len(positions), rows, 1)
        if unknown:
            raise ValueError(
                f"a {self.name} batch has series {unknown[0]!r}, which is not a channel of the fit"
            )
        return positions.expand(rows)

    def _targets(self, given: Tensor, forecast: Tensor) -> Tensor:
        """[B, H, C]. One channel needs no axis, and a univariate model takes a shorter horizon."""
        targets = given[..., None] if given.dim() == 2 else given
        if self.tap.univariate and targets.dim() == 3 and targets.shape[1] < forecast.shape[1]:
            targets = F.pad(targets.float(), (0, 0, 0, forecast.shape[1] - targets.shape[1]), value=torch.nan)
        if targets.shape != forecast.shape:
            raise ValueError(
                f"{self.name} targets have shape {list(given.shape)}, "
                f"but the backbone's forecast has shape [B, H, C] = {list(forecast.shape)}"
            )
        return targets


def _checked(name: str, batches: Batches) -> Iterator[Sequence[Any]]:
    """One pass over the batches that have any window, as they were given."""
    if isinstance(batches, Iterator):
        raise TypeError(
            f"{name} is an iterator, which is empty after one pass; give a list, a DataLoader, "
            "or a function that starts again, such as `lambda: windows.batches(64)`"
        )
    empty = True
    for batch in batches() if callable(batches) else batches:
        if not (isinstance(batch, tuple | list) and len(batch) in (2, 3) and isinstance(batch[1], Tensor)):
            raise TypeError(
                f"each {name} batch should be (inputs, targets), with targets a tensor, or for a "
                "univariate backbone (inputs, targets, series)"
            )
        if not isinstance(batch[0], Tensor | tuple | list | Mapping):
            raise TypeError(
                f"a {name} batch's inputs are a {type(batch[0]).__name__}, but should be a tensor, a tuple "
                "of arguments or a dict of keyword arguments"
            )
        if batch[1].numel():
            empty = False
            yield batch
    if empty:
        raise ValueError(f"{name} gave no windows; it should give them again on every pass")


def _channels_of(batch: Batch) -> list[int]:
    """One for each row. Whole windows hold every channel, so they all count as the first one's."""
    return [0] * len(batch.targets) if batch.series is None else batch.series.tolist()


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
