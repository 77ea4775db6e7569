"""The forecaster against AutoTheta, AutoETS and zero-shot Chronos-2. See docs/forecasting.md."""
