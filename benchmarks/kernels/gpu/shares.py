"""Prints each kernel's time, and its share of a forward and backward pass, in the headline cases.

This has a process of its own, so that the profiler cannot slow the launches that `dpr bench` times.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from dpr.bench import compare
from dpr.bench.cases import dtype_name, gpu_headline_cases, half_dtype

_CALLS = 10


def kernel_times(call: Callable[[], object]) -> dict[str, dict[str, float]]:
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_CALLS):
            call()
        torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] += event.time_range.elapsed_us() / _CALLS
    if not times:
        raise SystemExit("The profiler saw no kernel.")
    return {name: {"microseconds": t, "share": t / sum(times.values())} for name, t in times.items()}


def main(backends: list[str]) -> None:
    gpu = torch.device("cuda")
    for case in gpu_headline_cases(dtype_name(half_dtype(gpu))):
        arguments = case.arguments(gpu)
        for label, op in compare.contenders(arguments, backends, False, case.precision).items():
            if label.startswith("fused_dpr"):
                kernels = kernel_times(compare.timed_call(op, arguments, backward=True))
                print(json.dumps({"case": str(case), "contender": label, "kernels": kernels}))


if __name__ == "__main__":
    main(sys.argv[1:])
