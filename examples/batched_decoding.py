"""Decode a batch of streams whose prompts differ in length, and which are sometimes idle."""

import torch

from dpr import DPR

torch.manual_seed(0)
layer = DPR(64, causal=True, gamma=1.0)  # a new layer is the identity, so gamma stands in for training
layer.requires_grad_(False)

streams = torch.randn(3, 20, 64)  # every token that each stream will get
lengths = torch.tensor([8, 5, 2])
rows = torch.arange(3)

# The prompts go in together, padded on the right.
_, state = layer.step(streams[:, :8], mask=torch.arange(8) < lengths[:, None])

whole = layer(streams)
for tick in range(6):
    active = torch.rand(3) < 0.7  # an idle stream keeps its state
    token = streams[rows, lengths]
    y, state = layer.step(token[:, None], state, mask=active[:, None])
    torch.testing.assert_close(y[active, 0], whole[rows, lengths][active])
    lengths += active
    print(f"After tick {tick}, the streams hold {lengths.tolist()} tokens")
print("Every token got what it gets in its whole sequence")
