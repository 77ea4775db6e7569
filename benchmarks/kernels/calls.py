"""Time each way to call the DPR op, against PyTorch's best compiled form and against its own limits.

`python -m benchmarks.kernels.calls` prints the seconds as JSON.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dpr import DPR
from dpr.bench.baselines import shifted_sums_form
from dpr.bench.cases import Case, default_device
from dpr.bench.machine import describe_machine
from dpr.bench.timing import median_seconds
from dpr_kernels import fused_dpr

CASE = Case(1, 12, 64)
BASELINE = "compiled PyTorch"
Way = Callable[[Tensor], Tensor]


def ways_in(layer: DPR) -> dict[str, Way]:
    """Each computes the layer, from its own parameters."""
    convs = {"conv_weights": list(layer.conv_weights), "conv_biases": list(layer.conv_biases)}
    arguments = {**convs, **dict(layer.named_parameters(recurse=False)), "causal": False}

    def op(x: Tensor) -> Tensor:
        return fused_dpr(x, **arguments)  # type: ignore[arg-type]

    def plain(x: Tensor) -> Tensor:
        return shifted_sums_form(x=x, **arguments)

    torch.compiler.reset()
    ways: dict[str, Way] = {BASELINE: torch.compile(plain, fullgraph=True, dynamic=False)}
    for name, way in (("fused_dpr", op), ("DPR", layer)):
        ways[name] = way
        ways[f"{name}, compiled"] = torch.compile(way, fullgraph=True, dynamic=False)
        ways[f"{name}, compiled with dynamic shapes"] = torch.compile(way, fullgraph=True, dynamic=True)
    return ways


def measure(case: Case, device: torch.device) -> dict[str, dict[str, float]]:
    torch.manual_seed(0)
    layer = DPR(case.channels, case.patterns, case.kernels, gamma=10.0, device=device)
    x = case.arguments(device)["x"]
    ways, leaves, dy = ways_in(layer), [x, *layer.parameters()], torch.randn_like(x)

    def forward(way: Way) -> Callable[[], Tensor]:
        return lambda: way(x)

    def both(way: Way) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: torch.autograd.grad(way(x), leaves, dy)

    seconds = {}
    for name, make in (("forward", forward), ("forward + backward", both)):
        with torch.set_grad_enabled(make is both):
            calls = {label: make(way) for label, way in ways.items()}
            expected = calls[BASELINE]()
            for call in calls.values():
                torch.testing.assert_close(call(), expected, rtol=1e-3, atol=1e-2)
            seconds[name] = median_seconds(calls, device, 2.0)
    return seconds


class Empty(torch.autograd.Function):
    """The least that a Function with the layer's inputs can do: it saves them, and allocates its results."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x, *parameters)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return tuple(torch.empty_like(t) for t in ctx.saved_tensors)


def against_limits(device: torch.device) -> dict[str, dict[str, float]]:
    """Pairs of a call and what it cannot hope to beat."""
    layer, linear = DPR(64, device=device), torch.nn.Linear(64, 64, device=device)
    x = torch.randn(1, 12, 64, device=device, requires_grad=True)
    leaves, dy = [x, *layer.parameters()], torch.randn_like(x)
    training = {
        "DPR": lambda: torch.autograd.grad(layer(x), leaves, dy),
        "empty Function": lambda: torch.autograd.grad(Empty.apply(*leaves), leaves, dy),
    }
    seconds = {"1x12x64 with backward": median_seconds(training, device, 2.0)}

    wide, tokens = DPR(256, device=device), torch.randn(4096, 256, device=device)
    boundaries = torch.arange(0, 4097, 64, device=device)
    inference = {"DPR": lambda: layer(x), "Linear": lambda: linear(x)}
    packing = {"packed": lambda: wide(tokens, cu_seqlens=boundaries), "plain": lambda: wide(tokens)}
    with torch.no_grad():
        seconds["1x12x64"] = median_seconds(inference, device, 1.0)
        seconds["4096x256 in sequences of 64"] = median_seconds(packing, device, 1.0)
    return seconds


if __name__ == "__main__":
    device = default_device()
    limits, ways = against_limits(device), measure(CASE, device)
    print(json.dumps({"machine": describe_machine(), "limits": limits, str(CASE): ways}, indent=1))
