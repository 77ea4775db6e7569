"""Which series have just stepped to a new level. A model of windows forecasts those badly."""

import numpy as np
import pandas as pd

from dpr.forecaster.smoothing import deseasonalise, quietly

_SIDE = 3  # values on each side of a step; fewer are a spike
_CLEAR = 3  # a step is this many times the deviation that is left, and the usual change over half a window
_ABRUPT = 0.5  # of the step is taken at once


@quietly()
def level_shifted(values: np.ndarray, lookback: int, season: int | None) -> np.ndarray:
    """[C]: whether the last `lookback` rows, without their season, are one sudden step and little else."""
    values = pd.DataFrame(values[-4 * max(lookback, season or 0) :]).ffill().bfill().fillna(0).to_numpy()
    length = min(len(values), lookback + _SIDE)
    if length < 2 * _SIDE:
        return np.zeros(values.shape[1], bool)
    values = deseasonalise(values, season or 1)[0]
    window = values[-length:] - values[-length:].mean(0)
    row, step, unexplained = _best_step(window)

    around = np.take_along_axis(window, row + np.arange(-_SIDE, _SIDE)[:, None], 0)
    jump = np.abs(np.median(around[_SIDE:], 0) - np.median(around[:_SIDE], 0))
    lag, rounding = length // 2, 1e-12 * np.abs(values).max(0)
    usual_change = np.median(np.abs(values[lag:] - values[:-lag]), 0) + rounding
    return (step > _CLEAR * np.maximum(unexplained, usual_change)) & (jump > _ABRUPT * step)


def _best_step(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first row after each channel's least-squares step, its size, and the deviation that it leaves."""
    length = len(centred)
    rows = np.arange(_SIDE, length - _SIDE + 1)
    variances = centred.cumsum(0)[rows - 1] ** 2 / (rows * (length - rows))[:, None]  # that each explains
    row, explained = rows[variances.argmax(0)], variances.max(0)
    size = length * np.sqrt(explained / (row * (length - row)))
    return row, size, np.sqrt((centred.var(0) - explained).clip(0))
