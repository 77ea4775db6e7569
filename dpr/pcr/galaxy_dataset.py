"""GalaxyTS: synthetic channels whose best shared and channel-specific forecast errors are known exactly.

A reconstruction from the outline in PCR's paper. There are four echoes u[t] = rho * u[t - delay] + noise, of
unit variance, with rho = 0.6 + 0.3 s. Channel c is of family c % 4, and sums its own draw of each echo: a
share (1 - s) / 4 of its variance comes from each, and s more from its family's. s is the separation.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from dpr.common.checks import check_counts
from dpr.common.messages import argument

DELAYS = (24, 40, 56, 72)
MOST_VALUES = 10**9  # 4 GB of series
MOST_WINDOW = 8192  # the exact errors take the cube of look-back + horizon
_BLOCK = 2**16  # values spelled at a time, so that their text stays in the cache


def generate(separation: float, channels: int = 512, steps: int = 12_000, seed: int = 0) -> np.ndarray:
    """Return [steps, channels] in fp32, stationary from the first row."""
    check_counts(channels=channels, steps=steps)
    check_counts(0, seed=seed)
    if channels * steps > MOST_VALUES:
        raise ValueError(f"{channels:,} channels of {steps:,} steps are over {MOST_VALUES:,} values")
    rho, shares = _mixture(separation)
    generator = np.random.default_rng(seed)
    series = np.zeros((steps, channels), np.float32)
    for family, family_shares in enumerate(shares):
        columns = series[:, family :: len(DELAYS)]
        for delay, share in zip(DELAYS, family_shares, strict=True):
            if share == 0:
                continue
            echo = generator.standard_normal((-(-steps // delay), delay, columns.shape[1]), np.float32)
            echo[1:] *= (1 - rho**2) ** 0.5
            for before, period in pairwise(echo):
                period += rho * before
            columns += float(share) ** 0.5 * echo.reshape(len(echo) * delay, -1)[:steps]
    return series


def exact_errors(
    separation: float, channels: int = 512, lookback: int = 96, horizon: int = 96
) -> dict[str, float]:
    """The least MSE of a forecast from a channel's own look-back.

    "shared_mse" is for one linear map that serves all channels, and "specific_mse" for a map each.
    """
    check_counts(channels=channels, lookback=lookback, horizon=horizon)
    if lookback + horizon > MOST_WINDOW:
        raise ValueError(f"lookback + horizon is {lookback + horizon:,}, but at most {MOST_WINDOW:,} works")
    rho, shares = _mixture(separation)
    lags, delays = np.arange(lookback + horizon), np.array(DELAYS)[:, None]
    autocovariances = shares @ np.where(lags % delays == 0, rho ** (lags // delays), 0)  # [family, lag]
    sizes = np.array([len(range(family, channels, len(DELAYS))) for family in range(len(DELAYS))]) / channels
    distances: np.ndarray = abs(lags[:lookback, None] - lags)

    def least_error(autocovariance: np.ndarray) -> float:
        past, future = np.split(autocovariance[distances], [lookback], axis=1)
        return float(autocovariance[0] - (future * np.linalg.solve(past, future)).sum() / horizon)

    return {
        "shared_mse": least_error(sizes @ autocovariances),
        "specific_mse": float(sizes @ [least_error(each) for each in autocovariances]),
    }


def as_csv(series: np.ndarray) -> Iterator[bytes]:
    """The pieces of a CSV file with four decimals, which adds 1e-9 to an MSE.

    That leaves only about 100,000 numbers, so each is spelled once and then looked up.
    """
    steps, channels = series.shape
    yield ",".join(f"c{channel}" for channel in range(channels)).encode() + b"\n"
    low, high = (round(float(value) * 1e4) for value in (series.min(), series.max()))
    spellings = np.array([b"%9.4f," % (units / 1e4) for units in range(low, high + 1)])
    for block in np.array_split(series, min(steps, 1 + series.size // _BLOCK)):
        text = spellings[np.rint(block.astype(float) * 1e4).astype(int) - low].view(np.uint8)
        text[:, -1] = ord("\n")
        yield text.tobytes().translate(None, b" ")


def _mixture(separation: float) -> tuple[float, np.ndarray]:
    """rho, and the share [family, echo] of a channel's variance."""
    if not 0 <= separation <= 1:
        raise ValueError(f"{argument('separation')} is {separation}, but should be from 0 to 1")
    return 0.6 + 0.3 * separation, (1 - separation) / len(DELAYS) + separation * np.eye(len(DELAYS))
