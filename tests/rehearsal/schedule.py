"""`python -m tests.rehearsal.schedule` says when the first parts of `make gpu` should end on 16 cores."""

import heapq
import json

from benchmarks.kernels.gpu import plan
from benchmarks.kernels.gpu.runner import ROOT
from dpr.bench.cases import gpu_headline_cases

H100 = plan.Machine((9, 0), workers=16, huge=True)
RESULTS = ROOT / "benchmarks/results/rehearsal-of-make-gpu.json"

# Estimates, in seconds, of what only a GPU can show.
CONTEXT = 3  # for a process to start CUDA and its libraries
TUNING = 0.05  # for Inductor to time one binary, which it does for at most 25 ms
CHECK = 5  # five small calls against fp64
TIMED_CASE = 6  # 2 s of timing with events, 1.2 s back to back, the inputs and the fp64 check
PROFILED_CASE = 2


def side_by_side(durations, workers):
    """As the runner does it: each job goes to the first worker that is free."""
    free_at = [0.0] * workers
    for seconds in durations:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at)


def schedule(found):
    """The seconds from the start of `make gpu` to the end of each step."""
    checks, timings, *_ = plan.stages(H100, lambda name: False)
    start, cases = found["import_seconds"] + CONTEXT, len(gpu_headline_cases("bfloat16"))
    durations, tuning = [], 0.0
    for part in checks.compilations:
        measured = found["compilations"][part.name]
        own_tuning = TUNING * measured["binaries"] if part.name.startswith("compiled") else 0
        durations.append(start + measured["cpu_seconds"] + own_tuning)
        tuning += own_tuning  # which `dpr bench` repeats on a quiet GPU

    compiled = start + side_by_side(durations, H100.workers)
    checked = compiled + start + CHECK
    each_case = found["one_case_from_warm_caches"]["cpu_seconds"] + TIMED_CASE
    benchmarks = len(timings.parts) - 1  # the last part gives the kernels' shares
    timed = checked + benchmarks * start + tuning + cases * each_case
    profiled = timed + start + cases * PROFILED_CASE
    ends = {"compiled": compiled, "checked": checked, "timed": timed, "profiled": profiled}
    return {step: round(seconds) for step, seconds in ends.items()}


if __name__ == "__main__":
    print(json.dumps(schedule(json.loads(RESULTS.read_text())), indent=1))
