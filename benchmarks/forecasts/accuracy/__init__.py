"""The default forecast against statsforecast's AutoETS and AutoTheta. See docs/forecasting.md."""
