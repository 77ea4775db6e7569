"""Fit a forecaster to a table, forecast the next week with an interval, and save the run."""

import numpy as np
import pandas as pd

from dpr import Forecaster

# Any DataFrame with a column for each series will do, and so will the path of a CSV, Parquet or Excel file.
days = pd.date_range("2024-01-01", periods=140, name="day")
weekend = (days.day_of_week >= 5)[:, None]
sales = np.random.default_rng(0).poisson(np.where(weekend, [180, 30], [100, 70]))
table = pd.DataFrame(sales, index=days, columns=["shop", "online"])

forecaster = Forecaster(horizon=7, epochs=20).fit(table)
print(forecaster.summary())

forecaster.save("runs/sales", overwrite=True)
forecast = Forecaster.load("runs/sales").predict(table, level=80)
print(forecast.round())
