"""Which columns hold the time (`columns`), and how it is spelled (`time_format`)."""
