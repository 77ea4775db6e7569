"""The Triton kernels' counts. Triton's interpreter must be off."""

import contextlib
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.kernels.instructions import (
    CHANNELS,
    LENGTH,
    MULTIPROCESSORS,
    PATTERNS,
    SEQUENCES,
    TOKENS,
    WIDTHS,
    sass,
)
from dpr import DPR
from dpr_kernels.dpr.function import OP
from dpr_kernels.dpr.operands import Options
from dpr_kernels.dpr.triton import calls


class Launch(NamedTuple):
    binary: Any
    programs: int
    plan: Any


@contextlib.contextmanager
def compiling_for(arch: int, only: Collection[str] | None = None) -> Iterator[dict[str, Launch]]:
    """Launches only compile, for a GPU that need not be there, and are recorded by their kernels' names."""
    driver = SimpleNamespace(
        get_current_device=lambda: arch,  # Triton keeps one target and one kernel cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    launches, run = {}, triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        if only is None or kernel.__name__ in only:
            binary = run(kernel, *arguments, **options | {"warmup": True})
            launches[kernel.__name__] = Launch(binary, options["grid"][0], arguments[-1])

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield launches


def cuobjdump(binary: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin.name], text=True)


def _per_token(launch: Launch, trips: list[float]) -> float:
    (code,) = sass.kernels(cuobjdump(launch.binary, "-sass")).values()
    return sass.executed(code, trips) * launch.binary.metadata.num_warps * launch.programs / TOKENS


def counts() -> dict[str, float]:
    """The forward kernel is that of training, which also stores the pre-activation."""
    layer = DPR(CHANNELS, PATTERNS, WIDTHS)
    x = torch.empty(SEQUENCES, LENGTH, CHANNELS, dtype=torch.bfloat16)  # never touched
    rest = layer.proj_weight, layer.proj_bias, layer.centroids, layer.basis, layer.tau, layer.gamma
    inputs = x, None, None, *layer.conv_weights, *layer.conv_biases, *rest
    options = Options(len(WIDTHS), False, None, False, 0, None)
    checked, wanted = OP.check(inputs, options, ()), [tensor is not None for tensor in inputs]
    with (
        compiling_for(90, ["forward_kernel", "routing_kernel"]) as launches,
        mock.patch.object(calls, "_multiprocessors", return_value=MULTIPROCESSORS),
    ):
        kernels: Any = calls
        y, preact = OP.forward(kernels, checked, inputs, options, True)
        OP.backward(kernels, checked, inputs, options, (preact, y, None), wanted)

    forward, routing = launches["forward_kernel"], launches["routing_kernel"]
    plan = forward.plan
    # The kernel holds its two loops twice, once for sequences of one token.
    forward_trips = [CHANNELS / plan.forward.channels, CHANNELS / plan.modulated_channels] * 2
    # Its side job's few programs are counted as if they too were routing.
    routing_trips = [TOKENS / plan.routing.tokens / routing.programs, CHANNELS / plan.routing.channels]
    return {
        "Triton forward": _per_token(forward, forward_trips),
        "Triton routing": _per_token(routing, routing_trips),
    }
