"""What PCR gains and costs: `python -m benchmarks.pcr`, and `python -m benchmarks.pcr.adam`."""
