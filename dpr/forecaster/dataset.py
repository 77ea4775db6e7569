"""A table, made ready to train on: its channels chosen and scaled, and its rows cut into windows."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dpr.common.messages import argument, counted, listed
from dpr.forecaster.baseline_models import find_season
from dpr.forecaster.local_clock import table_clock
from dpr.tables.splits import Split, can_split, covering, default_lookback, split_rows, validating_on_values
from dpr.tables.table import Table
from dpr.training.windows import Scaler, Windows, varies

LONE_NETWORK = "network"  # the only member of a run of a named network, or of a user's module
_ENOUGH = 20  # values to take a channel's scale from
_FEWEST_ROWS = 4  # one to look back on, and one to forecast in each part

# Each bounds the memory of one thing: the longest window, the model's head, and a forecast.
_LIMITS = {
    "lookback": 5_000,
    "horizon": 10_000,
    "lookback x horizon": 10_000_000,
    "channels x horizon": 10_000_000,
}


def check_size(**sizes: int) -> None:
    """Raise if any of lookback, horizon and channels, or a product of them, is past its limit."""
    for name, limit in _LIMITS.items():
        factors = [int(sizes.get(factor, 1)) for factor in name.split(" x ")]
        if np.prod(factors, dtype=float) > limit:
            product = " x ".join(f"{n:,}" for n in factors)
            raise ValueError(f"{argument(name)} is {product}, but the limit is {limit:,}")


class Channels(NamedTuple):
    """What a run knows about its channels."""

    names: list[str]
    scaler: Scaler
    constant: np.ndarray  # [C]: never changed before the test rows, so has no scale


@dataclass(frozen=True)
class Task:
    """What is to be forecast, by which members, and how a table is split for it."""

    horizon: int
    lookback: int | None  # None until a table has decided it
    members: tuple[str, ...]
    protocol: str | None
    name: str | None  # of the file, by which a protocol knows a benchmark
    device: torch.device

    @property
    def lone_network(self) -> bool:
        """Such a network may mix its series, and no other member can stand in for it."""
        return self.members == (LONE_NETWORK,)


@dataclass(frozen=True)
class Panel:
    """The series that members forecast."""

    names: list[str]
    values: np.ndarray  # [rows, C], in their own units
    scaler: Scaler
    season: int | None
    places: np.ndarray  # [C]: each one's position among the run's series, or -1 if it is none of them
    unsteady: np.ndarray  # [C]: constant, barely begun or just after a level shift, so the past misleads
    week: int | None  # as in `Table`
    clock: np.ndarray | None  # as in `local_clock`; it covers the rows to forecast too

    @property
    def cycles(self) -> list[int]:
        """The lengths of the season and the week, as far as there are any."""
        return [cycle for cycle in (self.season, self.week) if cycle]

    @classmethod
    def of(cls, table: Table, values: np.ndarray, channels: Channels, season: int | None) -> Self:
        """For the `values` of `table` that are the run's own series, in order."""
        names, scaler, constant = channels
        places, clock = np.arange(len(names)), table_clock(table, names)
        return cls(names, values, scaler, season, places, constant, table.week, clock)


