"""A Chronos pipeline whose `predict_df` tells PCR which series each row is.

Both of Chronos's `predict_df` methods order the series by first appearance, and hand them in that order to
`predict_quantiles`: Chronos-Bolt a batch at a time, and Chronos-2 all at once.
"""

import copy
import functools
import inspect
import math
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from dpr.hosts.module_paths import attribute_at
from dpr.pcr.coverage import warn_uncorrected
from dpr.pcr.series import index_of_series, series_names

_PAST_HORIZON = "steps past the model's own horizon were not validated; ask for a shorter prediction_length"


def corrected_pipeline(pcr: Any, pipeline: Any) -> Any:
    config = attribute_at(pipeline, "model.chronos_config")
    if config is None or type(config) is not type(attribute_at(pcr, "chronos_config")):
        raise TypeError("for_pipeline takes a Chronos-Bolt or Chronos-2 pipeline, and a PCR of its model")
    # A subclass would take the place of the original in Chronos's registry of pipelines.
    corrected = copy.copy(pipeline)
    corrected.model = corrected.inner_model = pcr
    corrected.predict_df = functools.partial(_predict_df, corrected)
    if hasattr(pipeline, "fit"):  # Chronos-2's
        corrected.fit = _refuse_to_train
    return corrected


def _refuse_to_train(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "a pipeline's fit trains the model, but a PCR's backbone is frozen: call it on the original "
        "pipeline, and then fit a PCR on the result"
    )


def _predict_df(corrected: Any, /, df: Any, *args: Any, **kwargs: Any) -> Any:
    pipeline = copy.copy(corrected)  # for this call alone, so that threads share nothing
    del pipeline.predict_df  # which leaves Chronos's own
    call = inspect.signature(pipeline.predict_df).bind(df, *args, **kwargs)
    call.apply_defaults()
    column, targets = call.arguments["id_column"], call.arguments["target"]
    if column not in df.columns:
        raise ValueError(f"df has no column {column!r}: pass id_column=")
    ids = series_names(df[column].drop_duplicates())
    reasons: list[str] = []
    index = _index(pipeline.model, ids, targets if isinstance(targets, list) else [targets], reasons)
    pipeline.predict_quantiles = _Batches(pipeline, index, reasons).predict_quantiles
    forecast = pipeline.predict_df(df, *args, **kwargs)
    if series_names(forecast[column].drop_duplicates()) != ids:
        raise RuntimeError("this version of Chronos reorders the series: sort df by its id column")
    warn_uncorrected(reasons)
    return forecast


def _index(pcr: Any, ids: list[str], targets: list[str], reasons: list[str]) -> Tensor:
    """[ids, targets]: positions in the PCR's channels. With several targets, a series is named id/target."""
    if not pcr._fitted().by_row:
        if len(pcr.channels) > 1:
            raise ValueError("this PCR has several channels, but its fit named no series: `select` one")
        return torch.zeros(len(ids), len(targets), dtype=torch.long)
    names = ids if len(targets) == 1 else [f"{name}/{target}" for name in ids for target in targets]
    return index_of_series(names, pcr.channels, reasons).view(len(ids), len(targets))


class _Batches:
    """Forecasts one frame's series in order, and gives the model of each batch its rows' positions."""

    def __init__(self, pipeline: Any, index: Tensor, reasons: list[str]) -> None:
        self._pipeline, self._pcr, self._reasons = copy.copy(pipeline), pipeline.model, reasons
        self._waiting = index  # [series, targets]

    def predict_quantiles(self, inputs: Any, **options: Any) -> Any:
        if "batch_size" not in options:  # Chronos-Bolt
            return self._predict(inputs, 1, options)
        rows = len(inputs[0]["context"])  # of each series: its targets, and then its covariates
        size = math.ceil(options["batch_size"] / rows)  # as Chronos-2 would batch them
        quantiles, means = [], []
        for start in range(0, len(inputs), size):
            more_quantiles, more_means = self._predict(inputs[start : start + size], rows, options)
            quantiles += more_quantiles
            means += more_means
        return quantiles, means

    def _predict(self, inputs: Any, rows: int, options: dict[str, Any]) -> Any:
        targets, self._waiting = self._waiting[: len(inputs)], self._waiting[len(inputs) :]
        index = F.pad(targets, (0, rows - targets.shape[1]), value=-1).flatten()
        self._pipeline.model = _OneBatch(self._pcr, index, self._reasons)
        return self._pipeline.predict_quantiles(inputs, **options)


class _OneBatch:
    """The model for one batch. Any call after the first goes on from the model's own forecasts."""

    def __init__(self, pcr: Any, index: Tensor, reasons: list[str]) -> None:
        self._pcr, self._index, self._reasons, self._called = pcr, index, reasons, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pcr, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._called:
            self._reasons.append(_PAST_HORIZON)
            return self._pcr.backbone(*args, **kwargs)
        self._called = True
        return self._pcr._forecast(args, kwargs | {"series_index": self._index}, self._reasons)
