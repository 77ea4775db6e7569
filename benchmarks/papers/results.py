"""The raw results: one line of JSON for each finished run, in a file that is only ever replaced whole."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.papers.plan import SEEDS, Record, Run

FOLDER = Path(__file__).resolve().parents[1] / "results" / "papers"


class Results(dict[Run, Record]):
    """The records that were in a folder when this was made."""

    def __init__(self, folder: Path = FOLDER) -> None:
        self.file = folder / "runs.jsonl"
        lines = self.file.read_text("utf-8").splitlines() if self.file.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                self[Run(**record.pop("run"))] = record
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"line {number} of {self.file} is not a run's record: {error}") from error

    def over_seeds(self, run: Run, name: str = "test_mse", seeds: Iterable[int] = SEEDS) -> dict[int, Any]:
        """One figure of `run` at each seed that has it."""
        found = {seed: self.get(replace(run, seed=seed), {}).get(name) for seed in seeds}
        return {seed: value for seed, value in found.items() if value is not None}


def scratch_in(folder: Path) -> Path:
    scratch = folder / ".scratch"
    scratch.mkdir(parents=True, exist_ok=True)
    (scratch / ".gitignore").write_text("*\n")
    return scratch


def add_record(folder: Path, run: Run, record: Record) -> None:
    scratch = scratch_in(folder)
    with FileLock(scratch / "runs.lock"):
        results = Results(folder)
        results[run] = _rounded(record)
        with (scratch / "runs.jsonl").open("w", encoding="utf-8") as draft:
            for each in sorted(results, key=lambda each: each.key):  # whatever order the workers finish in
                line = {"run": asdict(each), **results[each]}
                print(json.dumps(line, separators=(",", ":"), allow_nan=False), file=draft)
            draft.flush()
            os.fsync(draft.fileno())
        os.replace(draft.name, results.file)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value  # all that fp32 holds
