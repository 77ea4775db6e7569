"""Time a DPRNet training step against the same network in plain eager PyTorch.

`python -m benchmarks.kernels.step` prints the seconds as JSON.
"""

import copy
import json
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.kernels.gpu.training import HORIZON, LOOKBACK, windows
from dpr import DPR, DPRNet, orthogonal_loss
from dpr.bench.baselines import conv1d_form
from dpr.bench.cases import default_device
from dpr.bench.machine import describe_machine
from dpr.bench.timing import median_seconds


class EagerDPR(DPR):
    """The layer as its paper writes it."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        convs = {"conv_weights": list(self.conv_weights), "conv_biases": list(self.conv_biases)}
        rest = dict(self.named_parameters(recurse=False))
        return conv1d_form(x=x.flatten(0, -3), causal=self.causal, **convs, **rest).view_as(x)


def plain(model: nn.Module) -> nn.Module:
    """A copy with the same weights, made of PyTorch's own operations."""
    copied = copy.deepcopy(model)
    for module in copied.modules():
        for slow, kind in ((EagerDPR, DPR), (nn.Dropout, nn.Dropout)):
            if isinstance(module, kind):
                module.__class__ = slow
    return copied


def stepper(model: nn.Module, inputs: Tensor, targets: Tensor) -> Callable[[], None]:
    optimiser = torch.optim.Adam(model.train().parameters(), fused=True)

    def step() -> None:
        (F.l1_loss(model(inputs), targets) + 1e-4 * orthogonal_loss(model)).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def compare(d_model: int, batch: int, channels: int, device: torch.device) -> dict[str, float]:
    data = windows(batch, channels, device)
    ours = DPRNet(LOOKBACK, HORIZON, channels, d_model=d_model, gamma=1.0).to(device).eval()
    models = {"plain": plain(ours), "ours": ours}
    torch.testing.assert_close(*(model(data[0]) for model in models.values()), atol=1e-4, rtol=1e-4)
    seconds = median_seconds({name: stepper(model, *data) for name, model in models.items()}, device, 4.0)
    sizes = {"d_model": d_model, "batch": batch, "channels": channels}
    return sizes | seconds | {"speed_up": seconds["plain"] / seconds["ours"]}


if __name__ == "__main__":
    device = default_device()
    rows = [compare(*sizes, device) for sizes in ((256, 32, 7), (64, 32, 7), (64, 16, 1), (64, 12, 321))]
    print(json.dumps({"machine": describe_machine(), "step_seconds": rows}, indent=1))
