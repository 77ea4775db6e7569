"""The Forecaster class."""

import contextlib
import copy
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch
from torch import Tensor, nn

from dpr.common.checks import check_choice, check_counts
from dpr.common.messages import argument, as_cell, listed
from dpr.common.seeding import seeded
from dpr.forecaster import evaluation, older_runs, pcr_fitting, prediction, run_format, summary
from dpr.forecaster.assessment import assess, rivals_of
from dpr.forecaster.chronos_models import Origin, load_pipeline, reload_pipeline
from dpr.forecaster.dataset import LONE_NETWORK, Dataset, Task, check_size, prepare
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.intervals import Levels, checked_levels
from dpr.forecaster.mixture import MEMBERS, Mixture, fit_members
from dpr.forecaster.networks import Blueprint, choose_device, shapes_checked
from dpr.forecaster.pretrained import PRETRAINED, Pretrained, fitting
from dpr.forecaster.reading import (
    read_for_task,
    read_own_series,
    read_series_to_forecast,
    read_with_new_series,
    warn_of_new_notes,
)
from dpr.forecaster.run_writer import lock_run_folder
from dpr.models import FIT_OPTIONS, MODELS
from dpr.tables import cells
from dpr.tables.notes import warn_of_changes
from dpr.tables.read_options import ReadOptions
from dpr.tables.splits import PROTOCOLS
from dpr.tables.table import Table, as_table
from dpr.training import History, Recipe, is_leader, train
from dpr_kernels import backends

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Data = cells.Data | Table
_PLAIN_SETTINGS = (
    "horizon",
    "model_options",
    "adapter",
    "protocol",
    "seed",
    "pretrained",
    "pretrained_windows",
)


