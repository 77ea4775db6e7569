"""Correct a pretrained Chronos-Bolt model for your own series with PCR, without changing its weights.

This needs `pip install chronos-forecasting`, and downloads a small model from Hugging Face.
"""

import pandas as pd
import torch
from chronos import ChronosBoltPipeline

from dpr import PCR

CONTEXT, HORIZON = 32, 8
NAMES = ["north", "south", "west"]


def batches(series):
    """Cut [series, steps] into batches of (contexts, targets, the series' name), oldest first."""
    windows = series.unfold(1, CONTEXT + HORIZON, 1)
    return [
        (rows[:, :CONTEXT], rows[:, CONTEXT:], name)
        for name, own in zip(NAMES, windows, strict=True)
        for rows in own.split(128)
    ]


# Each series has a cycle of its own, which a short context shows only in part.
torch.manual_seed(0)
phases = torch.arange(800) / torch.tensor([[24], [36], [50]]) % 1
series = 10 + 3 * phases + 0.1 * torch.randn(3, 800)

pipeline = ChronosBoltPipeline.from_pretrained("amazon/chronos-bolt-tiny")
pcr = PCR(pipeline.model)
report = pcr.fit(batches(series[:, :450]), batches(series[:, 450:650]))
print(f"On held-out validation windows, the MSE is {report['held_out_mse_ratio']:.2f} times the model's own.")

# The correction is a small file of its own.
pcr.save_correction("correction.safetensors")
corrected = PCR.load_correction(pipeline.model, "correction.safetensors").for_pipeline(pipeline)

table = pd.DataFrame(series.T.numpy(), pd.date_range("2024", periods=800, name="timestamp"), NAMES)


def test_errors(pipeline):
    """Each series' MSE on the last 150 steps."""
    errors = []
    for now in range(650, 800 - HORIZON, HORIZON):
        # The correction applies to contexts about as long as those that it was validated on.
        history = table[now - CONTEXT : now].reset_index().melt("timestamp", NAMES, "item_id", "target")
        forecast = pipeline.predict_df(history, prediction_length=HORIZON)
        forecast = forecast.pivot(index="timestamp", columns="item_id", values="predictions")
        errors.append(forecast - table[now : now + HORIZON])
    return pd.concat(errors).pow(2).mean()


errors = pd.DataFrame({"without PCR": test_errors(pipeline), "with PCR": test_errors(corrected)})
print(errors.round(3))
