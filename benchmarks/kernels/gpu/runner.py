"""Runs commands within a time limit, and keeps a results file from which a later call goes on.

Each part is a process of its own, so one that fails, hangs or corrupts its CUDA context stops no other.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from dpr.common.atomic_files import atomic_write

ROOT = Path(__file__).resolve().parents[3]
_KEPT_LINES = 200

# A part is a check, a benchmark, or a warm-up that only fills a compiler's cache.
CHECK, BENCHMARK, WARM_UP = "check", "benchmark", "warm-up"
# "Timed out" is past the part's own limit, and "unfinished" is past that of the whole call.
PASSED, FAILED, TIMED_OUT, UNFINISHED = "passed", "failed", "timed out", "unfinished"
_FAILURES = {CHECK: (FAILED, TIMED_OUT), BENCHMARK: (FAILED,), WARM_UP: ()}


class Part(NamedTuple):
    name: str
    kind: str
    seconds: float  # far more than it needs
    command: list[str]
    environment: dict[str, str] | None = None


class Stage(NamedTuple):
    compilations: Sequence[Part]  # run side by side, in any call that has one of the parts left
    parts: Sequence[Part]
    side_by_side: bool = False


def _portable(text: str) -> str:
    """Without the paths of the machine that ran it."""
    text = text.replace(sys.executable, "python").replace(f"{ROOT}/", "")
    return text.replace(f"{sys.prefix}/", "<python>/").replace(f"{sys.base_prefix}/", "<python>/")


def _last_lines(file: IO[str]) -> list[Any]:
    """Those that hold a JSON object are parsed."""
    file.seek(0)
    lines: list[Any] = _portable(file.read()).splitlines()[-_KEPT_LINES:]
    for i, line in enumerate(lines):
        if line.startswith("{"):
            with contextlib.suppress(ValueError):
                lines[i] = json.loads(line)
    return lines


class _Job:
    """A running part."""

    def __init__(self, part: Part):
        self.part, self.started = part, time.monotonic()
        self.output, self.errors = (tempfile.TemporaryFile("w+", errors="replace") for _ in range(2))  # noqa: SIM115
        self.process = subprocess.Popen(
            ["env", "-u", "TRITON_INTERPRET", *part.command],  # which also reports a missing program
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | (part.environment or {}),
            stdout=self.output,
            stderr=self.errors,
            start_new_session=True,
        )

    def status(self) -> str | None:
        """None while it may go on."""
        if self.process.poll() is None:
            return TIMED_OUT if time.monotonic() - self.started > self.part.seconds else None
        return FAILED if self.process.returncode else PASSED

    def end(self) -> dict[str, Any]:
        """Stop it, with its compilers and workers, and return what it printed."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        seconds = round(time.monotonic() - self.started, 1)
        with self.output, self.errors:
            return {
                "seconds": seconds,
                "output": _last_lines(self.output),
                "errors": _last_lines(self.errors),
            }


class Runner:
    """`setting` names the machine and the code. Results that were saved under another are not reused."""

    def __init__(self, path: Path, setting: dict[str, str], seconds: float, workers: int):
        self.path, self.setting, self.workers = path, setting, workers
        self.deadline = time.monotonic() + seconds
        saved = json.loads(path.read_text()) if path.exists() else {}
        self.results: dict[str, Any] = saved["parts"] if saved.get("setting") == setting else {}

    def has_failed(self, name: str) -> bool:
        result = self.results.get(name)
        return result is not None and result["status"] in _FAILURES[result["kind"]]

    def names(self, status: str) -> list[str]:
        """The checks and benchmarks that have this status."""
        return [name for name, r in self.results.items() if r["status"] == status and r["kind"] != WARM_UP]

    def run(self, stages: Callable[[], Iterable[Stage]]) -> None:
        """Run what has not ended yet. Only then repeat an earlier call's failures, which may be slow."""
        earlier = {*self.names(FAILED), *self.names(TIMED_OUT)}
        compiled: set[str] = set()
        for repeated in (set(), earlier):
            for stage in stages():
                parts = [part for part in stage.parts if part.name in repeated or not self._has_ended(part)]
                if parts or any(part.name in repeated for part in stage.compilations):
                    compilations = [part for part in stage.compilations if part.name not in compiled]
                    compiled.update(part.name for part in compilations)
                    self._run_parts(compilations, self.workers)
                    self._run_parts(parts, self.workers if stage.side_by_side else 1)

    def _has_ended(self, part: Part) -> bool:
        result = self.results.get(part.name, {})
        return result.get("command") == _portable(shlex.join(part.command)) and result["status"] != UNFINISHED

    def _run_parts(self, parts: Sequence[Part], workers: int) -> None:
        waiting = list(parts)
        running: list[_Job] = []
        try:
            while (waiting or running) and time.monotonic() < self.deadline:
                while waiting and len(running) < workers:
                    running.append(_Job(waiting.pop(0)))
                time.sleep(0.02)
                for job in list(running):
                    if status := job.status():
                        running.remove(job)
                        self._record(job.part, status, job.end())
        finally:  # also after Ctrl-C
            cut_short = [(job.part, job.end()) for job in running] + [(part, {}) for part in waiting]
            for part, printed in cut_short:
                if not self._has_ended(part):  # else it was being repeated, and its result stands
                    self._record(part, UNFINISHED, printed)

    def _record(self, part: Part, status: str, printed: dict[str, Any]) -> None:
        """A part that never started keeps whatever it printed in an earlier call."""
        result = {"kind": part.kind, "status": status, "command": _portable(shlex.join(part.command))}
        self.results[part.name] = self.results.get(part.name, {}) | result | printed
        with atomic_write(self.path) as file:
            file.write(
                json.dumps({"setting": self.setting, "parts": self.results}, indent=1).encode() + b"\n"
            )
        if printed:
            print(f"{status:11}{printed['seconds']:6.1f} s  {part.name}", flush=True)
