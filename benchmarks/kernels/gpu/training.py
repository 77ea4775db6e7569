"""Trains DPRNet briefly on one back end: does it follow the reference, and what does DPR add to a step?"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpr import DPRNet
from dpr.bench.cases import default_device, half_dtype
from dpr.bench.compare import autocast
from dpr.bench.timing import back_to_back_seconds

LOOKBACK = HORIZON = 96
# On the loss at each step, relative.
TOLERANCE = 1e-4


def windows(batch: int, channels: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Noisy waves of many periods."""
    generator = torch.Generator().manual_seed(0)
    period, phase = 8 + 40 * torch.rand((2, batch, 1, channels), generator=generator)
    waves = torch.sin(2 * torch.pi * torch.arange(LOOKBACK + HORIZON)[:, None] / period + phase)
    series = (waves + 0.3 * torch.randn(waves.shape, generator=generator)).to(device)
    return series[:, :LOOKBACK], series[:, LOOKBACK:]


def trainer(data: tuple[Tensor, Tensor], dtype: torch.dtype, **options: Any) -> Callable[[], Tensor]:
    """A function that takes one step and returns its loss."""
    inputs, targets = data
    torch.manual_seed(0)
    model = DPRNet(LOOKBACK, HORIZON, inputs.shape[-1], **options).to(inputs.device)
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def step() -> Tensor:
        with autocast(dtype, inputs.device):
            loss = F.mse_loss(model(inputs), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def losses(backend: str, device: torch.device, steps: int) -> list[float]:
    # gamma starts at 1: from 0, a wrong kernel would hardly move the loss.
    step = trainer(windows(8, 3, device), torch.float32, d_model=64, dropout=0.0, gamma=1.0, backend=backend)
    return [step().item() for _ in range(steps)]


def added_to_a_step(backend: str, device: torch.device, channels: int) -> dict[str, float]:
    dtype = half_dtype(device) if device.type == "cuda" else torch.float32
    data = windows(32, channels, device)
    steps = {"with": trainer(data, dtype, backend=backend), "without": trainer(data, dtype, use_dpr=False)}
    for step in steps.values():
        step()  # compiles, and makes the optimiser's state
    seconds = {name: back_to_back_seconds(step, device) for name, step in steps.items()}
    return {"channels": channels, **seconds, "added": seconds["with"] / seconds["without"] - 1}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--channels", type=int, nargs="*", default=[7, 862], help="of the timed steps")
    args = parser.parse_args(argv)
    device = torch.device("cpu") if args.backend == "cpu" else default_device()

    fused, reference = (
        torch.tensor(losses(name, device, args.steps)) for name in (args.backend, "reference")
    )
    gap = float((fused / reference - 1).abs().max())
    print(json.dumps({"first_loss": fused[0].item(), "last_loss": fused[-1].item(), "gap_to_reference": gap}))
    for channels in args.channels:
        print(json.dumps(added_to_a_step(args.backend, device, channels)))
    return 0 if gap <= TOLERANCE and fused[-1] < fused[0] else 1


if __name__ == "__main__":
    raise SystemExit(main())
