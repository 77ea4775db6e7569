"""The Forecaster class."""

import copy
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch
from torch import Tensor, nn

from dpr.common.checks import check_choice, check_counts
from dpr.common.messages import listed
from dpr.common.seeding import seeded
from dpr.forecaster import pcr_fitting, prediction, run_format, summary
from dpr.forecaster.assessment import assess
from dpr.forecaster.dataset import Dataset, check_size, check_targets, prepare
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.intervals import Coverage, check_level
from dpr.forecaster.networks import Blueprint, choose_device, shapes_checked
from dpr.forecaster.run_writer import lock_run_folder
from dpr.forecaster.seen_rows import check_unseen
from dpr.models import FIT_OPTIONS
from dpr.tables.read_options import ReadOptions
from dpr.tables.splits import PROTOCOLS, Split, split_rows
from dpr.tables.table import ArrowTable, Table, as_table
from dpr.training import Recipe, is_leader, train
from dpr.training.scoring import score
from dpr_kernels import backends

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Data = pd.DataFrame | pd.Series | ArrowTable | str | Path | Table


class Forecaster:
    """Forecast every column of a table `horizon` rows ahead.

    A method's `data` is a DataFrame, a Series or a file's path, and its `reading` keywords are those of
    `dpr.read_table`. The ones given to `fit` are remembered, and `fit_pcr` takes no others.

    Args:
        horizon: the rows to forecast.
        lookback: the rows that a forecast is made from; by default it suits the table.
        model: the name of a built-in model, or a module that maps [B, lookback, C] to [B, horizon, C].
            A module is copied, and the copy is trained.
        model_options: keyword arguments for a built-in model, such as `{"d_model": 256}`.
        adapter: True, or `attach_dpr`'s keyword arguments, puts a DPR layer before the model's head.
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
        model: str | nn.Module = "dprnet",
        *,
        model_options: Mapping[str, Any] | None = None,
        adapter: bool | Mapping[str, Any] = False,
        protocol: str | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        backend: str = "auto",
        **recipe: Any,
    ) -> None:
        if lookback is None and isinstance(getattr(model, "lookback", None), int):
            lookback = getattr(model, "lookback")  # noqa: B009
        check_counts(horizon=horizon, lookback=1 if lookback is None else lookback)
        check_size(horizon=horizon, lookback=lookback or 1)
        check_counts(0, seed=seed)
        check_choice((None, *PROTOCOLS), protocol=protocol)
        if backend != "auto":  # asking which back ends exist loads them all
            check_choice(("auto", *backends()), backend=backend)
        self.horizon, self.seed = int(horizon), int(seed)
        defaults = FIT_OPTIONS.get(model, {}) if isinstance(model, str) else {}
        self.model, self.model_options = model, {**defaults, **(model_options or {})}
        self.adapter = dict(adapter) if isinstance(adapter, Mapping) else bool(adapter)
        self.protocol, self.recipe = protocol, Recipe(**recipe)
        self.device, self.backend = choose_device(device), backend
        attached = {} if self.adapter is True else None if self.adapter is False else self.adapter
        self._blueprint = Blueprint(model, self.model_options, attached)
        self._asked_lookback = None if lookback is None else int(lookback)
        self._state: Fitted | None = None  # replaced whole, so a fit that fails leaves the last one usable

    @property
    def network(self) -> nn.Module:
        """The fitted module. It takes and returns standardised values."""
        return self._fitted.network

    @property
    def columns(self) -> list[str]:
        return list(self._fitted.channels.names)

    @property
    def lookback(self) -> int | None:
        return self._state.lookback if self._state else self._asked_lookback

    @property
    def metrics(self) -> dict[str, Any]:
        """What metrics.json holds. Errors are in standardised units."""
        return self._fitted.metrics

    @property
    def expert_weights(self) -> pd.DataFrame:
        """Each column's weights on PCR's experts, which are numbered from 1."""
        return self._fitted.expert_weights

    def fit(
        self,
        data: Data,
        *,
        name: str | None = None,
        level: float = 80,
        progress: bool = True,
        checkpoint: str | Path | None = None,
        resume: bool = True,
        **reading: Any,
    ) -> Self:
        """Train on the first rows, stop and calibrate on the next, and score on the last.

        Args:
            name: the data's file name, by which a protocol knows a benchmark: "ETTh1".
            level: an interval's level whose test coverage to measure, besides 50, 80, 90, 95 and 99.
            progress: say what was read, and show a progress bar, on standard error.
            checkpoint: a file to save training's state in as it goes.
            resume: go on from `checkpoint` if it exists. False starts again, and replaces it after an epoch.
        """
        started = time.perf_counter()
        check_level(level)
        name = Path(data).name if name is None and isinstance(data, str | Path) else name
        table = as_table(data, options=ReadOptions(**reading), as_they_stand=self.protocol is not None)
        dataset = prepare(table, self.horizon, self._asked_lookback, self.protocol, name, self.device)
        names = dataset.channels.names
        with torch.inference_mode(False), seeded(self.seed, self.device):
            network = self._build(dataset.training.lookback, len(names))
            with shapes_checked(network, dataset.training):
                if progress and is_leader():
                    print(*summary.what_was_read(dataset.facts, names), sep="\n", file=sys.stderr)
                elif not progress and (left_out := dataset.facts["left_out"]):
                    warnings.warn(f"columns left out, for too few values: {listed(left_out)}", stacklevel=2)
                file = None if checkpoint is None else Path(checkpoint)
                parts = dataset.training, dataset.validation
                history = train(network, *parts, self.recipe, progress, file, resume)
                state = assess(self._blueprint.name, network, dataset, self._batch_size(names), [level])
        state.metrics.update(asdict(history), seconds=round(time.perf_counter() - started, 1))
        self._state = state
        return self

    def fit_pcr(self, data: Data, **options: Any) -> Self:
        """Return a copy whose frozen model is corrected by PCR, fitted and scored on `fit`'s splits.

        `options` are the keyword arguments of `dpr.PCR` and of its `fit`, such as `experts` and `joint`.
        """
        dataset, options = self.prepare(data), {"seed": self.seed, **options}
        return self._holding(pcr_fitting.fit(self._fitted, dataset, self._batch_size(self.columns), options))

    def add_channels(self, data: Data, **reading: Any) -> Self:
        """Return a copy that also forecasts the columns of `data` that are new. Needs `fit_pcr`.

        Each gets its weights from one solve on the training rows. The experts stay as they are.
        """
        fitted, table = self._fitted, self.read(data, new_columns=True, **reading)
        task = self.horizon, fitted.lookback, self.protocol, fitted.name, self.device
        channels = pcr_fitting.with_new_channels(fitted, prepare(table, *task).channels)
        dataset = prepare(as_table(table, channels.names), *task, channels)
        batch_size = self._batch_size(channels.names)
        return self._holding(pcr_fitting.add_channels(fitted, dataset, batch_size, self.seed))

    def predict(self, data: Data, *, level: float | None = None, **reading: Any) -> pd.DataFrame:
        """Forecast the rows after the table's last, in its own units and indexed by their times.

        A `level` of 80 adds, for the column "load", the columns "load-lo-80" and "load-hi-80".
        """
        table = self._read_and_warn(data, reading)
        forecast, *bounds = prediction.forecast(self._fitted, table, level, self.device)
        extras = {f"{side}-{level:g}": bound for side, bound in zip(("lo", "hi"), bounds, strict=False)}
        return table.forecast_frame(forecast, extras)

    def evaluate(
        self, data: Data, split: str = "test", *, level: float | None = None, **reading: Any
    ) -> dict[str, float]:
        """Return "mse", "mae" and "windows", in standardised units, and a `level`'s "coverage" in per cent.

        `split` is "train", "validation" or "test", cut as `fit` cuts them, or "all" for new data.
        Rows that the model has learned from are refused as test or validation rows.
        """
        check_choice((*Split._fields, "all"), split=split)
        fitted, table = self._fitted, self._read_and_warn(data, reading)
        windows = fitted.windows(table.values, self.horizon, self.device)
        if split != "all":
            parts = split_rows(len(table.values), fitted.lookback, self.horizon, self.protocol, fitted.name)
            windows = windows.within(getattr(parts, split))
            if split != "train":
                check_unseen(fitted.seen, windows, table, split)
        check_targets(windows, "these rows")
        if level is None:
            return score(fitted.model, windows, self._batch_size(table.names))
        check_level(level)
        coverage = Coverage(fitted.intervals, [level], windows, torch.from_numpy(~fitted.channels.constant))
        scores = score(fitted.model, windows, self._batch_size(table.names), coverage)
        return scores | {"coverage": coverage.percentages().get(f"{level:g}", float("nan"))}

    def summary(self) -> str:
        """Say what was read, how the model compares with three baselines, and how its intervals held."""
        read = summary.what_was_read(self.metrics["data"], self.columns)
        return "\n".join([*read, *summary.results(self.metrics)])

    def plot_forecast(
        self, data: Data, *, level: float | None = 80, show: Sequence[str] | None = None, **reading: Any
    ) -> "Figure":
        """Draw the forecast after the last rows, for the channels named in `show`, or the first eight."""
        from dpr.forecaster import plotting

        table = self.read(data, **reading)
        return plotting.forecast(self._fitted, table, level, show, self.device)

    def plot_training(self) -> "Figure":
        from dpr.forecaster import plotting

        return plotting.training(self._fitted)

    def plot_routing(self, data: Data, *, show: str | None = None, **reading: Any) -> "Figure":
        """Draw which patterns DPR chose over the last rows of the channel `show`, or of the first."""
        from dpr.forecaster import plotting

        table = self.read(data, **reading)
        return plotting.routing(self._fitted, table, show, self._batch_size(table.names), self.device)

    def plot_experts(self) -> "Figure":
        """Draw which columns use which of PCR's experts."""
        from dpr.forecaster import plotting

        return plotting.experts(self._fitted)

    def read(self, data: Data, *, new_columns: bool = False, **reading: Any) -> Table:
        """Read the model's columns of `data` as `fit` read its own. The other methods take the result.

        `new_columns` reads all the others too, or those that `columns` names.
        """
        names, options = None if new_columns else self.columns, replace(self._fitted.reading, **reading)
        if new_columns and not options.id:  # a long table's channels are its series, and not its columns
            chosen = options.columns if "columns" in reading else None
            options = replace(options, columns=chosen and (*self.columns, *chosen))
        return as_table(data, names, options=options, as_they_stand=self.protocol is not None)

    def prepare(self, data: Data, **reading: Any) -> Dataset:
        """Cut `data` into training, validation and test windows, with this model's columns and scaling."""
        fitted, table = self._fitted, self.read(data, **reading)
        task = self.horizon, fitted.lookback, self.protocol, fitted.name
        return prepare(table, *task, self.device, fitted.channels)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the run to a folder that is new or empty, unless `overwrite`."""
        record, tensors = self.stored()
        with lock_run_folder(folder, overwrite) as writer:
            writer.write(record, tensors)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What `save` writes: the run's record, and its tensors."""
        record, tensors = self._fitted.stored()
        names = ("horizon", "lookback", "model_options", "adapter", "protocol", "seed")
        settings = {name: getattr(self, name) for name in names} | asdict(self.recipe)
        settings["model"] = self.model if isinstance(self.model, str) else None
        return {"settings": settings, **record}, tensors

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        model: nn.Module | None = None,
        device: torch.device | str | None = None,
        backend: str = "auto",
    ) -> Self:
        """Read a run. One that was fitted on your own module needs `model`, built as that was."""
        record, tensors = run_format.read(folder)
        cls(1, device=device, backend=backend)  # a mistake in these two is not damage to the run
        try:
            stored, name = record["settings"]["model"], record["metrics"]["model"]
            if (stored is None) == (model is not None):
                settings = record["settings"] | {"model": stored or model}
                self = cls(**settings, device=device, backend=backend)
                with seeded(self.seed, self.device):
                    network = self._build(settings["lookback"], len(record["columns"]))
                self._state = Fitted.restored(network, record, tensors)
                return self
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            if model is not None:
                raise ValueError(f"model does not fit the weights in {folder}: {error}") from error
            raise run_format.damage_error(
                folder, f"run.json does not describe its weights ({error!r:.200})"
            ) from error
        if model is not None:
            raise ValueError(f"the run in {folder} holds the built-in model {name}; leave `model` out")
        raise ValueError(
            f"the run in {folder} holds the weights of a {name}, but no code; "
            "load it in Python, with Forecaster.load(folder, model=your_module)"
        )

    @property
    def _fitted(self) -> Fitted:
        if self._state is None:
            raise RuntimeError("this Forecaster has no model yet: call fit, or use Forecaster.load")
        return self._state

    def _build(self, lookback: int, channels: int) -> nn.Module:
        return self._blueprint.build(lookback, self.horizon, channels, self.device, self.backend)

    def _batch_size(self, names: Sequence[str]) -> int:
        return self.recipe.windows_per_batch(len(names))

    def _holding(self, state: Fitted) -> Self:
        other = copy.copy(self)
        other._state = state
        return other

    def _read_and_warn(self, data: Data, reading: Mapping[str, Any]) -> Table:
        """Warn of what reading did to `data` and not to `fit`'s table, such as averaging hours into days."""
        table = self.read(data, **reading)
        known = {_without_advice(remark) for remark in self.metrics["data"]["notes"]}
        for remark in () if isinstance(data, Table) else table.notes:
            if _without_advice(remark) not in known:
                warnings.warn(remark, stacklevel=3)
        return table


def _without_advice(note: str) -> str:
    """A note ends by naming a keyword or a flag, as the run was fitted from Python or by a command."""
    return note.rsplit(" see ", 1)[0]
