"""Which columns hold numbers, how those are written, and which of them stand for a missing value."""
