"""A table, made ready to train on: its channels chosen and scaled, and its rows cut into windows."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpr.common.messages import argument, listed
from dpr.forecaster.baseline_models import find_season
from dpr.tables.splits import Split, can_split, covering, default_lookback, split_rows, validating_on_values
from dpr.tables.table import Table
from dpr.training.windows import Scaler, Windows, varies

_ENOUGH = 20  # values to take a channel's scale from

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
class Dataset:
    name: str | None  # of the file, by which a protocol knows a benchmark
    table: Table
    channels: Channels
    season: int | None
    values: np.ndarray  # [rows, C]
    series: Tensor  # the same, standardised
    split: Split
    training: Windows
    validation: Windows
    test: Windows
    facts: dict[str, Any]  # what was read, filled and left out
    short: bool  # too short to learn from: the windows have a look-back of 1, and a horizon that fits


def prepare(
    table: Table,
    horizon: int,
    lookback: int | None,
    protocol: str | None,
    name: str | None,
    device: torch.device,
    channels: Channels | None = None,
    members: Collection[str] = (),
) -> Dataset:
    """Cut `table` up. No choice depends on its test rows. `channels` are a fitted run's, to be kept.

    For the `members` of a mixture every series is kept, and the look-back covers a season if it can.
    """
    rows = len(table.values)
    check_size(channels=len(table.names), horizon=horizon)
    adapts = bool(members) and not lookback and not protocol
    if short := adapts and list(members) != ["ridge"] and not can_split(rows, horizon):
        lookback, horizon = 1, max(1, min(horizon, rows // 4))

    def cut(season: int | None) -> tuple[int, Split]:
        length = lookback or default_lookback(rows, horizon, protocol, name, season)
        if adapts and season and not short:
            hourly = table.step in ("1 hour", "30 minutes")
            length = covering(length, [season, 7 * season * hourly], rows, horizon)
        return length, split_rows(rows, length, horizon, protocol, name)

    seen = table.values[: cut(None)[1].validation.stop]
    season = table.season if table.season and (members or table.season <= len(seen)) else find_season(seen)
    length, split = cut(season)
    split = validating_on_values(split, table.values, length, horizon) if members and not protocol else split
    channels = channels or _choose_channels(table, split, bool(members))
    kept = set(channels.names)
    chosen = [label in kept for label in table.names]
    values = table.values if all(chosen) else table.values[:, chosen]

    series = channels.scaler.standardise(values, device)
    every = learnable = Windows(series, length, horizon)
    if members and (young := _young(values, split)).any() and not young.all():
        # Their scale comes from the test rows too, so nothing may be learned or chosen on them.
        learnable = Windows(
            series.masked_fill(torch.from_numpy(young).to(device), torch.nan), length, horizon
        )
    parts = learnable.within(split.train), learnable.within(split.validation), every.within(split.test)
    for part, windows in zip(("training", "validation", "test"), parts, strict=True):
        check_targets(windows, f"the {part} rows")
    before_test = split.validation.stop
    facts = _describe(table, values, channels, split, length, bool(members)) | {
        "season": season,
        "rows_before_test": before_test,
        "checksums": [checksum(series[:before_test]), checksum(series[before_test:])],
    }
    return Dataset(name, table, channels, season, values, series, split, *parts, facts, short)


def checksum(rows: Tensor) -> str:
    """By which a run knows its standardised rows again."""
    return hashlib.sha256(rows.cpu().contiguous().numpy().data).hexdigest()


def check_targets(windows: Windows, where: str) -> None:
    if windows.has_gaps and all(targets.isnan().all() for _, targets in windows.batches(16)):
        raise ValueError(f"{where} hold no value to forecast: all are missing")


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


def _describe(
    table: Table, values: np.ndarray, channels: Channels, split: Split, lookback: int, mixture: bool
) -> dict[str, Any]:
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

    def named(chosen: np.ndarray) -> list[str]:
        return list(compress(channels.names, chosen))

    kept = set(channels.names)
    left_out = [name for name in table.names if name not in kept]
    remarks = {
        f"Left out, with fewer than {_enough(split)} values before the test rows": left_out,
        "Constant before the test rows, so forecast as the last value": named(channels.constant),
        "Constant or nearly empty in the training rows, so scaled by the validation rows too": named(
            ~_trainable(values, split) & ~channels.constant
        ),
    }
    remarks = ({} if mixture else remarks) | {
        "Late to start, and scored only from then on": named(missing[:lookback].all(0)),
        "Without a value to score in the test rows": named(missing[split.test][lookback:].all(0)),
    }
    notes += [f"{remark}: {listed(names)}." for remark, names in remarks.items() if names]
    return {
        "rows": len(values),
        "channels": len(channels.names),
        "step": table.step,
        "missing": int(gaps.sum()),
        "left_out": left_out,
        "notes": notes,
    }
