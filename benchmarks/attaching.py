"""Time `attach_dpr`, and a call of an adapted model against one that calls the same layer by hand.

python -m benchmarks.attaching > benchmarks/results/attaching.json
"""

import copy
import json
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpr import DPR, PatchTST, attach_dpr, detach_dpr
from dpr.bench.machine import describe_machine
from dpr.bench.timing import median_seconds

CPU, HORIZON = torch.device("cpu"), 24
SHAPES = {"B L d": (1, 28, 40), "B C d L": (16, 19, 160, 30)}


class Host(nn.Module):
    """Only a head, which takes the last two axes."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Flatten(-2), nn.Linear(features, HORIZON, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x)


class ByHand(nn.Module):
    def __init__(self, head: nn.Module, layer: DPR, transposed: bool) -> None:
        super().__init__()
        self.head, self.dpr, self.transposed = head, layer, transposed

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.dpr(x.mT).mT if self.transposed else self.dpr(x))


def forward_and_backward(model: nn.Module, x: Tensor, leaves: list[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(model(x), leaves, dy)


def call_seconds(layout: str, shape: tuple[int, ...], compiled: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    transposed = layout.endswith("d L")
    host, x = Host(shape[-2] * shape[-1]), torch.randn(shape, requires_grad=True)
    head = copy.deepcopy(host.head)
    layer = attach_dpr(host, head="head", layout=layout, d_model=shape[-1 - transposed], gamma=1.0)
    models: dict[str, Any] = {"by hand": ByHand(head, layer, transposed), "attached": host}
    if compiled:
        models = {name: torch.compile(model, fullgraph=True, dynamic=False) for name, model in models.items()}
    with torch.no_grad():
        torch.testing.assert_close(*(model(x) for model in models.values()))
        inference = median_seconds({name: partial(model, x) for name, model in models.items()}, CPU, 0.6)
    dy = torch.randn(*shape[:-2], HORIZON)
    steps = {
        name: partial(forward_and_backward, m, x, [x, *m.parameters()], dy) for name, m in models.items()
    }
    training = median_seconds(steps, CPU, 0.6)
    return {
        "layout": layout,
        "shape": shape,
        "compiled": compiled,
        "inference": inference,
        "training": training,
    }


def attach_seconds() -> dict[str, float]:
    """To attach and to detach."""

    def both(model: nn.Module, head: str | None) -> None:
        attach_dpr(model, head=head)
        detach_dpr(model)

    deep = nn.Sequential(*(nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))) for _ in range(250)))
    calls = {
        "PatchTST": partial(both, PatchTST(96, 96, 7), None),
        "5,000 layers": partial(both, deep, "249.19"),
    }
    return median_seconds(calls, CPU, 0.2)


if __name__ == "__main__":
    calls = [call_seconds(*case, compiled) for case in SHAPES.items() for compiled in (False, True)]
    print(json.dumps({"machine": describe_machine(), "attach": attach_seconds(), "calls": calls}, indent=1))
