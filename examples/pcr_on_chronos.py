"""Correct a pretrained Chronos-Bolt model for your own series with PCR, without changing its weights.

This needs `pip install chronos-forecasting`, and downloads a small model from Hugging Face.
"""

import torch
from chronos import ChronosBoltPipeline

from dpr import PCR

LOOKBACK, HORIZON = 32, 8
NAMES = ["north", "south", "west"]


def batches(series):
    """Cut [series, steps] into batches of (contexts, targets, the series' name for each row)."""
    spans = series.unfold(1, LOOKBACK + HORIZON, 1)
    return [
        (rows[:, :LOOKBACK], rows[:, LOOKBACK:], [name] * len(rows))
        for name, own in zip(NAMES, spans, strict=True)
        for rows in own.split(128)
    ]


# Each series has a cycle of its own, which a short context shows only in part.
torch.manual_seed(0)
phases = torch.arange(800) / torch.tensor([[24], [36], [50]]) % 1
series = 10 + 3 * phases + 0.1 * torch.randn(3, 800)
training, validation, test = (batches(part) for part in series.split([450, 200, 150], dim=1))

pipeline = ChronosBoltPipeline.from_pretrained("amazon/chronos-bolt-tiny")
pcr = PCR(pipeline.model)
pcr.fit(training, validation)

# The correction is a small file of its own.
pcr.save_correction("correction.safetensors")
pcr = PCR.load_correction(pipeline.model, "correction.safetensors")


def squared_error(pipeline, contexts, targets):
    quantiles, _ = pipeline.predict_quantiles(contexts, HORIZON, quantile_levels=[0.5])
    return (quantiles[..., 0] - targets).square().mean().item()


errors = {}
for contexts, targets, names in test:  # each series has one batch of test windows
    corrected = ChronosBoltPipeline(pcr.for_series(names))
    before, after = errors[names[0]] = [
        squared_error(each, contexts, targets) for each in (pipeline, corrected)
    ]
    print(f"{names[0]}: test MSE {before:.3f} without PCR, and {after:.3f} with it")
