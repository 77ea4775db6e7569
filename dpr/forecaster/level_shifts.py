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
    if (length := min(len(values), lookback + _SIDE)) < 2 * _SIDE:
        return np.zeros(values.shape[1], bool)
    values = deseasonalise(values, season or 1)[0]
    window = values[-length:] - values[-length:].mean(0)
    before = np.arange(_SIDE, length - _SIDE + 1)  # the rows before each step that is tried
    explained = window.cumsum(0)[before - 1] ** 2 / (before * (length - before))[:, None]
    at, best = before[explained.argmax(0)], explained.max(0)
    step = length * np.sqrt(best / (at * (length - at)))
    around = np.take_along_axis(window, at + np.arange(-_SIDE, _SIDE)[:, None], 0)
    jump = np.abs(np.median(around[_SIDE:], 0) - np.median(around[:_SIDE], 0))
    lag, rounding = length // 2, 1e-12 * np.abs(values).max(0)
    usual = np.median(np.abs(values[lag:] - values[:-lag]), 0) + rounding
    left_over = np.sqrt((window.var(0) - best).clip(0))
    return (step > _CLEAR * np.maximum(left_over, usual)) & (jump > _ABRUPT * step)
