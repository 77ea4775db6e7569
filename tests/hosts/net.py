"""The smallest model of a user's own."""

from torch import nn

from tests.hosts.zoo import D

P = 3


def contiguous(h):
    return h.contiguous()


class Net(nn.Module):
    """Hands its head whatever `arrange` makes of the hidden state [B, C, P, D]."""

    def __init__(self, head=None, arrange=contiguous):
        super().__init__()
        self.embed, self.head, self.spare = nn.Linear(D, D), head or nn.Linear(D, 2), nn.Linear(D, D)
        self.arrange = arrange

    def forward(self, x):
        return self.head(self.arrange(self.embed(x)))
