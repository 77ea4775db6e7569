"""The Forecaster class."""

import contextlib
import copy
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch
from torch import Tensor, nn

from dpr.common.checks import check_choice, check_counts
from dpr.common.messages import as_cell, listed
from dpr.common.seeding import seeded
from dpr.forecaster import pcr_fitting, prediction, run_format, summary
from dpr.forecaster.assessment import assess
from dpr.forecaster.dataset import Dataset, check_size, check_targets, prepare
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.intervals import Coverage, Levels, checked_levels
from dpr.forecaster.mixture import MEMBERS, Mixture
from dpr.forecaster.networks import Blueprint, choose_device, shapes_checked
from dpr.forecaster.run_writer import lock_run_folder
from dpr.forecaster.seen_rows import check_unseen
from dpr.models import FIT_OPTIONS, MODELS
from dpr.tables.notes import Kind, Note
from dpr.tables.read_options import ReadOptions
from dpr.tables.splits import PROTOCOLS, Split, split_rows
from dpr.tables.table import ArrowTable, Table, as_table
from dpr.training import History, Recipe, is_leader, train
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
        model: "auto" for a mixture, or the name of one of its members or of a built-in network, or a module
            that maps [B, lookback, C] to [B, horizon, C]. A module is copied, and the copy is trained.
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
        self._members: Sequence[str] = ()
        network, defaults = model, {}
        if isinstance(model, str):
            check_choice(dict.fromkeys(("auto", *MEMBERS, *MODELS)), model=model)
            model = "dprnet" if model == "auto" and protocol else model
            self._members = MEMBERS if model == "auto" else () if model in MODELS else [model]
            if model not in ("auto", *MODELS) and (model_options or adapter):
                raise ValueError(f"model {model!r} is no network, so it takes no options and no adapter")
            network = "dprnet" if self._members else model
            defaults = FIT_OPTIONS.get("dprnet" if model == "auto" else model, {})
        self.model, self.model_options = model, {**defaults, **(model_options or {})}
        self.adapter = dict(adapter) if isinstance(adapter, Mapping) else bool(adapter)
        self.protocol, self.recipe = protocol, Recipe(**recipe)
        self.device, self.backend = choose_device(device), backend
        attached = {} if self.adapter is True else None if self.adapter is False else self.adapter
        self._blueprint = Blueprint(network, self.model_options, attached, bool(self._members))
        self._asked_lookback = None if lookback is None else int(lookback)
        self._state: Fitted | None = None  # replaced whole, so a fit that fails leaves the last one usable

    @property
    def network(self) -> nn.Module:
        """The fitted module, or a mixture's DPRNet as it was scored. It works on standardised values."""
        return self._fitted.trained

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
        table = self._as_table(data, None, ReadOptions(**reading))
        task = self.horizon, self._asked_lookback, self.protocol, name, self.device
        dataset = prepare(table, *task, members=self._members)
        names, history, network = dataset.channels.names, History(), None
        with torch.inference_mode(False), seeded(self.seed, self.device), contextlib.ExitStack() as checks:
            if not self._members or ("dprnet" in self._members and not dataset.short):
                network = self._build(dataset.training.lookback, len(names))
                checks.enter_context(shapes_checked(network, dataset.training))
            if progress and is_leader():
                print(*summary.what_was_read(dataset.facts, names), sep="\n", file=sys.stderr)
            elif not progress and (left_out := dataset.facts["left_out"]):
                warnings.warn(f"columns left out, for too few values: {listed(left_out)}", stacklevel=2)
            if network is not None:
                file = None if checkpoint is None else Path(checkpoint)
                parts = dataset.training, dataset.validation
                history = train(network, *parts, self.recipe, progress, file, resume)
            model: nn.Module | Mixture | None = network
            if self._members or model is None:
                checks.close()  # or the refitted copy would keep the hook
                model = Mixture.fit(self._members, network, dataset, self.recipe, history.best_epoch)
            label = str(self.model) if self._members else self._blueprint.name
            state = assess(label, model, dataset, self._batch_size(names), levels)
        seconds = round(time.perf_counter() - started, 1)
        state.metrics.update(asdict(history), horizon=self.horizon, seconds=seconds)
        self._state = state
        return self

    def fit_pcr(self, data: Data, **options: Any) -> Self:
        """Return a copy whose frozen model is corrected by PCR, fitted and scored on `fit`'s splits.

        `options` are the keyword arguments of `dpr.PCR` and of its `fit`, such as `experts` and `joint`.
        """
        _ = self.network  # raises if there is none to correct
        dataset, options = self.prepare(data), {"seed": self.seed, **options}
        return self._holding(pcr_fitting.fit(self._fitted, dataset, self._batch_size(self.columns), options))

    def add_channels(self, data: Data, **reading: Any) -> Self:
        """Return a copy that also forecasts the columns of `data` that are new. Needs `fit_pcr`.

        Each gets its weights from one solve on the training rows. The experts stay as they are.
        """
        fitted, table = self._fitted, _having(self.read(data, new_columns=True, **reading), self.columns)
        task = self.horizon, fitted.lookback, self.protocol, fitted.name, self.device
        channels = pcr_fitting.with_new_channels(fitted, prepare(table, *task, None, self._members).channels)
        dataset = prepare(as_table(table, channels.names), *task, channels, self._members)
        batch_size = self._batch_size(channels.names)
        return self._holding(pcr_fitting.add_channels(fitted, dataset, batch_size, self.seed))

    def predict(self, data: Data, *, level: Levels = None, **reading: Any) -> pd.DataFrame:
        """Forecast the rows after the table's last, in its own units and indexed by their times.

        A `level` of 80 adds, for the column "load", the columns "load-lo-80" and "load-hi-80"; a list adds
        a pair for each. A mixture takes any series, and forecasts each from its own last value.
        """
        table = self._warned(self.read_for_forecast(data, **reading), data)
        return prediction.frame(self._fitted, table, checked_levels(level), self.device)

    def evaluate(
        self, data: Data, split: str = "test", *, level: Levels = None, **reading: Any
    ) -> dict[str, float]:
        """Return "mse", "mae" and "windows", in standardised units, and a `level`'s "coverage" in per cent.

        `split` is "train", "validation" or "test", cut as `fit` cuts them, or "all" for new data.
        Rows that the model has learned from are refused as test or validation rows.
        A list of levels gives "coverage-80" and so on.
        """
        check_choice((*Split._fields, "all"), split=split)
        fitted, table = self._fitted, self._warned(self.read(data, **reading), data)
        horizon, levels = fitted.metrics.get("scored_horizon", self.horizon), checked_levels(level)
        windows, size = fitted.windows(table.values, horizon, self.device), self._batch_size(table.names)
        if split != "all":
            parts = split_rows(len(table.values), fitted.lookback, horizon, self.protocol, fitted.name)
            windows = windows.within(getattr(parts, split))
            if split != "train":
                check_unseen(fitted.seen, windows, table, split)
        check_targets(windows, "these rows")
        coverage = Coverage(fitted.intervals, levels, windows, torch.from_numpy(~fitted.channels.constant))
        if mixture := fitted.mixture:
            batches = mixture.batches(windows, table.values, fitted.channels, size)
            scores = mixture.errors(batches, windows, coverage)["mixture"].means()
        else:
            scores = score(fitted.model, windows, size, coverage if levels else None)
        held, key = coverage.percentages(), "coverage" if isinstance(level, Real) else "coverage-{:g}"
        return scores | {key.format(each): held.get(f"{each:g}", float("nan")) for each in levels}

    def summary(self) -> str:
        """Say what was read, how the model compares with its rivals, and how its intervals held."""
        read = summary.what_was_read(self.metrics["data"], self.columns)
        return "\n".join([*read, *summary.results(self.metrics)])

    def plot_forecast(
        self, data: Data, *, level: Levels = 80, show: Sequence[str] | None = None, **reading: Any
    ) -> "Figure":
        """Draw the forecast after the last rows, for the channels named in `show`, or the first eight."""
        from dpr.forecaster import plotting

        table = self.read_for_forecast(data, **reading)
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
        return _having(self._as_table(data, names, options), names or ())

    def read_for_forecast(self, data: Data, **reading: Any) -> Table:
        """Read what `predict` forecasts: the model's columns or, for a mixture, all series in `data`."""
        options, mixed, found, notes = replace(self._fitted.reading, **reading), self._members, [], []
        if mixed and "columns" in reading:
            return self._as_table(data, None, options)
        try:
            table = self._as_table(data, None, options)
            found = table.names
        except ValueError as error:  # the fault may be in a column that the run does not need
            notes += [] if options.columns else [f"Left out any new series, since {error}."]
        known = {*self.columns, *self.metrics["data"]["left_out"]}
        if (new := [name for name in found if name not in known]) and not mixed:
            notes.append(
                f"Left out {listed(new)}: a network forecasts only the series that it was fitted on."
            )
        names = self.columns + (new if mixed else [])
        # Otherwise it is read again by name: a column may be there, but look like text or row numbers.
        table = self._as_table(table if set(found) == set(names) else data, names, options)
        table = table if mixed and table.names else _having(table, names)
        return replace(table, notes=(*table.notes, *(Note(Kind.LEFT_OUT, each[:-1]) for each in notes)))

    def prepare(self, data: Data, **reading: Any) -> Dataset:
        """Cut `data` into training, validation and test windows, with this model's columns and scaling."""
        fitted, table = self._fitted, self.read(data, **reading)
        task = self.horizon, fitted.lookback, self.protocol, fitted.name
        return prepare(table, *task, self.device, fitted.channels, self._members)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the run to a folder that is new or empty, unless `overwrite`."""
        stored = self.stored()
        with lock_run_folder(folder, overwrite) as writer:
            writer.write(*stored)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor], bytes]:
        """What `save` writes: the run's record, its tensors, and its series' errors as CSV."""
        record, tensors = self._fitted.stored()
        names = ("horizon", "lookback", "model_options", "adapter", "protocol", "seed")
        settings = {name: getattr(self, name) for name in names} | asdict(self.recipe)
        settings["model"] = self.model if isinstance(self.model, str) else None
        errors = self.series_errors.rename(as_cell).to_csv(lineterminator="\n")
        return {"settings": settings, **record}, tensors, errors.encode()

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
                    build = partial(self._build, settings["lookback"], len(record["columns"]))
                    self._state = Fitted.restored(build, record, tensors)
                if self._members and self.lookback == 1:  # a short table's, which must not bind the next fit
                    self._asked_lookback = None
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

    def _as_table(self, data: Data, names: Sequence[str] | None, options: ReadOptions) -> Table:
        table = as_table(data, names, options=options, as_benchmark=self.protocol is not None)
        return table.from_first_value() if self._members else table

    def _build(self, lookback: int, channels: int) -> nn.Module:
        return self._blueprint.build(lookback, self.horizon, channels, self.device, self.backend)

    def _batch_size(self, names: Sequence[str]) -> int:
        return self.recipe.windows_per_batch(len(names))

    def _holding(self, state: Fitted) -> Self:
        other = copy.copy(self)
        other._state = state
        return other

    def _warned(self, table: Table, data: Data) -> Table:
        """Warn of what reading did to `data` and not to `fit`'s table, such as averaging hours into days."""
        known = {_without_advice(remark) for remark in self.metrics["data"]["notes"]}
        for remark in () if isinstance(data, Table) else map(str, table.notes):
            if _without_advice(remark) not in known and not remark.startswith("Read "):
                warnings.warn(remark, stacklevel=3)
        return table


def _having(table: Table, names: Sequence[str]) -> Table:
    if absent := pd.Index(names).difference(table.names, sort=False).tolist():
        raise ValueError(f"the data lacks columns that the model was fitted on: {listed(absent)}")
    return table


def _without_advice(note: str) -> str:
    """A note ends by naming a keyword or a flag, as the run was fitted from Python or by a command."""
    return note.rsplit(" see ", 1)[0]
