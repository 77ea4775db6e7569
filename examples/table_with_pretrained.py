"""Add a pretrained Chronos model to the forecaster's mixture, corrected by PCR where validation supports it.

This needs `pip install '.[pretrained]'`, and downloads a small model from Hugging Face.
"amazon/chronos-2" is more accurate, and takes longer.
"""

import numpy as np
import pandas as pd

from dpr import Forecaster

days = pd.date_range("2024-01-01", periods=210, name="day")
weekend = (days.day_of_week >= 5)[:, None]
sales = np.random.default_rng(0).poisson(np.where(weekend, [180, 30], [100, 70]))
table = pd.DataFrame(sales, index=days, columns=["shop", "online"])

forecaster = Forecaster(horizon=7, pretrained="amazon/chronos-bolt-tiny", epochs=10).fit(table)
print(forecaster.summary())

# The run holds the model's name and its correction. The weights stay in Hugging Face's cache.
forecaster.save("runs/pretrained", overwrite=True)
forecast = Forecaster.load("runs/pretrained").predict(table, level=80)
print(forecast.round())
