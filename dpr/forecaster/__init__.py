"""Fit, use and keep a forecasting model, on tables. `api` holds the class, which joins the rest.

`dataset` cuts a table into windows, `networks` builds a network, `mixture` joins it to the other members,
`assessment` scores and calibrates the model, `fitted` holds the result, `prediction` forecasts with it,
`pcr_fitting` adds PCR, `summary` and `plotting` show it, and `run_writer` saves it.
"""

from dpr.forecaster.api import Forecaster

__all__ = ["Forecaster"]
