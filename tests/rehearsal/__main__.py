"""`python -m tests.rehearsal` times each compilation of `make gpu`, for an H100 that is not there.

Each starts from empty caches and runs alone. Their CPU times then give the schedule on 16 cores. It needs
nvcc and a CUDA build of torch, and takes about 15 minutes of one core.
"""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.kernels.gpu import plan
from benchmarks.kernels.gpu.runner import ROOT
from csrc import build
from dpr.bench.machine import describe_machine
from tests.rehearsal.schedule import H100, RESULTS, schedule
from tests.triton_backend import stub_driver

ONE_CASE = "bench", "--backend=triton", "--shape=224x12x256", "--dtype=bfloat16"


def cpu_seconds(function, *arguments):
    """Of a forked process and its compilers. Forking spares each job the imports, which are timed once."""
    before = os.times()
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{arguments} failed")
    after = os.times()
    return round(
        after.children_user + after.children_system - before.children_user - before.children_system, 1
    )


def count_binaries(folder):
    return len(list(folder.rglob("*.cubin")))


def rehearse(scratch):
    caches, all_caches = scratch / "caches", scratch / "all"
    os.environ.update(plan.compiler_environment(caches))
    from tests.rehearsal import compile_offline  # Inductor reads those variables as it loads

    found = {
        "machine": describe_machine(),
        "import_seconds": round(time.process_time(), 1),
        "compilations": {},
    }
    for stage in plan.stages(H100, lambda name: False):
        for part in (part for part in stage.compilations if part.name not in found["compilations"]):
            caches.mkdir(exist_ok=True)
            os.environ.update(part.environment or {})
            if part.name == "build":
                seconds = cpu_seconds(build.build, {"dpr_kernels._cuda": scratch / "_cuda.so"}, scratch)
            else:
                seconds = cpu_seconds(compile_offline.run, *part.command[2:])
            found["compilations"][part.name] = {"cpu_seconds": seconds, "binaries": count_binaries(caches)}
            print(f"{seconds:6.1f} s  {part.name}", flush=True)
            shutil.copytree(caches, all_caches, dirs_exist_ok=True)
            shutil.rmtree(caches)
            RESULTS.write_text(json.dumps(found, indent=1) + "\n")

        if "one_case_from_warm_caches" not in found:  # which shows that `dpr bench` finds what was compiled
            shutil.copytree(all_caches, caches)
            seconds = cpu_seconds(compile_offline.run, "dpr", *ONE_CASE)
            new = count_binaries(caches) - count_binaries(all_caches)
            found["one_case_from_warm_caches"] = {"cpu_seconds": seconds, "new_binaries": new}
            shutil.rmtree(caches)
    print(json.dumps(schedule(found), indent=1))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        rehearse(Path(sys.argv[1]))
    else:  # the stand-in for libcuda has to be on the path from the start of a process
        with tempfile.TemporaryDirectory() as folder:
            command = plan.python(__package__, folder)
            sys.exit(subprocess.call(command, cwd=ROOT, env=stub_driver.build(Path(folder))))
