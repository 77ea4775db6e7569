"""The data sets of every benchmark: their files, their shapes, who publishes them, and how to read them."""

import hashlib
import io
import os
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpr.pcr import galaxy_dataset

_MOST_BYTES = 100 << 20  # ten times the largest download


class Source(NamedTuple):
    file: str  # in the data folder, perhaps with ".gz" added; a protocol knows a benchmark by this name
    rows: int  # the first rows are used, as some publishers keep adding to theirs
    channels: int
    horizons: tuple[int, ...]
    origin: str  # where a person gets it
    downloads: Mapping[str, str] = {}  # address: SHA-256; none unless the bytes are fixed and were checked
    convert: Callable[..., bytes] = bytes  # from the downloads to the file

    @property
    def size(self) -> int:
        return self.rows * self.channels


def _exchange(packed: bytes) -> bytes:
    """The benchmark form has the last two currencies the other way round."""
    rates = pd.read_csv(io.BytesIO(packed), compression="gzip", header=None)[[0, 1, 2, 3, 4, 5, 7, 6]]
    return rates.to_csv(index=False, header=[*"0123456", "OT"]).encode()


def _nab(*machines: bytes) -> bytes:
    """Put the machines on one 5-minute grid, and keep the times that all have."""
    traces = [pd.read_csv(io.BytesIO(text), index_col=0, parse_dates=True)["value"] for text in machines]
    table = pd.concat([trace.resample("5min").mean() for trace in traces], axis=1, join="inner")
    return table.to_csv(index_label="date", header=list(_NAB_SUMS)).encode()


