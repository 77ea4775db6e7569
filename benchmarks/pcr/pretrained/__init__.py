"""PCR, DPR, tuning the head and LoRA on pretrained forecasters: `python -m benchmarks.pcr.pretrained`."""
