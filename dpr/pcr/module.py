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
from dpr.common.messages import argument
from dpr.common.seeding import seeded
from dpr.hosts.heads import Heads
from dpr.pcr import fast_path, files, stand_in
from dpr.pcr.batches import Batches, Source
from dpr.pcr.channel_order import depends_on_channel_order, reorder_channels
from dpr.pcr.correction import Correction
from dpr.pcr.fitting import Fit, extend
from dpr.pcr.precision import full_precision
from dpr.pcr.routing import ROUTINGS, Bank, solve_weights
from dpr.pcr.series import Series, channel_names, check_rows, positions_of, series_names
from dpr.pcr.taps import ChronosTap, tap_for

MOST_EXPERTS = 64  # the fit holds a matrix for each pair
_UNSTATED = {"head": None, "layout": None, "normalises": None}
_BY_POSITION = "this backbone knows a channel by its position, so another order would give wrong forecasts"


class PCR(nn.Module):
    """A frozen copy of `backbone`, plus a correction of each channel's forecast.

    It is called as the backbone is. Until it is fitted or loaded, it returns the backbone's forecast.
    If its fit named each row's series, a call names them too, with `series=` or through `for_series`.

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
        report: what `fit` returned.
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
            raise TypeError(f"backbone is a {type(backbone).__name__}, but should be a torch.nn.Module")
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
        self.correction.alpha.zero_()
        self.channels: tuple[str, ...] = ()
        self.report: dict[str, Any] = {}

    @property
    def options(self) -> dict[str, Any]:
        """`PCR(backbone, **options)` can load this module's state."""
        return {**self._sizes, "routing": self._bank.routing, **self._place}

    @property
    def alpha(self) -> float:
        return self.correction.alpha.item()

    @property
    def weights(self) -> Tensor:
        """[channels, experts], in the order of `channels`. With a gate, its mean on training windows."""
        self._check_fitted()
        return self.correction.weights.clone()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        backbone = self.backbone
        by_row = self.report.get("by_row")
        series = kwargs.pop("series", None) if by_row or isinstance(self._tap, ChronosTap) else None
        if not self.channels:
            return backbone(*args, **kwargs)
        if not by_row and fast_path.applies_to(backbone) and self._place == _UNSTATED:
            head: Any = backbone.head
            forward = fast_path.forward_with_head(backbone, lambda z: self._corrected(head(z), z, None))
            return forward(*args, **kwargs)
        reading = self._tap.read(backbone, *args, **kwargs)
        channels = self._channels_of_rows(series, reading.forecast) if by_row else None
        corrected = self._corrected(reading.forecast.mT, reading.features, reading.scale, channels)
        return reading.with_forecast(corrected.mT)

    def _channels_of_rows(self, series: Series | None, forecast: Tensor) -> Tensor:
        """[B, 1], or [1, 1] if the rows are all of one series."""
        rows, _, width = forecast.shape
        names = self._series if series is None else series_names(series)
        if names is None and len(self.channels) > 1:
            raise ValueError(
                f"this PCR has weights for {len(self.channels)} series, so say which one each row is: "
                "pass series=names, or give a pipeline pcr.for_series(names)"
            )
        channels = positions_of(self.channels if names is None else names, self.channels, forecast.device)
        if series is None and len(channels) > 1 and isinstance(self._tap, ChronosTap):
            channels = self._tap.unrolled(self.backbone, channels, rows)
        check_rows(len(channels), rows, width)
        return channels[:, None]

    def _corrected(
        self, forecast: Tensor, features: Tensor, scale: Tensor | None, channels: Tensor | None = None
    ) -> Tensor:
        """[B, C, H], plus the correction."""
        if channels is None and forecast.shape[1] != len(self.channels):
            raise ValueError(
                f"the input has {forecast.shape[1]} channels, but this PCR has weights for "
                f"{len(self.channels)}; use `select` for some of them, and `add_channels` for new ones"
            )
        correction = self.correction
        if forecast.shape[2] != (horizon := correction.up.shape[2]):
            raise ValueError(
                f"the forecast has {forecast.shape[2]} steps, but this PCR was fitted for {horizon}"
            )
        dtype = correction.alpha.dtype
        change = correction(_cast(features, dtype), None if scale is None else _cast(scale, dtype), channels)
        return _cast(forecast + change, forecast.dtype)

    def fit(
        self,
        training: Batches,
        validation: Batches,
        *,
        channels: Iterable[str] | None = None,
        rounds: int = 4,
        max_features: int | None = None,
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
                be (inputs, targets [B, H], series), where `series` names each row's channel.
            channels: the names of the channels; by default those of the series, or "0", "1" and so on.
            rounds: the strengths of ridge that are tried. Validation chooses the round and alpha.
            max_features: a wider head is cut to this many principal components; by default 256, or as few
                as 128 to keep the moments within 512 MB.
            joint: go on to train this module's copy of the backbone together with the experts. A later
                fit starts from that trained copy.
            epochs, learning_rate: the joint fit's most passes, and Adam's rate in them.
            seed: the same seed, batches, machine and thread count give the same fit.
        """
        check_counts(rounds=rounds, epochs=epochs, max_features=1 if max_features is None else max_features)
        check_range(0, learning_rate=learning_rate)
        names = None if channels is None else channel_names(channels)
        sources = self._source("training", training, names), self._source("validation", validation, names)
        with self._fitting(seed):
            fit = Fit(*sources, self._bank, rounds, max_features)
            if joint:
                fit.continue_jointly(epochs, learning_rate)
            self.report = fit.finish()
        self.backbone, self.correction = fit.backbone, fit.correction
        self.channels = sources[0].names or channel_names(range(len(fit.correction.weights)))
        return copy.deepcopy(self.report)

    def add_channels(self, training: Batches, channels: Iterable[str], *, seed: int = 0) -> Self:
        """Solve for the weights of new channels, and append them to `self.channels`. Nothing else changes.

        `channels` names the channels of these batches. Known ones may be among them, and keep their weights.
        """
        self._check_fitted()
        names = channel_names(channels)
        positions = {name: index for index, name in enumerate(dict.fromkeys(self.channels + names))}
        new = [index for index, name in enumerate(names) if positions[name] >= len(self.channels)]
        if not new:
            return self
        wider = reorder_channels(self.backbone, range(len(positions)))
        source = self._source("training", training, names)
        given = reorder_channels(wider, [positions[name] for name in names])
        source = dataclasses.replace(source, backbone=given, by_row=bool(self.report.get("by_row")))
        with self._fitting(seed):
            by_position = self.report["by_position"] or depends_on_channel_order(source)
            if by_position and names != tuple(positions):
                raise ValueError(f"{_BY_POSITION}; give all the known channels in order, then the new ones")
            extend(self.correction, self._bank, source, new, self.report["ridge"])
        self.backbone, self.channels, self.report["by_position"] = wider, tuple(positions), by_position
        return self

    def select(self, channels: Iterable[str]) -> Self:
        """Return a copy that is called on these channels, in this order."""
        self._check_fitted()
        names = channel_names(channels)
        rows = positions_of(names, self.channels, torch.device("cpu")).tolist()
        if self.report["by_position"] and names != self.channels:
            raise ValueError(f"{_BY_POSITION}; call it on all of `channels`, and select from the forecast")
        chosen = copy.deepcopy(self)
        chosen.channels, chosen.correction.weights = names, self.correction.weights[rows]
        chosen.backbone = reorder_channels(chosen.backbone, rows)
        if self._bank.gated:
            chosen.correction.offsets = self.correction.offsets[rows]
        return chosen

    def for_series(self, series: Series) -> Self:
        """Return a view whose rows are these series, for a pipeline that cannot pass `series=` on."""
        self._check_fitted()
        if not self.report.get("by_row"):
            raise ValueError(
                "this PCR was fitted on batches that did not name their series, so it needs none"
            )
        view = copy.copy(self)
        view._modules, view._series = dict(self._modules), series_names(series)
        positions_of(view._series, self.channels, torch.device("cpu"))  # refuses an unknown name now
        return view

    def save_correction(self, path: str | os.PathLike[str]) -> None:
        """Write all but the backbone, as one safetensors file."""
        if self.report.get("joint"):
            raise ValueError("the joint fit changed the backbone too, so save the whole `state_dict()`")
        files.save_correction(self, path)

    @classmethod
    def load_correction(cls, backbone: nn.Module, path: str | os.PathLike[str]) -> Self:
        """Return `backbone` with the correction that `save_correction` wrote for it."""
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
        """The names and the report, as the bytes of JSON: a state of tensors alone suits safetensors."""
        found = self._tap.normalises  # measured again, on other windows, it might differ
        record = {
            "options": self.options,
            "channels": self.channels,
            "report": self.report,
            "normalises": found,
        }
        return torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8).clone()

    def set_extra_state(self, state: Tensor) -> None:
        record = json.loads(bytes(state.tolist()))
        if record["options"] != self.options:
            raise ValueError(f"the state is of a PCR with {record['options']}, not {self.options}")
        self.channels, self.report = tuple(record["channels"]), record["report"]
        self._tap.normalises = record.get("normalises", self._tap.normalises)

    def _source(self, name: str, batches: Batches, names: tuple[str, ...] | None) -> Source:
        device = self.correction.alpha.device
        return Source(name, batches, self.backbone, self._tap, device, len(names) if names else None, names)

    @contextlib.contextmanager
    def _fitting(self, seed: int) -> Iterator[None]:
        """Set the caller's modes and random state aside."""
        check_counts(0, seed=seed)
        device = self.correction.alpha.device
        with seeded(seed, device), full_precision(device), torch.inference_mode(False), torch.no_grad():
            yield

    def _check_fitted(self) -> None:
        if not self.channels:
            raise RuntimeError("this PCR has no weights yet: call fit, or load_state_dict")


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # even a `to` that does nothing shows in the latency


def _path(model: nn.Module, head: Any) -> Any:
    return next((name for name, module in model.named_modules() if module is head), head)
