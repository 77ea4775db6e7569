"""Times contenders in turns, so that a change in the machine's state meets them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

_TURNS, _FEWEST_TURNS = 10, 3
_PATIENCE_SECONDS = 5.0
_SLOW_SECONDS = 0.1  # such a call does not feel the state of the caches
_WARM_UP_CALLS = 3
_FLUSH_BYTES = 256 << 20  # several times any GPU's L2
_BURSTS, _BURST_SECONDS = 5, 0.02


def _cpu_timer(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _gpu_timer(device: torch.device) -> Callable[[Callable[[], object]], float]:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def timer(call: Callable[[], object]) -> float:
        flush.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return timer


def median_seconds(
    calls: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, float]:
    """Each call's median time. They share about `seconds`; slow ones take longer, but fewer turns."""
    timer = _gpu_timer(device) if device.type == "cuda" else _cpu_timer
    for call in calls.values():
        for _ in range(_WARM_UP_CALLS):
            if timer(call) > _SLOW_SECONDS:
                break
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(_TURNS):
        if turn >= _FEWEST_TURNS and sum(map(min, samples.values())) * turn > _PATIENCE_SECONDS:
            break
        for name, call in calls.items():
            deadline = time.perf_counter() + seconds / (_TURNS * len(calls))
            first = timer(call)  # meets the caches as another contender left them
            samples[name].append(first if first > _SLOW_SECONDS else timer(call))
            while time.perf_counter() < deadline:
                samples[name].append(timer(call))
    return {name: statistics.median(times) for name, times in samples.items()}


def back_to_back_seconds(call: Callable[[], object], device: torch.device) -> float:
    """The wall-clock time of a call in a run of them, as in a training loop.

    `median_seconds` misses a GPU call's time on the host, which passes while the GPU is flushing its cache.
    """
    synchronize = torch.get_device_module(device).synchronize

    def burst(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    calls = math.ceil(_BURST_SECONDS / burst(1))
    return statistics.median(burst(calls) for _ in range(_BURSTS))
