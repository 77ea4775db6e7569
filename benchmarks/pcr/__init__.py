"""What PCR gains and costs: `python -m benchmarks.pcr`."""
