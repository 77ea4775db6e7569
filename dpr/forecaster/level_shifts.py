"""Which series have just stepped to a new level. A model of windows forecasts those badly."""

import numpy as np
import pandas as pd

from dpr.forecaster.smoothing import deseasonalise, quietly

_SIDE = 3  # values on each side of a step; fewer are a spike
_CLEAR, _ABRUPT, _UNUSUAL = 3, 0.6, 3  # against the deviation left over, the step, and the usual change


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
    usual = np.abs(values[_SIDE:] - values[:-_SIDE]).mean(0) + 1e-12 * np.abs(values).max(0)
    return (step**2 > _CLEAR**2 * (window.var(0) - best)) & (
        jump > np.maximum(_ABRUPT * step, _UNUSUAL * usual)
    )
