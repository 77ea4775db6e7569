"""Writing a run's folder: one writer at a time, which removes only what a run recorded as its own.

A run's files change together. All are drafted first, so a write that fails changes nothing. Then the old
reports go, one rename of run.json switches to the new run, and its reports follow. Weights are named by their
content, so new ones never replace old ones. A process that is killed at any point leaves one of the two
models whole, and beside it no report of the other.
"""

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from dpr.common.atomic_files import check_folder, find_drafts, sync_folder, write_draft
from dpr.common.messages import argument, listed
from dpr.forecaster import run_format
from dpr.training.state_dicts import storable_copies

PICTURES = ("forecast.png", "training.png", "routing.png", "experts.png")
_REPORTS = ("metrics.json", "series.csv", *PICTURES)
_ANY_WEIGHTS, _LOCK = run_format.weights_name("?" * 64), ".dpr.lock"


class RunWriter:
    """The right to write a run in `folder`, which `lock_run_folder` gives.

    Attributes:
        resuming: whether training goes on from the folder's checkpoint.
    """

    def __init__(self, folder: Path, overwrite: bool, resume: bool | None) -> None:
        self.folder, self._checkpoint = folder, run_format.checkpoint_in(folder)
        unfinished = self._checkpoint.is_file()
        self.resuming = unfinished and bool(resume)
        if not (overwrite or self.resuming):  # the command that left a checkpoint was allowed to write
            overwriting = argument("overwrite", True)
            advice = f"choose another folder, or pass {overwriting}"
            if unfinished:
                if resume is not None:
                    advice = f"pass {argument('resume', True)} to go on, or {overwriting} to start again"
                raise FileExistsError(f"{folder} holds an unfinished run; {advice}")
            if resume and run_format.is_run(folder):
                raise FileExistsError(f"there is nothing to resume: the run in {folder} is finished")
            if not self._is_empty():
                raise FileExistsError(f"{folder} is not empty; {advice}")
        if resume is not None:
            check_folder(self._checkpoint.parent, f"a run to {folder}")
        self._old_reports()

    def write(
        self, record: Mapping[str, Any], tensors: Mapping[str, Tensor], reports: Mapping[str, bytes]
    ) -> None:
        """Replace the folder's run, if it has one, and clear away the checkpoint."""
        folder, old_reports = self.folder, self._old_reports()
        foreign = [name for name in _REPORTS if os.path.lexists(folder / name) and name not in old_reports]
        reports = {name: content for name, content in reports.items() if name not in foreign}
        weights = safetensors.torch.save(storable_copies(tensors))
        weights_name = run_format.weights_name(_digest(weights))
        record = {
            **record,
            "format_version": run_format.FORMAT_VERSION,
            "weights_sha256": _digest(weights),
            "reports": {name: _digest(content) for name, content in reports.items()},
        }
        contents = {weights_name: weights, "run.json": run_format.json_with_checksum(record), **reports}
        try:
            drafts = {name: write_draft(folder / name, content) for name, content in contents.items()}
            drafts[weights_name].replace(folder / weights_name)
            for name in old_reports:
                (folder / name).unlink(missing_ok=True)
            sync_folder(folder)
            for name in ("run.json", *reports):
                drafts[name].replace(folder / name)
                sync_folder(folder)
        finally:
            for draft in self._drafts():
                draft.unlink()
        self._clear_away(weights_name)
        if foreign:
            warnings.warn(
                f"{folder} holds files that the run did not write, under names that it uses. They were kept, "
                f"and do not describe the new run: {listed(foreign)}",
                stacklevel=3,
            )

    def _old_reports(self) -> set[str]:
        """Those that a run wrote here, and that nobody has changed. Raises if a user's file is in the way."""
        try:
            record = json.loads((self.folder / "run.json").read_bytes())
            is_run = bool(record["weights_sha256"])
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            record, is_run = {}, any(self.folder.glob(_ANY_WEIGHTS))  # the remains of a damaged run
        for path in (self.folder / "run.json", self.folder / "metrics.json"):
            if not is_run and os.path.lexists(path):
                raise FileExistsError(f"{path} is not a run's; move it, or choose another folder")
        digests = record.get("reports") or record.get("pictures", {})  # the second is format 3's name
        present = [path for name in _REPORTS if (path := self.folder / name).is_file()]
        unchanged = {path.name for path in present if _digest(path.read_bytes()) == digests.get(path.name)}
        return unchanged | {"metrics.json"}

    def _clear_away(self, kept_weights: str) -> None:
        for path in self.folder.glob(_ANY_WEIGHTS):
            # Only a run writes a file that is named by its own checksum.
            is_ours = path.is_file() and path.name == run_format.weights_name(_digest(path.read_bytes()))
            if is_ours and path.name != kept_weights:
                path.unlink()
        if self._checkpoint.is_file():  # or a later --resume would replace this run
            self._checkpoint.unlink()
        _remove(self._checkpoint.parent)

    def _drafts(self) -> list[Path]:
        names = ("run.json", *_REPORTS, _ANY_WEIGHTS)
        drafts = [draft for name in names for draft in find_drafts(self.folder, name)]
        return drafts + find_drafts(self._checkpoint.parent, self._checkpoint.name)

    def _is_empty(self) -> bool:
        inner, found = self._checkpoint.parent, set(self.folder.iterdir())
        if inner.is_dir():
            found = found - {inner} | set(inner.iterdir())
        return found <= {self.folder / _LOCK, *self._drafts()}


@contextlib.contextmanager
def lock_run_folder(folder: str | Path, overwrite: bool, resume: bool | None = None) -> Iterator[RunWriter]:
    """Lock `folder`, or raise if a run may not go there. `resume` is None for a writer that cannot resume.

    The system releases the lock of a process that is killed. Folders that stay empty are removed again.
    """
    from filelock import FileLock, Timeout  # reading a run need not pay for this import

    path = Path(folder)
    check_folder(path, f"a run to {folder}")
    with contextlib.ExitStack() as stack:
        for new in reversed(list(takewhile(lambda each: not each.exists(), (path, *path.parents)))):
            new.mkdir(exist_ok=True)
            stack.callback(_remove, new)
        try:
            stack.enter_context(FileLock(path / _LOCK, timeout=0))
        except Timeout:
            raise FileExistsError(
                f"another run is being written to {folder}; wait for it, or choose another folder"
            ) from None
        stack.callback(_remove, path / _LOCK)  # while it is held, so that nobody else can be holding it
        yield RunWriter(path, overwrite, resume)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # a folder that is not empty stays
        (path.rmdir if path.is_dir() else path.unlink)()