class Forecaster:
    """Forecast every column of a table `horizon` rows ahead.

    A method's `data` is a DataFrame, a Series or a file's path, and its `reading` keywords are those of
    `dpr.read_table`. The ones given to `fit` are remembered, and `fit_pcr` takes no others.

    Args:
        horizon: the rows to forecast.
        lookback: the rows that a forecast is made from; by default it suits the table.
        model: "auto" for a mixture, or the name of one of its members or of a built-in network, or a module
            that maps [B, lookback, C] to [B, horizon, C]. A module is copied, and the copy is trained.
        pretrained: a Chronos-Bolt or Chronos-2 model to add to the mixture, by its name on Hugging Face or
            its folder. PCR corrects it where validation supports that. `model="pretrained"` serves it alone.
        pretrained_windows: the most windows that it is run on in each part of the table; by default as many
            as take about 20 s of one core.
        model_options: keyword arguments for a built-in model, such as `{"d_model": 256}`.
        adapter: True, or `attach_dpr`'s keyword arguments, puts a DPR layer before the model's head.
        protocol: "paper" or "tslib" splits a benchmark as those do, and turns "auto" into "dprnet".
        seed: the same seed, machine and thread count give the same model.
        device: "cpu" or a CUDA device; by default a GPU where there is one.
        backend: as for `fused_dpr`.
        recipe: fields of `dpr.training.Recipe`, such as `epochs` and `learning_rate`.
    """

    def __init__(
        self,
        horizon: int,
        lookback: int | None = None,
        model: str | nn.Module = "auto",
        pretrained: str | Path | None = None,
        *,
        pretrained_windows: int | None = None,
        model_options: Mapping[str, Any] | None = None,
        adapter: bool | Mapping[str, Any] = False,
        protocol: str | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        backend: str = "auto",
        **recipe: Any,
    ) -> None:
        own_lookback = getattr(model, "lookback", None)
        if lookback is None and isinstance(own_lookback, int):
            lookback = own_lookback
        optional = {"lookback": lookback, "pretrained_windows": pretrained_windows}
        check_counts(horizon=horizon, **{name: n for name, n in optional.items() if n is not None})
        check_size(horizon=horizon, lookback=lookback or 1)
        check_counts(0, seed=seed)
        check_choice((None, *PROTOCOLS), protocol=protocol)
        _check_backend(backend)
        self.horizon, self.seed = int(horizon), int(seed)
        if isinstance(model, str):
            check_choice(dict.fromkeys(("auto", *MEMBERS, PRETRAINED, *MODELS)), model=model)
            model = "dprnet" if model == "auto" and protocol else model
        members = _members_of(model, pretrained)
        if pretrained_windows is not None and pretrained is None:
            raise ValueError(f"{argument('pretrained_windows')} needs {argument('pretrained')}")
        self.pretrained = None if pretrained is None else str(pretrained)
        self.pretrained_windows = pretrained_windows
        network = model if members == (LONE_NETWORK,) else "dprnet"
        has_network = bool({LONE_NETWORK, "dprnet"} & set(members))
        if not has_network and (model_options or adapter):
            raise ValueError(f"model {model!r} is no network, so it takes no options and no adapter")
        defaults = FIT_OPTIONS.get(network, {}) if has_network and isinstance(network, str) else {}
        self.model, self.model_options = model, {**defaults, **(model_options or {})}
        self.adapter = dict(adapter) if isinstance(adapter, Mapping) else bool(adapter)
        self.protocol, self.recipe = protocol, Recipe(**recipe)
        self.device, self.backend = choose_device(device), backend
        self._blueprint = Blueprint(
            network, self.model_options, self.adapter, wide_patches="dprnet" in members
        )
        lookback = None if lookback is None else int(lookback)
        self._task = Task(self.horizon, lookback, members, protocol, name=None, device=self.device)
        self._state: Fitted | None = None  # replaced whole, so a fit that fails leaves the last one usable

    @property
    def network(self) -> nn.Module:
        """The fitted module, or a mixture's DPRNet as it was scored. It works on standardised values."""
        return self._fitted.network

    @property
    def columns(self) -> list[str]:
        return list(self._fitted.channels.names)

    @property
    def lookback(self) -> int | None:
        return self._state.lookback if self._state else self._task.lookback

    @property
    def metrics(self) -> dict[str, Any]:
        """A copy of what metrics.json holds. Errors are in standardised units, except in "own_units"."""
        return self._fitted.metrics

    @property
    def series_errors(self) -> pd.DataFrame:
        """Each series' test errors: "mae" and "rmse" in its own units, and "mase". Blank where unknown."""
        series = pd.Index(self.columns, name="series")
        return pd.DataFrame(self._fitted.series_errors, series, ["mae", "rmse", "mase"])

    @property
    def expert_weights(self) -> pd.DataFrame:
        """Each column's weights on PCR's experts, which are numbered from 1."""
        return self._fitted.expert_weights

    def fit(
        self,
        data: Data,
        *,
        name: str | None = None,
        level: Levels = 80,
        progress: bool = True,
        checkpoint: str | Path | None = None,
        resume: bool = True,
        **reading: Any,
    ) -> Self:
        """Train on the first rows, stop and calibrate on the next, and score on the last.

        Args:
            name: the data's file name, by which a protocol knows a benchmark: "ETTh1".
            level: the levels of intervals whose test coverage to measure, besides 50, 80, 90, 95 and 99.
            progress: say what was read, and show a progress bar, on standard error.
            checkpoint: a file to save training's state in as it goes.
            resume: go on from `checkpoint` if it exists. False starts again, and replaces it after an epoch.
        """
        started = time.perf_counter()
        levels = checked_levels(level)
        name = Path(data).name if name is None and isinstance(data, str | Path) else name
        table = read_for_task(self._task, data, None, ReadOptions(**reading))
        if not (progress or isinstance(data, Table)):  # or else they are printed
            warn_of_changes(table.notes)
        dataset = prepare(table, replace(self._task, name=name))
        names = dataset.channels.names
        with torch.inference_mode(False), seeded(self.seed, self.device), contextlib.ExitStack() as stack:
            # A model that cannot be loaded is refused before any training.
            loaded = load_pipeline(self.pretrained, self.device) if self.pretrained else None
            file = None if checkpoint is None else Path(checkpoint)
            network, history = self._train(dataset, progress, file, resume)
            members = fit_members(dataset, network, self.recipe, history.best_epoch)
            if loaded:
                shown = progress and is_leader()
                member = fitting(*loaded, dataset, self.pretrained_windows, self.seed, shown)
                members[PRETRAINED] = stack.enter_context(member)
            mixture, batch_size = Mixture.equal(members, len(names)), self._batch_size(names)
            assessed = assess(mixture, dataset, rivals_of(dataset, batch_size), batch_size, levels)
        label = self._blueprint.name if self._task.lone_network else self.model
        seconds = round(time.perf_counter() - started, 1)
        report = {"model": label, **assessed.report, **asdict(history), "seconds": seconds}
        self._state = Fitted.of(dataset, assessed._replace(report=report))
        return self

    def fit_pcr(self, data: Data, **options: Any) -> Self:
        """Return a copy whose frozen model is corrected by PCR, fitted and scored on `fit`'s splits.

        `options` are the keyword arguments of `dpr.PCR` and of its `fit`, such as `experts` and `joint`.
        """
        _ = self.network  # raises if there is none to correct
        dataset = self.prepare(self._read(read_own_series, data, {}))
        options = {"seed": self.seed, **options}
        return self._copy_with(
            pcr_fitting.fit(self._fitted, dataset, self._batch_size(self.columns), options)
        )

    def add_channels(self, data: Data, **reading: Any) -> Self:
        """Return a copy that also forecasts the columns of `data` that are new. Needs `fit_pcr`.

        Each gets its weights from one solve on the training rows. The experts stay as they are.
        """
        fitted, table = self._fitted, self._read(read_with_new_series, data, reading)
        channels = pcr_fitting.with_new_channels(fitted, prepare(table, fitted.task).channels)
        dataset = prepare(as_table(table, channels.names), fitted.task, channels)
        batch_size = self._batch_size(channels.names)
        return self._copy_with(pcr_fitting.add_channels(fitted, dataset, batch_size, self.seed))

    def predict(self, data: Data, *, level: Levels = None, **reading: Any) -> pd.DataFrame:
        """Forecast the rows after the table's last, in its own units and indexed by their times.

        A `level` of 80 adds, for the column "load", the columns "load-lo-80" and "load-hi-80"; a list adds
        a pair for each. A mixture takes any series, and forecasts each from its own last value.
        """
        table = self._read(read_series_to_forecast, data, reading)
        return prediction.frame(self._fitted, table, checked_levels(level))

    def evaluate(
        self, data: Data, split: str = "test", *, level: Levels = None, **reading: Any
    ) -> dict[str, float]:
        """Return "mse", "mae" and "windows", in standardised units, and a `level`'s "coverage" in per cent.

        `split` is "train", "validation" or "test", cut as `fit` cuts them, or "all" for new data.
        Test or validation rows are refused unless they are later than those that the model learned from.
        A list of levels gives "coverage-80" and so on.
        """
        table = self._read(read_own_series, data, reading)
        levels = checked_levels(level)
        scores, held = evaluation.evaluate(self._fitted, table, split, levels, self._batch_size(table.names))
        key = "coverage" if isinstance(level, Real) else "coverage-{:g}"
        return scores | {key.format(each): held.get(f"{each:g}", float("nan")) for each in levels}

    def backtest(self, data: Data, split: str = "test", **reading: Any) -> pd.DataFrame:
        """Return the forecasts that `evaluate` scores, in the table's own units.

        The columns are "origin", which is the time of the last row that a forecast was made from, "time",
        "series", "actual" and "forecast".
        """
        table = self._read(read_own_series, data, reading)
        return evaluation.backtest(self._fitted, table, split, self._batch_size(table.names))

    def summary(self) -> str:
        """Say what was read, how the model compares with its rivals, and how its intervals held."""
        metrics = self.metrics
        return "\n".join([*summary.what_was_read(metrics["data"], self.columns), *summary.results(metrics)])

    def plot_forecast(
        self, data: Data, *, level: Levels = 80, show: Sequence[str] | None = None, **reading: Any
    ) -> "Figure":
        """Draw the forecast after the last rows, for the channels named in `show`, or the first eight."""
        from dpr.forecaster import plotting

        table = self._read(read_series_to_forecast, data, reading)
        return plotting.forecast(self._fitted, table, level, show)

    def plot_training(self) -> "Figure":
        from dpr.forecaster import plotting

        return plotting.training(self._fitted)

    def plot_routing(self, data: Data, *, show: str | None = None, **reading: Any) -> "Figure":
        """Draw which patterns DPR chose over the last rows of the channel `show`, or of the first."""
        from dpr.forecaster import plotting

        table = self._read(read_own_series, data, reading)
        return plotting.routing(self._fitted, table, show, self._batch_size(table.names))

    def plot_experts(self) -> "Figure":
        """Draw which columns use which of PCR's experts."""
        from dpr.forecaster import plotting

        return plotting.experts(self._fitted)

    def read(self, data: Data, *, new_columns: bool = False, **reading: Any) -> Table:
        """Read the model's columns of `data` as `fit` read its own. The other methods take the result.

        `new_columns` reads all the others too, or those that `columns` names.
        """
        return self._read(read_with_new_series if new_columns else read_own_series, data, reading)

    def read_for_forecast(self, data: Data, **reading: Any) -> Table:
        """Read what `predict` forecasts: the model's columns or, for a mixture, all series in `data`."""
        return self._read(read_series_to_forecast, data, reading)

    def prepare(self, data: Data, **reading: Any) -> Dataset:
        """Cut `data` into training, validation and test windows, with this model's columns and scaling."""
        return prepare(self._read(read_own_series, data, reading), self._fitted.task, self._fitted.channels)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the run to a folder that is new or empty, unless `overwrite`."""
        stored = self.stored()
        with lock_run_folder(folder, overwrite) as writer:
            writer.write(*stored)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, bytes]]:
        """What `save` writes: the run's record, its tensors, and its reports by their file names."""
        record, tensors = self._fitted.stored()
        settings = {name: getattr(self, name) for name in _PLAIN_SETTINGS} | asdict(self.recipe)
        settings["lookback"] = self._task.lookback  # as it was asked for, so the next fit may choose again
        settings["model"] = self.model if isinstance(self.model, str) else None
        errors = self.series_errors.rename(as_cell).to_csv(lineterminator="\n")
        reports = {"metrics.json": run_format.as_json(record["metrics"]), "series.csv": errors.encode()}
        return {"settings": settings, **record}, tensors, reports

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        model: nn.Module | None = None,
        pretrained: str | Path | None = None,
        device: torch.device | str | None = None,
        backend: str = "auto",
    ) -> Self:
        """Read a run. One that was fitted on your own module needs `model`, built as that was.

        A pretrained model is taken from where `fit` found it, and is never downloaded. `pretrained` names it
        again, as a folder or for a download, and its weights have to be the same.
        """
        record, tensors = run_format.read(folder)
        device = choose_device(device)
        _check_backend(backend)  # here, or a mistake in it would be reported as damage to the run
        name, own_module = record["metrics"]["model"], record["settings"]["model"] is None
        if model is not None and not own_module:
            raise ValueError(f"the run in {folder} holds the built-in model {name}; leave `model` out")
        if model is None and own_module:
            raise ValueError(
                f"the run in {folder} holds the weights of a {name}, but no code; "
                "load it in Python, with Forecaster.load(folder, model=your_module)"
            )
        member = None
        if saved := record.get(PRETRAINED):
            loaded = reload_pipeline(Origin(**saved["origin"]), pretrained, device)
            member = Pretrained.of(*loaded, saved["windows"])
            record["settings"]["pretrained"] = member.origin.name
        elif pretrained is not None:
            raise ValueError(
                f"the run in {folder} has no pretrained model; leave {argument('pretrained')} out"
            )
        try:
            if record["format_version"] < run_format.FORMAT_VERSION:
                record, tensors = older_runs.upgraded(record, tensors)
            settings = record["settings"] | ({"model": model} if own_module else {})
            self = cls(**settings, device=device, backend=backend)
            task = replace(self._task, lookback=record["lookback"], name=record["name"])
            with seeded(self.seed, self.device):
                build = partial(self._build, record["lookback"], len(record["columns"]))
                self._state = Fitted.restored(task, build, member, record, tensors)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            if own_module:
                raise ValueError(f"model does not fit the weights in {folder}: {error}") from error
            why = f"run.json does not describe its weights ({error!r:.200})"
            raise run_format.damage_error(folder, why) from error
        return self

    @property
    def _fitted(self) -> Fitted:
        if self._state is None:
            raise RuntimeError("this Forecaster has no model yet: call fit, or use Forecaster.load")
        return self._state

    def _read(self, read: Callable[..., Table], data: Data, reading: Mapping[str, Any]) -> Table:
        """Each public method calls this itself, so that a warning points at the user's line."""
        table = read(self._fitted, data, reading)
        if not isinstance(data, Table):  # whoever made a Table has seen its notes
            warn_of_new_notes(self._fitted, table, stacklevel=3)
        return table

    def _train(
        self, data: Dataset, progress: bool, checkpoint: Path | None, resume: bool
    ) -> tuple[nn.Module | None, History]:
        """Say what was read, and train the network if there is to be one."""
        if not (data.task.lone_network or ("dprnet" in data.task.members and not data.short)):
            _announce(data, progress)
            return None, History()
        network = self._build(data.training.lookback, len(data.channels.names))
        with shapes_checked(network, data.training):
            _announce(data, progress)
            parts = data.training, data.validation
            return network, train(network, *parts, self.recipe, progress, checkpoint, resume)

    def _build(self, lookback: int, channels: int) -> nn.Module:
        return self._blueprint.build(lookback, self.horizon, channels, self.device, self.backend)

    def _batch_size(self, names: Sequence[str]) -> int:
        return self.recipe.windows_per_batch(len(names))

    def _copy_with(self, state: Fitted) -> Self:
        other = copy.copy(self)
        other._state = state
        return other


