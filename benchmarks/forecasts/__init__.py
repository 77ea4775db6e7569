"""How accurate the forecasts are, and what the commands cost."""
