"""Fit, use and keep a forecasting model, on tables.

`dataset` cuts a table into windows, `networks` builds the model, `assessment` scores and calibrates it,
`fitted` holds the result, `prediction` forecasts with it, `correcting` adds PCR, `summary` and `pictures`
show it, and `api` joins them.
"""

from dpr.forecaster.api import Forecaster

__all__ = ["Forecaster"]
