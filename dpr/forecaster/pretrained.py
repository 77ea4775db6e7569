"""A pretrained Chronos model as a member, corrected by PCR for the series where validation supports that.

One forecast costs far more than any other member's, so it is fitted and scored on a sample of the windows.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dpr.forecaster.chronos_models import Origin
from dpr.forecaster.dataset import Dataset
from dpr.forecaster.members import DECILES, Context, Forecast, Member, widths_of
from dpr.pcr import PCR
from dpr.pcr.coverage import CONTEXT_TOLERANCE
from dpr.training.loop import progress_bar
from dpr.training.windows import Windows

PRETRAINED, WITHOUT_PCR = "pretrained", "pretrained_without_pcr"

_WORK = 1.1e12  # parameters times tokens in one pass over a part of the table: about 20 s of one core
_FEWEST_WINDOWS, _MOST_SCORED, _MOST_TRAINED = 2, 32, 1024
_FEWEST_FOR_PCR = 4  # windows; it has to hold some of validation's out
_BATCH_ROWS, _BATCH_STEPS = 64, 2**15
# An interval's half width at 80%, over its spread, until a table's own errors say otherwise.
_WIDTH_PER_SPREAD = 2.7


class _Row(NamedTuple):
    """One series at one origin."""

    window: int
    channel: int
    name: str
    past: Tensor  # from its first value within the context
    future: Tensor


@dataclass(frozen=True)
class Pretrained:
    origin: Origin
    pipeline_class: type
    pcr: PCR  # around the model, and unfitted where the table did not allow a correction
    most_windows: int  # of a part of the table, when it is calibrated or scored
    corrected: bool = True  # False leaves out a fitted correction, to show what it changes

    @classmethod
    def of(cls, pipeline: Any, origin: Origin, most_windows: int) -> Self:
        return cls(origin, type(pipeline), PCR(pipeline.model).eval(), most_windows)

    @property
    def context_length(self) -> int:
        return self.pipeline_class(self.pcr.backbone).model_context_length

    @property
    def validated_contexts(self) -> dict[str, range]:
        """For each series that is corrected, the lengths of context at which its correction holds."""
        if not (self.corrected and self.pcr.channels):
            return {}
        series = self.pcr.report["series"].items()
        return {name: _lengths_near(*facts["context"]) for name, facts in series if facts["alpha"]}

    def __call__(self, context: Context) -> Forecast:
        panel, horizon = context.panel, context.windows.horizon
        known = set(compress(panel.names, panel.places >= 0))
        validated = {name: lengths for name, lengths in self.validated_contexts.items() if name in known}
        # A history that is longer than validation supports is cut, and a shorter one is not corrected.
        limits = {name: lengths[-1] for name, lengths in validated.items()}
        rows_by_correction: dict[bool, list[_Row]] = {False: [], True: []}
        for row in _rows(context.windows, context.origins, panel.names, self.context_length, limits):
            rows_by_correction[len(row.past) in validated.get(row.name, ())].append(row)
        deciles = torch.full((len(context.origins), len(panel.names), horizon, len(DECILES)), torch.nan)
        for is_corrected, rows in rows_by_correction.items():
            for batch in _batched(rows):
                names, pasts = [row.name for row in batch], [row.past for row in batch]
                model = self.pcr.for_series(names) if is_corrected else self.pcr.backbone
                forecasts, _ = self.pipeline_class(model).predict_quantiles(pasts, horizon, DECILES)
                for row, forecast in zip(batch, forecasts, strict=True):
                    deciles[row.window, row.channel] = forecast.reshape(horizon, -1)
        deciles = deciles.to(context.inputs).permute(3, 0, 2, 1)
        widths = widths_of(deciles)
        return Forecast(deciles[DECILES.index(0.5)], widths[-1] / _WIDTH_PER_SPREAD, widths)

    def rivals(self) -> dict[str, Member]:
        """The model without its correction, if that is another forecaster."""
        return {WITHOUT_PCR: replace(self, corrected=False)} if self.validated_contexts else {}

    def correction(self) -> dict[str, Tensor]:
        """All of the PCR's state but the model's weights."""
        state = self.pcr.state_dict() if self.pcr.channels else {}
        return {key: tensor for key, tensor in state.items() if not key.startswith("backbone.")}

    def load_correction(self, correction: dict[str, Tensor]) -> Self:
        if correction:
            self.pcr.load_state_dict(self.pcr.backbone.state_dict(prefix="backbone.") | correction)
        return self

    def report(self) -> dict[str, Any]:
        corrected = list(self.validated_contexts) if self.pcr.channels else None
        return {"name": self.origin.name, "windows": self.most_windows, "corrected_series": corrected}


@contextlib.contextmanager
def fitting(
    pipeline: Any, origin: Origin, data: Dataset, windows: int | None, seed: int, progress: bool
) -> Iterator[Pretrained]:
    """Fit the member on at most so many `windows` of each part, and show its progress while it is scored."""
    affordable = _affordable_windows(pipeline, data)
    scored = windows or min(max(affordable, _FEWEST_WINDOWS), _MOST_SCORED)
    trained = min(windows or min(affordable, _MOST_TRAINED), len(data.training))
    validated, tested = min(scored, len(data.validation)), min(scored, len(data.test))
    in_one_step = data.task.horizon <= pipeline.model_prediction_length
    with_pcr = in_one_step and not data.short and min(trained, validated) >= _FEWEST_FOR_PCR
    member = Pretrained.of(pipeline, origin, scored)

    passes = validated + tested
    if with_pcr:  # it is fitted on the first two parts, and the test rows are also scored without it
        passes += trained + validated + tested
    bar = progress_bar(PRETRAINED, passes * len(data.channels.names), progress)

    def count(_: object, __: object, output: Any) -> None:
        bar.update(len(output.quantile_preds))

    with bar, member.pcr.backbone.register_forward_hook(count):
        if with_pcr:
            _fit_pcr(member, data, trained, seed)
        yield member
        bar.total = bar.n  # constant series, and a correction that changes nothing, take fewer


def _lengths_near(shortest: int, longest: int) -> range:
    return range(math.ceil(shortest / CONTEXT_TOLERANCE), int(longest * CONTEXT_TOLERANCE) + 1)


def _affordable_windows(pipeline: Any, data: Dataset) -> int:
    patch = pipeline.model.chronos_config.input_patch_stride
    steps = min(data.split.validation.stop, pipeline.model_context_length) + data.task.horizon
    parameters = sum(parameter.numel() for parameter in pipeline.model.parameters())
    return int(_WORK / (parameters * len(data.channels.names) * (steps / patch + 1)))


def _fit_pcr(member: Pretrained, data: Dataset, trained: int, seed: int) -> None:
    """Fit on the newest training windows, whose contexts are most like those that `predict` will send."""
    skipped = min(len(data.training) // 2, len(data.training) - trained)
    newest = data.training.within(slice(skipped, data.split.train.stop))
    parts = []
    for windows, most in ((newest, trained), (data.validation, member.most_windows)):
        origins = windows.target_rows.start + windows.drawn(most)
        rows = _rows(windows, origins, data.channels.names, member.context_length, {})
        parts.append([row for row in rows if row.future.isfinite().any()])
    # A series can be corrected only if it has windows in both parts.
    names = {row.name for row in parts[0]} & {row.name for row in parts[1]}
    if not names:
        return
    options = {}
    if patch := getattr(member.pcr.chronos_config, "output_patch_size", None):  # Bolt's horizon is fixed
        options["num_output_patches"] = math.ceil(data.task.horizon / patch)

    def as_batch(rows: list[_Row]) -> tuple[dict[str, Any], Tensor, list[str]]:
        pasts = pad_sequence([row.past for row in rows], True, padding_value=torch.nan, padding_side="left")
        targets = torch.stack([row.future for row in rows])
        return {"context": pasts, **options}, targets, [row.name for row in rows]

    training, validation = (
        [as_batch(batch) for batch in _batched([row for row in rows if row.name in names])] for rows in parts
    )
    member.pcr.fit(training, validation, seed=seed)


def _rows(
    windows: Windows, origins: Tensor, names: list[str], longest: int, limits: dict[str, int]
) -> list[_Row]:
    """Oldest first. A series that has yet to vary has no row: its last value is the forecast."""
    series, rows = windows.series.cpu(), []
    for window, origin in enumerate(origins.tolist()):
        for channel, name in enumerate(names):
            length = min(longest, limits.get(name, longest))
            past = series[max(0, origin - length) : origin, channel]
            known = past.isfinite()
            if known.any() and past[known].min() < past[known].max():
                first, future = known.nonzero()[0], series[origin : origin + windows.horizon, channel]
                rows.append(_Row(window, channel, name, past[first:], future))
    return rows


def _batched(rows: list[_Row]) -> list[list[_Row]]:
    longest = max((len(row.past) for row in rows), default=1)
    size = max(1, min(_BATCH_ROWS, _BATCH_STEPS // longest))
    return [rows[start : start + size] for start in range(0, len(rows), size)]
