"""Run a causal DPR layer on a stream, a few tokens at a time, and get what the whole sequence would give."""

import torch

from dpr import DPR

torch.manual_seed(0)
# A new layer is the identity. A non-zero gamma stands in for training here.
layer = DPR(64, causal=True, gamma=1.0)
x = torch.randn(4, 100, 64)  # [streams, length, features]

with torch.no_grad():
    whole = layer(x)

    state, outputs = None, []
    for chunk in x.split([60, 1, 1, 38], dim=1):  # chunks may have any length
        y, state = layer.step(chunk, state)
        outputs.append(y)

difference = (torch.cat(outputs, dim=1) - whole).abs().max()
print(f"The chunks differ from the whole sequence by {difference:.1e}")
print(f"The state keeps the last {state.shape[1]} inputs of each stream, however long the stream gets")
