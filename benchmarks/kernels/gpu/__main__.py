import hashlib
import os
import re
import signal
import subprocess

import torch

from benchmarks.kernels.gpu import plan
from benchmarks.kernels.gpu.runner import ROOT, TIMED_OUT, UNFINISHED, Runner
from dpr.bench.machine import describe_machine

TOTAL_SECONDS = 570
_WORKER_BYTES = 4 << 30  # of the GPU's memory, for a baseline of the largest case
_HUGE_TESTS_BYTES = 64 << 30


def _digest_of_kernels() -> str:
    files = [*(ROOT / "dpr_kernels").rglob("*.py"), *(ROOT / "csrc").rglob("*.*")]
    sources = sorted(path for path in files if path.suffix != ".pyc")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def conclude(runner: Runner) -> int:
    """Say what is known, and return the exit status. Running out of time is no failure."""
    failed = [name for name in runner.results if runner.has_failed(name)]
    too_slow = [name for name in runner.names(TIMED_OUT) if name not in failed]
    left = runner.names(UNFINISHED)
    for title, names in (("Failed", failed), ("Out of time", too_slow), ("Left for the next call", left)):
        if names:
            print(f"{title}: {'; '.join(names)}")
    if not (failed or too_slow or left):
        print("Everything passed.")
    print(f"The results are in {os.path.relpath(runner.path)}.")
    return 1 if failed else 0


def main() -> int:
    if not torch.cuda.is_available():
        raise SystemExit(f"make gpu needs a GPU, and torch {torch.__version__} sees none.")
    setting = describe_machine()
    setting["driver"] = subprocess.getoutput("nvidia-smi --query-gpu=driver_version --format=csv,noheader")
    setting["nvcc"] = subprocess.getoutput("nvcc --version").rpartition("\n")[2]
    setting["kernels"] = _digest_of_kernels()
    os.environ.update(plan.compiler_environment(ROOT / "build/gpu"))

    card = torch.cuda.get_device_properties()
    workers = max(1, min(len(os.sched_getaffinity(0)), card.total_memory // _WORKER_BYTES))
    machine = plan.Machine((card.major, card.minor), workers, card.total_memory >= _HUGE_TESTS_BYTES)
    path = ROOT / f"benchmarks/results/gpu-{re.sub('[^a-z0-9]+', '-', card.name.lower())}.json"
    runner = Runner(path, setting, float(os.environ.get("GPU_SECONDS", TOTAL_SECONDS)), workers)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts are stopped too
    runner.run(lambda: plan.stages(machine, runner.has_failed))
    return conclude(runner)


if __name__ == "__main__":
    raise SystemExit(main())
