"""A Forecaster that fits in a moment."""

from dpr import Forecaster

QUICK = {"model": "dprnet", "horizon": 6, "lookback": 24, "epochs": 1, "model_options": {"d_model": 16}}
LINEAR = {"model": "dlinear", "model_options": {}}


def fit(frame, **options):
    return Forecaster(**QUICK | options).fit(frame, progress=False)
