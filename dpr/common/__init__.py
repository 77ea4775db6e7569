"""The few helpers that the model layer and the forecaster both use. They need nothing but torch."""
