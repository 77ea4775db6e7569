"""Use DPR in a model of your own, on sequences of different lengths.

The task is to tell whether a noisy sequence is a slow wave or a fast one. No single token shows that, so the
model depends on the layer's view of each token's neighbours.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from dpr import DPR, orthogonal_loss


class Classifier(nn.Module):
    def __init__(self, d_model=32):
        super().__init__()
        self.embed = nn.Linear(1, d_model)
        self.dpr = DPR(d_model)
        self.head = nn.Linear(d_model, 2)

    def forward(self, sequences):
        lengths = torch.tensor([len(each) for each in sequences])
        x = pad_sequence(sequences, batch_first=True)  # [batch, longest]
        mask = torch.arange(x.shape[1]) < lengths[:, None]  # true for real tokens
        tokens = self.dpr(self.embed(x[..., None]), mask=mask)
        return self.head((tokens * mask[..., None]).sum(1) / lengths[:, None])


def draw_batch(size):
    labels, lengths = torch.randint(2, (size,)), torch.randint(16, 48, (size,))
    waves = [torch.sin((0.4 + label) * torch.arange(n)) for label, n in zip(labels, lengths, strict=True)]
    return [wave + 0.2 * torch.randn_like(wave) for wave in waves], labels


torch.manual_seed(0)
model = Classifier()

# Adam's weight decay would switch the layer off, so its parameters get a group without any.
others = [*model.embed.parameters(), *model.head.parameters()]
groups = [{"params": others}, {"params": model.dpr.parameters(), "weight_decay": 0.0}]
optimizer = torch.optim.Adam(groups, lr=0.02, weight_decay=1e-4)

for _ in range(60):
    sequences, labels = draw_batch(32)
    loss = F.cross_entropy(model(sequences), labels) + 1e-4 * orthogonal_loss(model)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    sequences, labels = draw_batch(200)
    logits = model(sequences)
    accuracy = (logits.argmax(-1) == labels).float().mean()
    shortest = min(range(200), key=lambda i: len(sequences[i]))
    difference = (model([sequences[shortest]]) - logits[shortest]).abs().max()

print(f"Accuracy on new sequences: {accuracy:.0%}")
print(f"Padding changed the shortest sequence's logits by {difference:.1e}")
