"""Fit, use and keep a forecasting model, on DataFrames."""

import re
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import nn

from dpr import runs
from dpr.checks import check_choice, check_counts
from dpr.data.splits import PROTOCOLS, Split, default_lookback, split_rows
from dpr.data.table import Table, as_table
from dpr.data.times import future, step_of
from dpr.data.windows import Scaler, Windows
from dpr.layer import dpr_layers
from dpr.models import FIT_OPTIONS, MODELS
from dpr.scoring import DPRWatch, score
from dpr.training import Recipe, seeded, train
from dpr_kernels import backends


@dataclass(frozen=True)
class _Fitted:
    """All that `fit` learns. It is replaced whole, so a fit that fails leaves the last one usable."""

    network: nn.Module
    scaler: Scaler
    columns: list[str]
    lookback: int
    name: str | None
    metrics: dict[str, Any]


class Forecaster:
    """Forecast every column of a table `horizon` rows ahead.

    The table has one row a time step, oldest first, and no missing values. Its times, if it has any,
    are a column or the index.

    Args:
        horizon: the rows to forecast.
        lookback: the rows that a forecast is made from; by default 96, or fewer for a short table.
        model: the name of a built-in model.
        model_options: keyword arguments for the model, such as `{"d_model": 256}`.
        protocol: "paper" or "tslib" splits a benchmark as those do; None splits 7:1:2.
        seed: the same seed, machine and thread count give the same model.
        device: "cpu" or a CUDA device; by default a GPU where there is one.
        backend: as for `fused_dpr`.
        recipe: fields of `dpr.training.Recipe`, such as `epochs` and `learning_rate`.
    """

    def __init__(
        self,
        horizon: int,
        lookback: int | None = None,
        model: str = "dprnet",
        *,
        model_options: Mapping[str, Any] | None = None,
        protocol: str | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        backend: str = "auto",
        **recipe: Any,
    ) -> None:
        check_counts(horizon=horizon, lookback=1 if lookback is None else lookback)
        check_counts(0, seed=seed)
        check_choice(MODELS, model=model)
        check_choice((None, *PROTOCOLS), protocol=protocol)
        if backend != "auto":  # asking which back ends exist loads them all
            check_choice(("auto", *backends()), backend=backend)
        self.horizon, self.seed = int(horizon), int(seed)
        self.model, self.model_options = model, {**FIT_OPTIONS.get(model, {}), **(model_options or {})}
        self.protocol, self.recipe = protocol, Recipe(**recipe)
        self.device, self.backend = _choose_device(device), backend
        self._asked_lookback = None if lookback is None else int(lookback)
        self._state: _Fitted | None = None

    @property
    def network(self) -> nn.Module:
        """The fitted module. It takes and returns standardised values."""
        return self._fitted.network

    @property
    def columns(self) -> list[str]:
        return list(self._fitted.columns)

    @property
    def lookback(self) -> int | None:
        return self._state.lookback if self._state else self._asked_lookback

    @property
    def metrics(self) -> dict[str, Any]:
        """What metrics.json holds. Errors are in standardised units."""
        return self._fitted.metrics

    def fit(self, frame: pd.DataFrame, *, name: str | None = None, progress: bool = True) -> Self:
        """Train on the first rows, stop on the next, and score on the last.

        `name` is the data's file name, by which a protocol knows a benchmark: "ETTh1".
        """
        started = time.perf_counter()
        table = self._table(frame)
        rows, channels = table.values.shape
        lookback = self._asked_lookback or default_lookback(rows, self.horizon, self.protocol, name)
        split = split_rows(rows, lookback, self.horizon, self.protocol, name)
        if table.times is not None and not self.protocol:
            step_of(table.times)  # warns of gaps
        scaler = Scaler.fit(table.values[split.train])
        series = scaler.standardise(table.values, self.device)
        training, validation, test = (Windows(series[part], lookback, self.horizon) for part in split)

        with seeded(self.seed, self.device):
            network = self._build(lookback, channels)
            network.eval()(series[None, :lookback])  # a forced back end refuses here, before any progress bar
            history = train(network, training, validation, self.recipe, progress)
        with DPRWatch(network) as watch:
            test_scores = score(network, test, self.recipe.windows_per_batch(channels))
        best = history.epochs[history.best_epoch - 1]
        metrics = {
            "test": test_scores,
            "validation": {
                "mse": best["validation_mse"],
                "mae": best["validation_mae"],
                "windows": len(validation),
            },
            **watch.summary(),
            "device": str(self.device),
            "parameters": sum(p.numel() for p in network.parameters()),
            "seconds": round(time.perf_counter() - started, 1),
            **asdict(history),
        }
        self._state = _Fitted(network, scaler, table.names, lookback, name, metrics)
        return self

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Forecast the rows after the table's last, in its own units and indexed by their times."""
        fitted = self._fitted
        table = self._table(frame, fitted.columns)
        rows = len(table.values)
        if rows < fitted.lookback:
            raise ValueError(f"the data has {rows:,} rows, but a forecast needs the last {fitted.lookback:,}")
        window = fitted.scaler.standardise(table.values[-fitted.lookback :], self.device)
        with torch.no_grad():
            forecast = fitted.scaler.restore(fitted.network.eval()(window[None])[0])
        times = pd.RangeIndex(rows, rows + self.horizon)
        index = times if table.times is None else future(table.times, self.horizon)
        return pd.DataFrame(forecast, index=index, columns=table.columns)

    def evaluate(self, frame: pd.DataFrame, split: str = "test") -> dict[str, float]:
        """Return "mse", "mae" and "windows", in standardised units.

        `split` is "train", "validation" or "test", cut as `fit` cuts them, or "all" for new data.
        """
        check_choice((*Split._fields, "all"), split=split)
        fitted = self._fitted
        values = self._table(frame, fitted.columns).values
        if split != "all":
            parts = split_rows(len(values), fitted.lookback, self.horizon, self.protocol, fitted.name)
            values = values[getattr(parts, split)]
        if len(values) < (needed := fitted.lookback + self.horizon):
            raise ValueError(f"the data has {len(values):,} rows, but one window needs {needed:,}")
        windows = Windows(fitted.scaler.standardise(values, self.device), fitted.lookback, self.horizon)
        return score(fitted.network, windows, self.recipe.windows_per_batch(values.shape[1]))

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the run to a folder that is new or empty, unless `overwrite`."""
        fitted = self._fitted
        names = ("horizon", "lookback", "model", "model_options", "protocol", "seed")
        settings = {name: getattr(self, name) for name in names} | asdict(self.recipe)
        record = {"settings": settings, "name": fitted.name, "columns": fitted.columns}
        tensors = fitted.network.state_dict(prefix="network.")
        tensors |= {f"scaler.{key}": torch.from_numpy(a) for key, a in fitted.scaler._asdict().items()}
        runs.write(folder, record | {"metrics": fitted.metrics}, tensors, overwrite)

    @classmethod
    def load(
        cls, folder: str | Path, *, device: torch.device | str | None = None, backend: str = "auto"
    ) -> Self:
        record, tensors = runs.read(folder)
        cls(1, device=device, backend=backend)  # a mistake in these two is not damage to the run
        try:
            self = cls(**record["settings"], device=device, backend=backend)
            lookback, columns = record["settings"]["lookback"], record["columns"]
            scaler = Scaler(*(tensors.pop(f"scaler.{key}").numpy() for key in Scaler._fields))
            with seeded(self.seed, self.device):
                network = self._build(lookback, len(columns)).eval()
            network.load_state_dict({key.removeprefix("network."): t for key, t in tensors.items()})
            self._state = _Fitted(network, scaler, columns, lookback, record["name"], record["metrics"])
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise runs.damaged(folder, f"run.json does not describe its weights ({error!r:.200})") from error
        return self

    @property
    def _fitted(self) -> _Fitted:
        if self._state is None:
            raise RuntimeError("this Forecaster has no model yet: call fit, or use Forecaster.load")
        return self._state

    def _table(self, frame: pd.DataFrame, columns: list[str] | None = None) -> Table:
        # A benchmark's rows are taken as they stand, and Weather repeats a time.
        return as_table(frame, columns, allow_repeats=self.protocol is not None)

    def _build(self, lookback: int, channels: int) -> nn.Module:
        network = MODELS[self.model](lookback, self.horizon, channels, **self.model_options)
        for layer in dpr_layers(network):
            layer.backend = self.backend
        return network.to(self.device, torch.float32)


def _choose_device(name: torch.device | str | None) -> torch.device:
    if name is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        raise ValueError(f"device is {str(name)!r}, but should be 'cpu', 'cuda' or 'cuda:N'")
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise ValueError(f"device is {str(device)!r}, but PyTorch sees {gpus} GPUs")
    return device
