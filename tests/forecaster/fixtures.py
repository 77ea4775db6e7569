"""Shared with the tests of the command line and of training."""

import numpy as np
import pandas as pd
import pytest

from tests.forecaster.quick import fit


@pytest.fixture(scope="session")
def waves():
    """Two noisy hourly cycles on very different scales. Shared, so copy it before changing it."""
    hours = np.arange(400)
    noise = np.random.default_rng(0).normal(size=(2, 400))
    return pd.DataFrame(
        {
            "date": pd.date_range("2024-01-01", periods=400, freq="h"),
            "load": 1000 + 50 * np.sin(2 * np.pi * hours / 12) + noise[0],
            "price": np.cos(2 * np.pi * hours / 8) + 0.02 * noise[1],
        }
    )


@pytest.fixture(scope="session")
def fitted(waves):
    return fit(waves, epochs=12, learning_rate=1e-2)