@dataclass(frozen=True)
class Dataset:
    task: Task  # with its look-back
    table: Table
    channels: Channels
    season: int | None
    values: np.ndarray  # [rows, C]
    series: Tensor  # the same, standardised
    split: Split
    training: Windows
    validation: Windows
    test: Windows
    short: bool  # too short to learn from. Its windows may have a look-back of 1, and a shorter horizon

    @property
    def panel(self) -> Panel:
        return Panel.of(self.table, self.values, self.channels, self.season)

    @property
    def left_out(self) -> list[str]:
        kept = set(self.channels.names)
        return [name for name in self.table.names if name not in kept]

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What was read, filled and left out."""
        return _describe(self)


def prepare(table: Table, task: Task, channels: Channels | None = None) -> Dataset:
    """Cut `table` up. No choice depends on its test rows. `channels` are a fitted run's, to be kept."""
    rows, keep_all = len(table.values), not task.lone_network
    check_size(channels=len(table.names), horizon=task.horizon)
    can_do_without_learning = keep_all and task.members != ("ridge",)
    short = can_do_without_learning and _adapts(task) and not can_split(rows, task.horizon)
    if short and rows < _FEWEST_ROWS:
        raise ValueError(f"the data has {counted(rows, 'row')}, but a fit needs at least {_FEWEST_ROWS}")
    sizes = replace(task, lookback=1, horizon=min(task.horizon, rows // _FEWEST_ROWS)) if short else task

    seen = table.values[: _cut(table, sizes, None)[1].validation.stop]
    season = table.season if table.season and (keep_all or table.season <= len(seen)) else find_season(seen)
    lookback, split = _cut(table, sizes, season)
    if keep_all and not task.protocol:
        established = ~_young(table.values, split)
        chosen_on = table.values[:, established] if established.any() else table.values
        split = validating_on_values(split, chosen_on, lookback, sizes.horizon)
    channels = channels or _choose_channels(table, split, keep_all)
    kept = set(channels.names)
    chosen = [label in kept for label in table.names]
    values = table.values if all(chosen) else table.values[:, chosen]

    series = channels.scaler.standardise(values, task.device)
    every = learnable = Windows(series, lookback, sizes.horizon)
    if keep_all and (young := _young(values, split)).any():
        # Their scale comes from the test rows too, so nothing is learned or chosen on them if others will do.
        masked = series.masked_fill(torch.from_numpy(young).to(task.device), torch.nan)
        others = Windows(masked, lookback, sizes.horizon)
        if _has_targets(others.within(split.train)) and _has_targets(others.within(split.validation)):
            learnable = others
        else:
            short = can_do_without_learning
    parts = learnable.within(split.train), learnable.within(split.validation), every.within(split.test)
    for part, windows in zip(("training", "validation", "test"), parts, strict=True):
        check_targets(windows, f"the {part} rows")
    task = replace(task, lookback=lookback)
    return Dataset(task, table, channels, season, values, series, split, *parts, short)


def _adapts(task: Task) -> bool:
    """Whether the look-back is ours to choose for a mixture."""
    return not (task.lone_network or task.lookback or task.protocol)


def _cut(table: Table, task: Task, season: int | None) -> tuple[int, Split]:
    """The look-back and the split. A mixture's look-back covers a season if it can."""
    rows = len(table.values)
    lookback = task.lookback or default_lookback(rows, task.horizon, task.protocol, task.name, season)
    if season and _adapts(task):
        cycles = [season, 7 * season] if table.step in ("1 hour", "30 minutes") else [season]
        lookback = covering(lookback, cycles, rows, task.horizon)
    return lookback, split_rows(rows, lookback, task.horizon, task.protocol, task.name)


def check_targets(windows: Windows, where: str) -> None:
    if not _has_targets(windows):
        raise ValueError(f"{where} hold no value to forecast: all are missing")


def _has_targets(windows: Windows) -> bool:
    return not windows.has_gaps or not all(targets.isnan().all() for _, targets in windows.batches(16))


def _choose_channels(table: Table, split: Split, keep_all: bool) -> Channels:
    """Scale by the training rows, or by the validation rows too where those say too little.

    To `keep_all`, a young series is scaled by all of its values.
    """
    training, seen = table.values[split.train], table.values[: split.validation.stop]
    enough = _enough(split)
    kept = (_count(seen) >= enough) | keep_all
    if not kept.any():
        raise ValueError(f"no column has {enough} values in the {len(seen):,} rows before the test rows")
    usual, young = _trainable(table.values, split), keep_all & _young(table.values, split)
    statistics = np.empty((2, len(kept)))
    for chosen, rows in ((usual, training), (kept & ~usual & ~young, seen), (young, table.values)):
        statistics[:, chosen] = Scaler.fit(rows[:, chosen])
    constant = ~varies(table.values if keep_all else seen)
    return Channels(list(compress(table.names, kept)), Scaler(*statistics[:, kept]), constant[kept])


def _trainable(values: np.ndarray, split: Split) -> np.ndarray:
    return (_count(values[split.train]) >= _enough(split)) & varies(values[split.train])


def _young(values: np.ndarray, split: Split) -> np.ndarray:
    """The series that have hardly begun to vary before the test rows."""
    seen = values[: split.validation.stop]
    return ~_trainable(values, split) & ((_count(seen) < _ENOUGH // 2) | ~varies(seen))


def _enough(split: Split) -> int:
    return max(1, min(_ENOUGH, split.train.stop // 2))


def _count(values: np.ndarray) -> np.ndarray:
    return len(values) - np.isnan(values).sum(0)


def _describe(data: Dataset) -> dict[str, Any]:
    table, values, channels, split = data.table, data.values, data.channels, data.split
    lookback = data.training.lookback
    missing = np.isnan(values)
    gaps, notes = missing.sum(0), list(map(str, table.notes))
    cells = np.full(len(gaps), len(values))
    if table.times is None and gaps.any():  # what pads a long table's shorter series is not missing
        cells = np.array([len(table.series(name)) for name in channels.names])
        gaps -= len(values) - cells
    if gaps.any():
        worst = int(gaps.argmax())
        most = f"; most in {channels.names[worst]!r}, {gaps[worst]:,}" if len(gaps) > 1 else ""
        notes.append(
            f"Missing values: {gaps.sum():,} ({100 * gaps.sum() / cells.sum():.3g}%{most}). "
            "They are filled in the inputs, and count in neither the loss nor the scores."
        )

    late = missing[:lookback].all(0) & (cells == len(values))

    def named(chosen: np.ndarray) -> list[str]:
        return list(compress(channels.names, chosen))

    remarks = {}
    if data.task.lone_network:
        sparse = named(~_trainable(values, split) & ~channels.constant)
        remarks = {
            f"Left out, with fewer than {_enough(split)} values before the test rows": data.left_out,
            "Constant before the test rows, so forecast as the last value": named(channels.constant),
            "Constant or nearly empty in the training rows, so scaled by the validation rows too": sparse,
        }
    remarks |= {
        "Late to start, and scored only from then on": named(late),
        "Without a value to score in the test rows": named(missing[split.test][lookback:].all(0)),
    }
    notes += [f"{remark}: {listed(names)}." for remark, names in remarks.items() if names]
    return {
        "rows": len(values),
        "channels": len(channels.names),
        "step": table.step,
        "missing": int(gaps.sum()),
        "left_out": data.left_out,
        "notes": notes,
        "season": data.season,
        "week": table.week,
        "rows_before_test": split.validation.stop,
    }
