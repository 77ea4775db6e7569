"""The module that users hold."""

import contextlib
import copy
import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from dpr.common.checks import check_choice, check_counts, check_range
from dpr.common.deepcopy import copy_module
from dpr.common.messages import argument, listed
from dpr.common.seeding import seeded
from dpr.hosts.heads import Heads
from dpr.pcr import files, pipelines, stand_in
from dpr.pcr.batches import Batches, Source
from dpr.pcr.channel_order import depends_on_channel_order, reorder_channels
from dpr.pcr.correction import Correction
from dpr.pcr.coverage import warn_uncorrected
from dpr.pcr.fitting import LEAST_NEW_WINDOWS, Fit, fit_newcomers
from dpr.pcr.precision import full_precision
from dpr.pcr.record import FitRecord
from dpr.pcr.routing import ROUTINGS, Bank, solve_weights
from dpr.pcr.series import Series, channel_names, index_of_series, positions_of, series_names
from dpr.pcr.serving import corrected_output
from dpr.pcr.taps import tap_for
from dpr.pcr.validation import Judge

MOST_EXPERTS = 64  # the fit holds a matrix for each pair
_BY_POSITION = "this backbone knows a channel by its position, so another order would give wrong forecasts"


class PCR(nn.Module):
    """A frozen copy of `backbone`, plus a correction of each channel's forecast.

    It is called as the backbone is. Until it is fitted or loaded, it returns the backbone's forecast.
    If its fit named each row's series, a call names them too: `series=` takes their names, and
    `series_index=` a tensor of their positions in `channels`, with -1 for a row to leave as it is.

    A correction applies only where validation has supported it. A row of an unknown series, or with another
    context length, horizon or covariates, gets the backbone's forecast and an `UncorrectedWarning`.

    Args:
        backbone: a trained forecaster. It is copied, so it and this module never affect each other.
        experts: the low-rank maps that all channels share.
        rank: each expert's; it is lowered to the horizon or the number of features, if either is less.
        k: the most experts that a channel uses; by default 2, or 1 if there is one expert.
        routing: how a channel's weights are chosen: one of `dpr.pcr.ROUTINGS`.
        head, layout: where the backbone's prediction head is and what enters it, as for `attach_dpr`.
        normalises: whether the backbone divides each window by its deviation; by default it is found out.

    Attributes:
        channels: the names of the channels that a call expects, in order.
    """

    _series: list[str] | None = None  # what `for_series` was given

    def __init__(
        self,
        backbone: nn.Module,
        *,
        experts: int = 4,
        rank: int = 16,
        k: int | None = None,
        routing: str = "persistent",
        head: Heads | None = None,
        layout: str | None = None,
        normalises: bool | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(backbone, nn.Module):
            is_pipeline = isinstance(getattr(backbone, "model", None), nn.Module)
            advice = ": pass its `.model`" if is_pipeline else ""
            raise TypeError(
                f"backbone is a {type(backbone).__name__}, but should be a torch.nn.Module{advice}"
            )
        if isinstance(backbone, PCR) and stand_in.is_library_model(backbone.get_submodule("backbone")):
            raise TypeError("backbone is already a PCR: pass the original model, which is its `.backbone`")
        check_counts(experts=experts, rank=rank)
        k = min(2, experts) if k is None else k
        check_counts(k=k)
        check_choice(ROUTINGS, routing=routing)
        if not k <= experts <= MOST_EXPERTS:
            raise ValueError(
                f"{argument('k')} is {k} and {argument('experts')} is {experts}, "
                f"but k <= experts <= {MOST_EXPERTS} must hold"
            )
        self._sizes = {"experts": int(experts), "rank": int(rank), "k": int(k)}
        if head is not None:  # a module of the original would not be found in the copy
            head = (
                [_path(backbone, each) for each in head]
                if isinstance(head, list | tuple)
                else _path(backbone, head)
            )
        self._place = {"head": head, "layout": layout, "normalises": normalises}
        self._bank = bank = Bank.of(routing, **self._sizes)
        if bank.solved:  # a search that is too large is refused now, not after a pass over the data
            solve_weights(torch.eye(bank.experts, device="cpu")[None], torch.eye(1, experts, device="cpu"), k)

        self.backbone = copy_module(backbone).eval().requires_grad_(False)
        self._tap = tap_for(self.backbone, head, layout, normalises)
        tensors = itertools.chain(backbone.parameters(), backbone.buffers())
        like = next((t for t in tensors if t.is_floating_point()), torch.empty(0))
        self.correction = Correction(bank.k).to(like.device, torch.promote_types(like.dtype, torch.float32))
        self.channels: tuple[str, ...] = ()
        self._record: FitRecord | None = None

    @property
    def options(self) -> dict[str, Any]:
        """`PCR(backbone, **options)` can load this module's state."""
        return {**self._sizes, "routing": self._bank.routing, **self._place}

    @property
    def alpha(self) -> float:
        """The mean of `strengths`. It is 0 only if no channel is corrected."""
        return self.correction.mean_alpha

    @property
    def strengths(self) -> Tensor:
        """[channels]: how much of its correction each channel gets, from 0 to 1."""
        return self.correction.alpha.clone()

    @property
    def report(self) -> dict[str, Any]:
        """What the fit found, as `fit` returns it. It is empty before a fit."""
        return self._record.report(self.channels, self.correction) if self._record else {}

    @property
    def weights(self) -> Tensor:
        """[channels, experts], in the order of `channels`. With a gate, its mean on training windows."""
        self._fitted()
        return self.correction.weights.clone()

    forward = stand_in.SignedForward()

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        reasons: list[str] = []
        output = self._forecast(args, kwargs, reasons)
        warn_uncorrected(reasons)
        return output

    def _forecast(self, args: tuple[Any, ...], kwargs: dict[str, Any], reasons: list[str]) -> Any:
        """Append to `reasons` why any rows are left uncorrected."""
        named_rows = self._record is not None and self._record.by_row
        series = index = None
        if named_rows or self._tap.univariate:  # any other backbone may have arguments of these names
            series, index = kwargs.pop("series", None), kwargs.pop("series_index", None)
        if self._record is None:
            return self.backbone(*args, **kwargs)
        reading = self._tap.read(self.backbone, *args, **kwargs)
        if named_rows or index is not None:
            index = self._index_of_rows(series, index, reading.forecast.shape[0], reasons)
        return corrected_output(self.correction, reading, index, reasons)

    def _index_of_rows(self, series: Series | None, index: Any, rows: int, reasons: list[str]) -> Tensor:
        """Each row's position in `channels`, or one position for all."""
        if series is not None and index is not None:
            raise ValueError("pass series= or series_index=, not both")
        if series is not None:
            return index_of_series(series, self.channels, reasons)
        if index is not None:
            if not (isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)):
                raise TypeError("series_index should be a tensor of integers: positions in `channels`")
            return index.flatten()
        if self._series is not None:
            index, _ = positions_of(self._series, self.channels)  # `for_series` has warned of unknown ones
            paths = self._tap.paths(self.backbone)
            return index.repeat_interleave(paths) if rows == paths * len(index) else index
        if len(self.channels) > 1:
            raise ValueError(
                f"this PCR has weights for {len(self.channels)} series, so say which one each row is: pass "
                "series=names, or use pcr.for_pipeline(pipeline).predict_df, or pcr.for_series(names)"
            )
        return torch.zeros(1, dtype=torch.long)

    @stand_in.refusing_to_train
    def fit(
        self,
        training: Batches,
        validation: Batches,
        *,
        channels: Iterable[str] | None = None,
        rounds: int = 4,
        max_features: int | None = None,
        per_series: bool = True,
        joint: bool = False,
        epochs: int = 10,
        learning_rate: float = 1e-4,
        seed: int = 0,
    ) -> dict[str, Any]:
        """Fit the correction afresh, and return a report that JSON can hold. A failed fit changes nothing.

        Args:
            training, validation: batches of (inputs, targets [B, H, C]) that can be gone through more than
                once, or a function that returns them. Inputs are a tensor, a tuple of arguments or a dict
                of keyword arguments. A target that is NaN is missing. For a univariate backbone, a batch may
                be (inputs, targets [B, H], series), where `series` names each row's channel. Give each
                channel's validation windows in time order.
            channels: the names of the channels; by default those of the series, or "0", "1" and so on.
            rounds: the strengths of ridge that are tried. Validation chooses the round and the strengths.
            max_features: a wider head is cut to this many principal components; by default 256, or as few
                as 128 to keep the moments within 512 MB.
            per_series: each channel counts equally, whatever its units, and has its own strength. False
                gives the paper's fit, with one strength and the plain squared error.
            joint: go on to train this module's copy of the backbone together with the experts. A later
                fit starts from that trained copy.
            epochs, learning_rate: the joint fit's most passes, and Adam's rate in them.
            seed: the same seed, batches, machine and thread count give the same fit.
        """
        check_counts(rounds=rounds, epochs=epochs, max_features=1 if max_features is None else max_features)
        check_range(0, learning_rate=learning_rate)
        names = None if channels is None else channel_names(channels)
        with self._fitting(seed):
            source = self._training(training, self.backbone, names)
            held_out = dataclasses.replace(source, name="validation", batches=validation)
            fit = Fit(source, held_out, self._bank, Judge(per_series), rounds, max_features)
            if joint:
                fit.continue_jointly(epochs, learning_rate)
            record = fit.finish()
        if untested := fit.untested():
            warn_uncorrected([f"series {listed(untested)} have no validation targets; give them some"])
        (self.backbone, self.correction), self.channels, self._record = fit.kept, source.channels, record
        return self.report

    def add_channels(self, training: Batches, channels: Iterable[str], *, seed: int = 0) -> Self:
        """Fit new channels' weights and strengths, and append them to `self.channels`. Nothing else changes.

        `channels` names the channels of these batches. Known ones may be among them, and stay as they are.
        Give the windows in time order. Each channel's last third is held out to choose its strength, which is
        0 unless the correction helps there.
        """
        record, names = self._fitted(), channel_names(channels)
        positions = {name: index for index, name in enumerate(dict.fromkeys(self.channels + names))}
        new = [index for index, name in enumerate(names) if positions[name] >= len(self.channels)]
        if not new:
            return self
        wider = reorder_channels(self.backbone, range(len(positions)))
        given = reorder_channels(wider, [positions[name] for name in names])
        with self._fitting(seed):
            source = self._training(training, given, names)
            source = dataclasses.replace(source, named_rows=record.by_row)
            by_position = record.by_position or depends_on_channel_order(source)
            if by_position and names != tuple(positions):
                raise ValueError(f"{_BY_POSITION}; give all the known channels in order, then the new ones")
            added = fit_newcomers(source, new, self.correction, self._bank, record)
        if added.untested:
            cure = (
                f"`add_channels` needs {LEAST_NEW_WINDOWS} windows of each, and in the last third of them "
                "targets as long as the fit's"
            )
            warn_uncorrected([f"series {listed(added.untested)} could not be validated; {cure}"])
        self.correction = self.correction.joined(added.correction)
        self.backbone, self.channels = wider, tuple(positions)
        series_mse = record.series_mse | added.series_mse
        self._record = dataclasses.replace(record, by_position=by_position, series_mse=series_mse)
        return self

    def select(self, channels: Iterable[str]) -> Self:
        """Return a copy that is called on these channels, in this order."""
        record, names = self._fitted(), channel_names(channels)
        positions, unknown = positions_of(names, self.channels)
        if unknown:
            raise ValueError(f"there are no weights for channel {unknown[0]!r}; call `add_channels` first")
        if record.by_position and names != self.channels:
            raise ValueError(f"{_BY_POSITION}; call it on all of `channels`, and select from the forecast")
        chosen = copy.deepcopy(self)
        chosen.channels, chosen._series = names, None
        chosen.correction = self.correction.with_channels(positions.tolist())
        chosen.backbone = reorder_channels(chosen.backbone, positions.tolist())
        return chosen

    def for_pipeline(self, pipeline: Any) -> Any:
        """Return a copy of a Chronos pipeline that forecasts with this module.

        Its `predict_df` takes each row's series from the id column, in any order and at any batch size.
        """
        self._fitted()
        return pipelines.corrected_pipeline(self, pipeline)

    def for_series(self, series: Series) -> Self:
        """Return a view whose rows are these series in this order, where `series=` cannot be passed."""
        if not self._fitted().by_row:
            raise ValueError(
                "this PCR was fitted on batches that did not name their series, so it needs none"
            )
        # The view shares the correction, so whatever changes `channels` replaces that and does not alter it.
        view = copy.copy(self)
        view._modules = dict(self._modules)
        view._series = series_names(series)
        reasons: list[str] = []
        index_of_series(view._series, self.channels, reasons)
        warn_uncorrected(reasons)
        return view

    def save_correction(self, path: str | os.PathLike[str]) -> None:
        """Write all but the backbone, as one safetensors file."""
        if self._fitted().kept.joint:
            raise ValueError("the joint fit changed the backbone too, so save the whole `state_dict()`")
        files.save_correction(self, path)

    @classmethod
    def load_correction(cls, backbone: nn.Module, path: str | os.PathLike[str]) -> Self:
        """Return `backbone` with the correction that `save_correction` wrote for it.

        A damaged file is refused, and so is a backbone whose weights, buffers or active peft adapters differ.
        """
        return files.load_correction(cls, backbone, path)

    @classmethod
    def from_pretrained(cls, model_class: type, folder: str | os.PathLike[str], **options: Any) -> Self:
        """Load what `save_pretrained` wrote. `options` go to `model_class.from_pretrained`."""
        return files.load_pretrained(cls, model_class, folder, options)

    def __getattr__(self, name: str) -> Any:
        """A library's model has attributes and methods that its pipelines need."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            backbone = vars(self).get("_modules", {}).get("backbone")
            if name.startswith("_") or not stand_in.is_library_model(backbone):
                raise
        return getattr(stand_in.of(self), name)

    def __repr__(self) -> str:
        # neuralforecast names a forecast's column by the model's repr.
        return repr(self.backbone) if hasattr(self, "alias") else super().__repr__()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()  # or its dropout would run, and its batch statistics move
        return self

    def get_extra_state(self) -> Tensor:
        """The names and the record, as the bytes of JSON: a state of tensors alone suits safetensors."""
        state = {
            "options": self.options,
            "channels": self.channels,
            "report": dataclasses.asdict(self._record) if self._record else {},
            "normalises": self._tap.normalises,  # measured again, on other windows, it might differ
            "recent_steps": self._tap.recent_steps,
        }
        return torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8).clone()

    def set_extra_state(self, state: Tensor) -> None:
        saved = json.loads(bytes(state.tolist()))
        if saved["options"] != self.options:
            raise ValueError(f"the state is of a PCR with {saved['options']}, not {self.options}")
        self.correction = copy.deepcopy(self.correction)  # its tensors load next, and a view may share it
        self.channels, self._record = tuple(saved["channels"]), FitRecord.from_json(saved["report"])
        self._tap.normalises = saved.get("normalises", self._tap.normalises)
        if self._record:
            self._tap.recent_steps = saved.get("recent_steps", 0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of 0.2.0 and earlier hold the report."""
        if "report" in state:
            state["_record"] = FitRecord.from_json(state.pop("report"))
        super().__setstate__(state)

    def _training(self, batches: Batches, backbone: nn.Module, channels: tuple[str, ...] | None) -> Source:
        return Source.of("training", batches, backbone, self._tap, self.correction.alpha.device, channels)

    @contextlib.contextmanager
    def _fitting(self, seed: int) -> Iterator[None]:
        """Set the caller's modes and random state aside."""
        check_counts(0, seed=seed)
        device = self.correction.alpha.device
        with seeded(seed, device), full_precision(device), torch.inference_mode(False), torch.no_grad():
            yield

    def _fitted(self) -> FitRecord:
        if self._record is None:
            raise RuntimeError("this PCR has no weights yet: call fit, or load_state_dict")
        return self._record


def _path(model: nn.Module, head: Any) -> Any:
    return next((name for name, module in model.named_modules() if module is head), head)
