"""Fit, use and keep a forecasting model, on tables. `api` holds the class, which joins the rest.

`dataset` cuts a table into windows. `members` forecast from them, and a `mixture` joins their forecasts.
`calibration` chooses its weights and `intervals`, `assessment` scores it, and `fitted` holds the result.
`prediction` and `evaluation` use that on other tables, `pcr_fitting` adds PCR to it, `summary` and `plotting`
show it, and `run_writer` saves it.
"""

from dpr.forecaster.api import Forecaster

__all__ = ["Forecaster"]
