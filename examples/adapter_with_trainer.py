"""Add DPR to a Hugging Face forecaster, train it with the Trainer, and load it again.

This needs `pip install transformers accelerate`.
"""

import torch
from transformers import PatchTSTConfig, PatchTSTForPrediction, Trainer, TrainingArguments

from dpr import attach_dpr
from dpr.adapter import load_pretrained

LOOKBACK, HORIZON = 48, 12


def windows(series):
    """Cut [steps, channels] into the samples that PatchTST takes."""
    spans = series.unfold(0, LOOKBACK + HORIZON, 1).mT
    return [{"past_values": span[:LOOKBACK], "future_values": span[LOOKBACK:]} for span in spans]


torch.manual_seed(0)
series = torch.sin(torch.arange(600)[:, None] / torch.tensor([2.0, 4.0])) + 0.1 * torch.randn(600, 2)

config = PatchTSTConfig(
    num_input_channels=2, context_length=LOOKBACK, prediction_length=HORIZON, patch_length=8, patch_stride=8,
    d_model=32, ffn_dim=64, num_hidden_layers=1, pooling_type=None,
)  # fmt: skip
model = PatchTSTForPrediction(config)  # or PatchTSTForPrediction.from_pretrained(...)
attach_dpr(model)  # before the Trainer makes its optimiser

arguments = TrainingArguments("runs/adapter", max_steps=40, learning_rate=0.01, save_strategy="no")
Trainer(model, arguments, train_dataset=windows(series[:500])).train()

model.save_pretrained("runs/adapter")
loaded = load_pretrained(PatchTSTForPrediction, "runs/adapter")  # this attaches the layer again

past, future = series[-LOOKBACK - HORIZON : -HORIZON], series[-HORIZON:]
with torch.no_grad():
    forecast = loaded(past_values=past[None]).prediction_outputs[0]
error = (forecast - future).square().mean()
print(f"MSE on the last window: {error:.3f}, where the series' variance is {series.var():.3f}")
print(f"The layer's strength, gamma, went from 0 to {loaded.dpr.gamma.item():.3f}")
