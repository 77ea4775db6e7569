"""Add a correction to a backbone's forecast, in the rows for which it was validated.

The choice of rows is made with tensors alone, so that a compiled or exported model makes it too.
"""

from typing import Any

import torch
from torch import Tensor

from dpr.common.tracing import is_tracing
from dpr.hosts.tap import Reading
from dpr.pcr import coverage
from dpr.pcr.correction import Correction, of_rows
from dpr.pcr.series import check_rows

_OUT_OF_RANGE = "series_index has positions past the end of `channels`; call `add_channels` for new series"


def corrected_output(
    correction: Correction, reading: Reading, index: Tensor | None, reasons: list[str]
) -> Any:
    """The backbone's output, corrected. `reasons` gains a sentence for each cause of an uncorrected row.

    `index` has each row's channel, or one for all. Without it, the forecast holds every channel in order.
    """
    forecast, known = reading.forecast, len(correction.alpha)
    rows, steps, width = forecast.shape
    if index is not None:
        check_rows(index.shape[0], rows, width)
    elif width != known:
        raise ValueError(
            f"the input has {width} channels, but this PCR has weights for {known}; "
            "use `select` for some of them, and `add_channels` for new ones"
        )
    if misfit := _misfit(correction, steps, reading.features.shape[2]):
        reasons.append(misfit)
        return reading.with_forecast(forecast)

    channels = None
    applies = None  # [B, C], or None for every row
    if index is not None:
        index = index.to(forecast.device)[:, None]
        channels = index.clamp(0, known - 1)
        applies = channels == index
        if _any(index >= known):
            reasons.append(_OUT_OF_RANGE)
    if reading.conditions is not None:
        wanted = of_rows(correction.alpha, channels) > 0
        if applies is not None:
            wanted = wanted & applies
        near, alike = coverage.compare(of_rows(correction.validated, channels), reading.conditions)
        applies = wanted & near & alike
        if _any(wanted & ~near):
            reasons.append(coverage.context_advice(correction.validated[correction.alpha > 0]))
        if _any(wanted & ~alike):
            reasons.append(coverage.GROUP_ADVICE)

    dtype = correction.alpha.dtype
    scale = None if reading.scale is None else reading.scale.to(dtype)
    change = correction(reading.features.to(dtype), scale, channels)
    if applies is not None:
        change = change.where(applies[..., None], 0)
    return reading.with_forecast((forecast + change.mT).to(forecast.dtype))


def _misfit(correction: Correction, steps: int, features: int) -> str:
    horizon, fitted_features = correction.up.shape[2], correction.down.shape[2]
    if steps != horizon:
        return f"the forecast has {steps} steps, but this PCR was fitted for {horizon}; fit at that horizon"
    if features != fitted_features:
        return "the head's input has another size than in the fit; send contexts as long as the fit's"
    return ""


def _any(rows: Tensor) -> bool:
    """Whether to warn of these rows, which a compiled or traced model cannot do."""
    return not (torch.compiler.is_compiling() or is_tracing()) and bool(rows.any())
