"""Work through a queue. Any number of workers may share one results folder."""

import time
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from benchmarks.papers.plan import Experiment, Run, Setup
from benchmarks.papers.results import Results, add_record, scratch_in


def work(
    queue: Mapping[Run, Experiment],
    results: Path,
    data: Path,
    download: bool = False,
    full_size: bool = False,
) -> list[Run]:
    """Do each run that has no record and no other worker, and return those that failed.

    A run is claimed with a file lock, which the system releases if its worker dies.
    """
    setup = Setup(data, scratch_in(results), download, full_size)
    done = Results(results)
    failed: list[Run] = []
    waiting = [run for run in queue if run not in done]
    for run in waiting + waiting:  # again at the end, for any whose worker has died meanwhile
        if run in done or run in failed:
            continue
        try:
            claim = FileLock(setup.scratch / f"{run.digest}.lock").acquire(blocking=False)
        except Timeout:
            continue
        with claim:
            done = Results(results)  # another worker may have finished it meanwhile
            if run in done:
                continue
            started = time.perf_counter()
            try:
                add_record(results, run, queue[run].perform(run, setup))
            except Exception as error:
                failed.append(run)
                print(f"FAILED {run}: {type(error).__name__}: {error}", flush=True)
            else:
                print(f"done in {time.perf_counter() - started:.0f} s: {run}", flush=True)
    return failed
