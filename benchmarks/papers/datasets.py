"""Read a data set from a folder, or download it there."""

import hashlib
import os
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.papers.sources import GALAXIES, SOURCES, TOY, Source
from dpr.pcr import galaxy_dataset
from dpr.tables.read_options import ReadOptions
from dpr.tables.table import as_table

_MOST_BYTES = 100 << 20  # ten times the largest download


def load(name: str, folder: Path, download: bool = False, seed: int = 0) -> pd.DataFrame:
    """The rows that the papers use, as they stand, indexed by their times if they have any.

    `seed` picks a realisation of GalaxyTS.
    """
    source = SOURCES[name]
    if name == TOY:
        return _toy(source)
    if name in GALAXIES:
        series = galaxy_dataset.generate(GALAXIES[name], source.channels, source.rows, seed)
        return pd.DataFrame(series).add_prefix("channel ")
    path = _find(name, folder, download)
    if path.suffix == ".npz":  # [steps, sensors, measures]; the first measure is the flow
        with np.load(path) as archive:
            frame = pd.DataFrame(archive["data"][:, :, 0]).add_prefix("sensor ")
    else:
        table = as_table(path, options=ReadOptions(header=source.header), as_they_stand=True)
        frame = pd.DataFrame(table.values, table.times, table.names)
    if len(frame) < source.rows or frame.shape[1] != source.channels:
        raise ValueError(f"{path} has {len(frame):,} rows of {frame.shape[1]} channels. {_wanted(name)}")
    return frame.iloc[: source.rows]


def _find(name: str, folder: Path, download: bool) -> Path:
    source = SOURCES[name]
    path = folder / source.file
    for candidate in (path, path.with_name(f"{path.name}.gz")):
        if candidate.exists():
            return candidate
    if not (download and source.downloads):
        hint = " --download fetches it." if source.downloads else ""
        raise FileNotFoundError(f"there is no {path}. {_wanted(name)}{hint}")
    content = source.convert(*(_download(*pair) for pair in source.downloads.items()))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")  # another worker may be at it too
    draft.write_bytes(content)
    return draft.replace(path)


def _download(address: str, expected: str) -> bytes:
    with urllib.request.urlopen(address, timeout=60) as response:
        content: bytes = response.read(_MOST_BYTES)
    if (found := hashlib.sha256(content).hexdigest()) != expected:
        raise ValueError(f"{address} has SHA-256 {found}, but should have {expected}; nothing was kept")
    return content


def _wanted(name: str) -> str:
    source = SOURCES[name]
    return f"{name} should have {source.rows:,} rows of {source.channels} channels. Source: {source.origin}."


def _toy(source: Source) -> pd.DataFrame:
    hours = np.arange(source.rows)[:, None]
    waves = np.sin(hours / np.arange(2, 2 + source.channels))
    noise = np.random.default_rng(0).normal(0, 0.1, waves.shape)
    times = pd.date_range("2020-01-01", periods=source.rows, freq="h")
    return pd.DataFrame(waves + noise, times).add_prefix("wave ")
