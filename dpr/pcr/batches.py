"""A user's batches, and what a backbone makes of them."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpr.hosts.tap import Reading, Tap

Batches = Iterable[Any] | Callable[[], Iterable[Any]]


class NotFiniteError(ValueError):
    pass


class Rows(NamedTuple):
    """One batch, in fp32 or wider. A row is one channel of one window."""

    features: Tensor  # [B, C, F]
    scale: Tensor | None  # [B, C]
    residual: Tensor  # [B, C, H]: targets - forecast, and 0 where a target is missing
    observed: Tensor | None  # [B, C, H], or None if no target is missing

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

    def __post_init__(self) -> None:
        if isinstance(self.batches, Iterator):
            raise TypeError(
                f"{self.name} is an iterator, which is empty after one pass; give a list, a DataLoader, "
                "or a function that starts again, such as `lambda: windows.batches(64)`"
            )

    def __iter__(self) -> Iterator[Rows]:
        return map(self.read, self.unread())

    def sample(self, count: int) -> list[tuple[Any, Tensor]]:
        """`count` batches drawn at random, or all if there are fewer. The backbone does not run."""
        return heapq.nsmallest(count, self.unread(), key=lambda _: torch.rand(()).item())

    def unread(self) -> Iterator[tuple[Any, Tensor]]:
        empty = True
        for batch in self.batches() if callable(self.batches) else self.batches:
            if not (isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor)):
                raise TypeError(f"each {self.name} batch should be (inputs, targets), with targets a tensor")
            if batch[1].numel():
                empty = False
                yield batch[0], batch[1]
        if empty:
            raise ValueError(f"{self.name} gave no windows; it should give them again on every pass")

    def run(self, inputs: Any) -> Reading:
        inputs = map_tensors(inputs, lambda tensor: tensor.to(self.device))
        if isinstance(inputs, Mapping):
            return self.tap.read(self.backbone, **inputs)
        return self.tap.read(self.backbone, *(inputs if isinstance(inputs, tuple) else (inputs,)))

    def read(self, batch: tuple[Any, Tensor]) -> Rows:
        reading, targets = self.run(batch[0]), batch[1].to(self.device)
        if targets.shape != reading.forecast.shape:
            raise ValueError(
                f"{self.name} targets have shape {list(targets.shape)}, "
                f"but the backbone's forecast has shape [B, H, C] = {list(reading.forecast.shape)}"
            )
        self.channels = self.channels or targets.shape[2]
        if targets.shape[2] != self.channels:
            raise ValueError(f"a {self.name} batch has {targets.shape[2]} channels, not {self.channels}")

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
                    "only targets may hold NaN, so fill the gaps in the inputs"
                )
        scale = None if reading.scale is None else reading.scale.to(dtype)
        return Rows(reading.features.to(dtype), scale, residual, observed)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a batch's inputs, with each tensor changed."""
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list):  # a DataLoader turns tuples into lists
        return tuple(map_tensors(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value