def _on_github(repository: str, commit: str, sums: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    raw = f"https://raw.githubusercontent.com/{repository}/{commit}"
    return f"https://github.com/{repository}", {f"{raw}/{path}": digest for path, digest in sums.items()}


def _ett(name: str, rows: int, digest: str) -> Source:
    commit, file = "1d16c8f4f943005d613b5bc962e9eeb06058cf07", f"{name}.csv"
    return Source(
        file, rows, 7, _LONG, *_on_github("zhouhaoyi/ETDataset", commit, {f"ETT-small/{file}": digest})
    )


_LONG = (96, 192, 336, 720)
_TSLIB = "Time-Series-Library's collection, https://huggingface.co/datasets/thuml/Time-Series-Library"
_ASTGNN = "https://github.com/guoshnBJTU/ASTGNN/tree/main/data"
_NAB_SUMS = {
    "24ae8d": "ab446fbd8b9f37507eb2fdb06315826d8daeef02e241133ce06e0ee571ba53d9",
    "5f5533": "01613e6f632d067f11a5dfd40a188b0789752b388d9bc77a398bd06333878a76",
    "fe7f93": "f3433f8171f4dcea86c0c7af9996d0f166f812fa0f4567f1d5cd85d2d2cd69b4",
}
_NAB = _on_github(
    "numenta/NAB",
    "ea702d75cc2258d9d7dd35ca8e5e2539d71f3140",
    {f"data/realAWSCloudwatch/ec2_cpu_utilization_{name}.csv": digest for name, digest in _NAB_SUMS.items()},
)
_EXCHANGE_SUM = "6a4fbb561dcdee43f071a83badbeec9223a335552278348656738b556f1c2e9d"
_EXCHANGE = _on_github(
    "laiguokun/multivariate-time-series-data",
    "7f402f185cc2435b5e66aed13a3b560ed142e023",
    {"exchange_rate/exchange_rate.txt.gz": _EXCHANGE_SUM},
)
_LOS = _on_github(
    "lehaifeng/T-GCN",
    "219a2346f5bf68d54d91a948e7a41a08f9edc46b",
    {"data/los_speed.csv": "7b732d86ae32b2930595becba28aff39dacbfb2197e250fc0332e1744ce2cbf4"},
)

TOY = "Toy"
GALAXIES = {f"Galaxy{separation}": separation for separation in (0, 0.33, 0.66, 1)}
# fmt: off
SOURCES = {
    "ILI": Source("national_illness.csv", 966, 7, (24, 36, 48, 60), _TSLIB),
    "COVID19": Source("COVID19.csv", 1143, 8, (7, 14, 28, 60),
        "https://github.com/CSSEGISandData/COVID-19: the daily differences of "
        "time_series_covid19_confirmed_global.csv, negatives set to 0, for the US, India, France, Germany, "
        "Brazil, Japan, South Korea and the world"),
    "VIX": Source("VIX.csv", 9165, 1, _LONG,
        "https://cdn.cboe.com/api/global/us_indices/daily_prices/VIX_History.csv: the date and the close"),
    "NABCPU": Source("NABCPU.csv", 4031, 3, (24, 48, 96, 192), *_NAB, _nab),
    # The paper has four more months than the copy behind the committed results.
    "Sunspots": Source("Sunspots.csv", 3323, 1, (12, 24, 48, 96),
        "WDC-SILSO, https://www.sidc.be/SILSO/datafiles: the month and the mean of SN_m_tot_V2.0.csv"),
    "Exchange": Source("exchange_rate.csv", 7588, 8, _LONG, *_EXCHANGE, _exchange),
    "ETTh1": _ett("ETTh1", 14400, "f18de3ad269cef59bb07b5438d79bb3042d3be49bdeecf01c1cd6d29695ee066"),
    "ETTh2": _ett("ETTh2", 14400, "a3dc2c597b9218c7ce1cd55eb77b283fd459a1d09d753063f944967dd6b9218b"),
    "ETTm1": _ett("ETTm1", 57600, "6ce1759b1a18e3328421d5d75fadcb316c449fcd7cec32820c8dafda71986c9e"),
    "ETTm2": _ett("ETTm2", 57600, "db973ca252c6410a30d0469b13d696cf919648d0f3fd588c60f03fdbdbadd1fd"),
    "Weather": Source("weather.csv", 52696, 21, _LONG, _TSLIB),
    "BeijingAir": Source("BeijingAirQuality.xlsx", 36000, 7, _LONG,
        "BasicTS's raw data, linked from datasets/README.md in https://github.com/GestaltCogTeam/BasicTS"),

    "Electricity": Source("electricity.csv", 26304, 321, _LONG, _TSLIB),
    "Traffic": Source("traffic.csv", 17544, 862, _LONG, _TSLIB),
    "PEMS03": Source("PEMS03.npz", 26208, 358, _LONG, _ASTGNN),
    "PEMS04": Source("PEMS04.npz", 16992, 307, _LONG, _ASTGNN),
    "PEMS07": Source("PEMS07.npz", 28224, 883, _LONG, _ASTGNN),
    "PEMS08": Source("PEMS08.npz", 17856, 170, _LONG, _ASTGNN),

    # In neither paper: many channels, at a size that a CPU can train on.
    "Electricity203": Source("many_channel/electricity_1000x203.csv", 1000, 203, (96,),
        "a third party's cut of Electricity, with no publisher"),
    "Traffic20": Source("many_channel/traffic_17544x20.txt", 17544, 20, _LONG,
        "a third party's cut of Traffic, with no publisher"),
    "LosSpeed": Source("many_channel/los_speed_2016x207.csv", 2016, 207, (96,), *_LOS),

    "Airline": Source("wild/airline-passengers.csv", 144, 1, (12,), "Box and Jenkins's series G, by month"),
    # Each of its four markets has values for 1,680 of these hours.
    "PowerPrices": Source("wild/nixtla_electricity_short_long.csv", 5040, 4, (24,),
        "Nixtla's electricity-short.csv, in long format"),

    **dict.fromkeys(GALAXIES, Source("galaxy", 12000, 512, (96,), "generated")),
    TOY: Source("ili", 280, 2, (4,), "generated"),  # named so as to get ILI's short look-back
}
# fmt: on

_ETT_SETS = ("ETTh1", "ETTh2", "ETTm1", "ETTm2")
DPR_SETS = ("ILI", "COVID19", "VIX", "NABCPU", "Sunspots", "Exchange", *_ETT_SETS, "Weather", "BeijingAir")
PCR_SETS = (*_ETT_SETS, "Weather", "Electricity", "Traffic", "PEMS03", "PEMS04", "PEMS07", "PEMS08")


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
    frame = read(name, folder, download)
    if len(frame) < source.rows or frame.shape[1] != source.channels:
        found = f"{len(frame):,} rows of {frame.shape[1]} channels"
        raise ValueError(f"{folder / source.file} has {found}. {_wanted(name)}")
    return frame.iloc[: source.rows]


def read(name: str, folder: Path, download: bool = False) -> pd.DataFrame:
    """The whole file, with nothing cleaned, indexed by its times if it has any."""
    path = _find(name, folder, download)
    if path.suffix == ".npz":  # [steps, sensors, measures]; the first measure is the flow
        with np.load(path) as archive:
            return pd.DataFrame(archive["data"][:, :, 0]).add_prefix("sensor ")
    if ".txt" in path.suffixes:
        return pd.read_csv(path, sep=r"\s+", header=None).add_prefix("sensor ")
    frame = pd.read_excel(path) if path.suffix == ".xlsx" else pd.read_csv(path)
    if "unique_id" in frame:  # long format
        frame = frame.pivot(index="ds", columns="unique_id", values="y").reset_index()
    if not pd.api.types.is_numeric_dtype(frame.iloc[:, 0]):
        frame.index = pd.to_datetime(frame.pop(frame.columns[0]))
    return frame.astype(float)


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
