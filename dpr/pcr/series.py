"""Names of channels, and which of them each row of a univariate backbone's batch is."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpr.common.messages import listed

Series = str | int | Iterable[Any]  # one name for all the rows, or a name for each


def channel_names(channels: Iterable[object]) -> tuple[str, ...]:
    if isinstance(channels, str):
        raise TypeError(f"channels is {channels!r}, but should be a list of names")
    names = tuple(series_names(list(channels)))
    if not names:
        raise ValueError("channels is empty")
    if len(set(names)) < len(names):
        raise ValueError(f"channels has {Counter(names).most_common(1)[0][0]!r} more than once")
    return names


def series_names(series: Any) -> list[str]:
    """A number is a name like any other, whether it comes in a list, an array or a tensor."""
    series = series.tolist() if hasattr(series, "tolist") else series
    lone = isinstance(series, str) or not isinstance(series, Iterable)
    return [str(name.item() if isinstance(name, Tensor) else name) for name in ([series] if lone else series)]


def positions_of(names: Sequence[str], channels: Sequence[str]) -> tuple[Tensor, list[str]]:
    """Each name's position among the channels, or -1 if it has none; and the names that have none."""
    positions = {name: index for index, name in enumerate(channels)}
    unknown = [name for name in dict.fromkeys(names) if name not in positions]
    return torch.tensor([positions.get(name, -1) for name in names], dtype=torch.long, device="cpu"), unknown


def index_of_series(series: Series, channels: Sequence[str], reasons: list[str]) -> Tensor:
    """As `positions_of`, but unknown names are added to the `reasons` for leaving rows uncorrected."""
    index, unknown = positions_of(series_names(series), channels)
    if unknown:
        reasons.append(f"the fit has not seen series {listed(unknown)}; call `add_channels` for new series")
    return index


def check_rows(names: int, rows: int, channels: int) -> None:
    if channels != 1:
        raise ValueError(f"series are for a backbone that forecasts one channel, but this one has {channels}")
    if names != 1 and names != rows:  # Dynamo would not find a number `in` a tuple that holds a dynamic size
        raise ValueError(
            f"the batch has {rows} rows, but {names} series are named; name one, or one a row. "
            "`for_series` cannot serve a library call that splits the series into batches, or that makes "
            "several windows of each, such as a cross-validation"
        )