def _check_backend(backend: str) -> None:
    if backend != "auto":  # asking which back ends exist loads them all
        check_choice(("auto", *backends()), backend=backend)


def _members_of(model: str | nn.Module, pretrained: str | Path | None) -> tuple[str, ...]:
    if pretrained is None:
        if model == PRETRAINED:
            raise ValueError(f"model {PRETRAINED!r} needs {argument('pretrained')}, to name one")
        if not isinstance(model, str) or model in MODELS:
            return (LONE_NETWORK,)
        return MEMBERS if model == "auto" else (model,)
    if pretrained == "":
        raise ValueError(f"{argument('pretrained')} is empty, but should be a model's name or folder")
    if model not in ("auto", PRETRAINED):
        raise ValueError(
            f"{argument('pretrained')} joins the default mixture, which a protocol or another model "
            f"replaces; to serve it alone, pass {argument('model', PRETRAINED)}"
        )
    return (*MEMBERS, PRETRAINED) if model == "auto" else (PRETRAINED,)


def _announce(data: Dataset, progress: bool) -> None:
    if progress and is_leader():
        print(*summary.what_was_read(data.facts, data.channels.names), sep="\n", file=sys.stderr)
    elif not progress and data.left_out:
        warnings.warn(f"columns left out, for too few values: {listed(data.left_out)}", stacklevel=4)
