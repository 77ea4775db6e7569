"""The CPU's measured limit, against which the kernels' speed is stated."""

import time

import torch

from dpr_kernels.dispatch.availability import availability

_ROUNDS = 2_000_000  # about 5 ms
_TRIES = 20


def cpu_peak_flops() -> float:
    """Measure the fp32 FLOP/s of a loop of nothing but multiply-adds, on torch's threads."""
    if not (status := availability("cpu")):
        raise RuntimeError(f"measuring the CPU's peak needs the 'cpu' back end: {status.detail}")
    from dpr_kernels.runtime import cpu

    def once() -> float:
        start = time.perf_counter()
        flops = cpu.kernels.saturate(cpu.instruction_set, _ROUNDS, torch.get_num_threads())
        return flops / (time.perf_counter() - start)

    return max(once() for _ in range(_TRIES))
