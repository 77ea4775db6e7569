"""The time that the adapter adds to a training step, fused and eager: `python -m benchmarks.kernels.adapter`.

A backbone's step is far longer than what the adapter adds, and its noise would hide the difference. But it
does the same work with or without the adapter. So each host runs once, to show what enters its heads, with
its real shape and strides. The timed step is the rest: the heads forward and backward, down to that input's
gradient, then Adam. The three variants take turns, and each round gives one difference from the plain step.
Caches are flushed before each step, as a backbone would flush them. The kernels are also timed on their own,
to show how fast they would have to be for the adapter to add a third of what the eager one adds.
"""

import argparse
import copy
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.kernels.step import EagerDPR
from dpr import attach_dpr
from dpr.bench.cases import Case
from dpr.hosts.heads import find_heads
from dpr.layer import dpr_layers
from dpr_kernels import cpu_peak_flops
from dpr_kernels.dpr import cpu

sys.path.append(str(Path(sys.prefix) / "hosts"))  # where `make test` installs the libraries

B, L, H = 32, 96, 96
WARM_UP, LEAST_ROUNDS = 2, 9
# Widths from 16 to 512, and every layout of the table.
CASES: dict[str, dict[str, Any]] = {
    "built_in-PatchTST": {"d_model": 128},
    "built_in-ITransformer": {"d_model": 256},
    "tslib-PatchTST": {"d_model": 512},
    "tslib-Informer": {"d_model": 512},
    "tslib-Crossformer": {"d_model": 512},
    "tslib-TimesNet": {"d_model": 16},
    "tslib-TimeMixer": {"d_model": 16, "down_sampling_layers": 3},
    "tslib-TimeFilter": {"d_model": 128},
    "tslib-WPMixer": {"d_model": 256},
    "basicts-TimeMixer": {"hidden_size": 256},
    "neuralforecast-PatchTST": {"hidden_size": 128},
    "transformers-PatchTST": {"d_model": 128, "pooling_type": None},
}


class Heads(nn.Module):
    """A host's heads, and the calls that it made of them."""

    def __init__(self, heads: list[nn.Module], calls: list[int]) -> None:
        super().__init__()
        self.heads, self.calls = nn.ModuleList(heads), calls

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [self.heads[index](x) for index, x in zip(self.calls, inputs, strict=True)]


def variants(host: str, channels: int) -> tuple[list[nn.Module], list[Tensor]]:
    """The plain, the fused and the eager heads, and their inputs."""
    zoo: Any = importlib.import_module("tests.hosts.zoo")
    zoo.B, zoo.C, zoo.L, zoo.H, zoo.LABEL = B, channels, L, H, L // 2
    case = zoo.build(host, **CASES[host])
    site = find_heads(case.model, None, None)
    assert site.host is not None
    paths = site.heads[-1:] if site.host.last_only else site.heads
    heads = [case.model.get_submodule(path) for path in paths]
    plain, inputs = Heads(copy.deepcopy(heads), []), []

    def note(head: nn.Module, args: tuple[Tensor, ...]) -> None:
        plain.calls.append(heads.index(head))
        inputs.append(args[0].detach().requires_grad_())

    for head in heads:
        head.register_forward_pre_hook(note)
    with torch.no_grad():
        case()
    width, sizes = attach_dpr(case.model).d_model, site.host.kernel_sizes
    fused, eager = copy.deepcopy(plain), copy.deepcopy(plain)
    layer = attach_dpr(
        fused, head="heads.*", layout=site.layout, d_model=width, kernel_sizes=sizes, gamma=0.1
    )
    eager.dpr = by_hand = copy.deepcopy(layer)
    by_hand.__class__ = EagerDPR

    def adapt(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        x = args[0]
        if site.layout == "B C d L":
            return by_hand(x.mT).mT
        return (
            by_hand(x.unflatten(-1, (-1, width))).flatten(-2) if "(L d)" in str(site.layout) else by_hand(x)
        )

    for head in eager.heads:
        head.register_forward_pre_hook(adapt)
    torch.testing.assert_close(fused.eval()(inputs), eager.eval()(inputs), atol=1e-4, rtol=1e-4)
    return [plain.train(), fused.train(), eager.train()], inputs


def step_of(model: nn.Module, inputs: list[Tensor]) -> Callable[[], dict[str, float]]:
    parameters = list(model.parameters())
    optimiser = torch.optim.Adam(parameters, 1e-5)
    upstream = [torch.randn_like(y) for y in model(inputs)]

    def step() -> dict[str, float]:
        """Milliseconds for the forward and backward passes, and for the whole step."""
        start = time.perf_counter()
        gradients = torch.autograd.grad(model(inputs), [*parameters, *inputs], upstream)
        passes = time.perf_counter()
        for parameter, gradient in zip(parameters, gradients, strict=False):
            parameter.grad = gradient
        optimiser.step()
        optimiser.zero_grad()
        return {"passes": 1e3 * (passes - start), "step": 1e3 * (time.perf_counter() - start)}

    return step


def measure(host: str, channels: int, seconds: float) -> dict[str, Any]:
    models, inputs = variants(host, channels)
    steps = [step_of(model, inputs) for model in models]
    flush, end = torch.zeros(2**23), time.perf_counter() + seconds
    rounds: list[list[dict[str, float]]] = []
    launch = cpu._launch
    kernel_ms: list[float] = []

    def timed_launch(*args: Any) -> None:
        start = time.perf_counter()
        launch(*args)
        kernel_ms[-1] += 1e3 * (time.perf_counter() - start)

    with mock.patch.object(cpu, "_launch", timed_launch):
        while time.perf_counter() < end or len(rounds) < WARM_UP + LEAST_ROUNDS:
            rounds.append([])
            kernel_ms.append(0.0)
            for step in steps:
                flush.add_(1)
                rounds[-1].append(step())
    (layer,) = dpr_layers(models[1])
    shapes: list[torch.Size] = []
    layer.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    models[1](inputs)
    flops = sum(Case(s[:-2].numel(), s[-2], s[-1], layer.kernel_sizes).flops(backward=True) for s in shapes)
    result: dict[str, Any] = {
        "host": host,
        "shape": list(inputs[0].shape),
        "strides": list(inputs[0].stride()),
    }
    result |= {"calls": len(inputs), "rounds": len(rounds) - WARM_UP}
    result |= {"flops": flops, "kernel_ms": round(statistics.median(kernel_ms[WARM_UP:]), 2)}
    return result | {part: _added(rounds[WARM_UP:], part) for part in ("passes", "step")}


def _added(rounds: list[list[dict[str, float]]], part: str) -> dict[str, Any]:
    added = [(fused[part] - plain[part], eager[part] - plain[part]) for plain, fused, eager in rounds]
    return {
        "fused_ms": round(statistics.median(fused for fused, _ in added), 2),
        "eager_ms": round(statistics.median(eager for _, eager in added), 2),
        "share_quartiles": [
            round(q, 3) for q in statistics.quantiles(fused / eager for fused, eager in added)
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", nargs="*", default=list(CASES), help="tslib's need TSLIB_DIR")
    parser.add_argument("--channels", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2, help="for each host")
    options = parser.parse_args()
    machine = {"torch": torch.__version__, "threads": torch.get_num_threads(), "peak_flops": cpu_peak_flops()}
    print(json.dumps(machine))
    for host in options.hosts:
        print(json.dumps(measure(host, options.channels, options.seconds)), flush=True)


if __name__ == "__main__":
    main()
