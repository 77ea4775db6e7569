"""Writing a run's folder: one writer at a time, which removes only what a run recorded as its own.

Weights are named by their content, so new ones never replace old ones. One rename, of run.json, switches
from the old run to the new: a process killed at any point leaves one of the two whole.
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

from dpr.common.atomic_files import atomic_write, check_folder, drafts_of
from dpr.common.messages import argument
from dpr.forecaster import run_format
from dpr.training.state_dicts import storable_copies

PICTURES = ("forecast.png", "training.png", "routing.png", "experts.png")
_SERIES, _LOCK = "series.csv", ".dpr.lock"


class RunWriter:
    """The right to write a run in `folder`, which `lock_run_folder` gives.

    Attributes:
        resuming: whether training goes on from the folder's checkpoint.
    """

    def __init__(self, folder: Path, overwrite: bool, resume: bool | None) -> None:
        self.folder, self._checkpoint = folder, run_format.checkpoint_in(folder)
        self._record: dict[str, Any] = {}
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
        self._present_record()

    def write(self, record: Mapping[str, Any], tensors: Mapping[str, Tensor], series_errors: bytes) -> None:
        """Replace the folder's run, if it has one, and clear away the checkpoint."""
        weights = safetensors.torch.save(storable_copies(tensors))
        digest = hashlib.sha256(weights).hexdigest()
        self._record = {
            "format_version": run_format.FORMAT_VERSION,
            "weights_sha256": digest,
            **record,
            "pictures": {},
        }
        old, new_weights = self._present_record(), self.folder / run_format.weights_name(digest)
        ours = self._files_of(old) | (set() if new_weights.exists() else {new_weights})
        contents = {
            self.folder / "metrics.json": run_format.as_json(record["metrics"]),
            self.folder / "run.json": run_format.json_with_checksum(self._record),
            new_weights: weights,
        }
        try:
            with contextlib.ExitStack() as drafts:  # all are written, and then named from last to first
                for path, content in contents.items():
                    file = drafts.enter_context(atomic_write(path))
                    file.write(content)
                    file.flush()
        finally:  # the old run's files, or after a failure the new one's
            for path in ours - self._files_of(self._present_record()):
                path.unlink(missing_ok=True)
        for path in (self._checkpoint, *self._drafts()):  # or a later --resume would replace this run
            if path.is_file():
                path.unlink()
        with contextlib.suppress(OSError):
            self._checkpoint.parent.rmdir()
        if "metrics" in old and "pictures" not in old:
            self._set_pictures_aside(old["metrics"])
        try:
            self.add_file(_SERIES, series_errors)
        except OSError as error:
            warnings.warn(f"the run is saved, but {_SERIES} could not be written: {error}", stacklevel=3)

    def add_file(self, name: str, content: bytes) -> None:
        """Add one to the run that was just written. It is recorded first, so no kill leaves it unowned."""
        path = self.folder / name
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists, and is not one that a run wrote")
        self._record["pictures"][name] = hashlib.sha256(content).hexdigest()
        with atomic_write(self.folder / "run.json") as file:
            file.write(run_format.json_with_checksum(self._record))
        with atomic_write(path, overwrite=False) as file:
            file.write(content)

    def _present_record(self) -> dict[str, Any]:
        """What run.json holds; nothing if it is absent or damaged. Raises if a user's file is in the way."""
        if run_format.is_run(self.folder):
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                record = json.loads((self.folder / "run.json").read_bytes())
                if record["weights_sha256"]:
                    return record
        if not any(self.folder.glob(run_format.weights_name("?" * 64))):  # else, the remains of a damaged run
            for path in (self.folder / "run.json", self.folder / "metrics.json"):
                if os.path.lexists(path):
                    raise FileExistsError(f"{path} is not a run's; move it, or choose another folder")
        return {}

    def _files_of(self, record: Mapping[str, Any]) -> set[Path]:
        """The weights and pictures that `record` lists, if they are still as it describes them."""
        digests = {name: record.get("pictures", {}).get(name) for name in (_SERIES, *PICTURES)}
        if digest := record.get("weights_sha256"):
            digests[run_format.weights_name(str(digest))] = digest
        listed = {self.folder / name: digest for name, digest in digests.items() if digest}
        return {
            path
            for path, digest in listed.items()
            if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == digest
        }

    def _set_pictures_aside(self, metrics: Mapping[str, Any]) -> None:
        """A run without a list of pictures may have drawn these. They must not pass for the new run's."""
        for path in (self.folder / name for name in pictures_for(metrics)):
            aside = path.with_suffix(".old.png")
            if path.is_file() and b"Matplotlib" in path.read_bytes()[:200] and not os.path.lexists(aside):
                path.rename(aside)
                warnings.warn(
                    f"{path} is now {aside.name}, as it may be the old run's or yours", stacklevel=4
                )

    def _drafts(self) -> list[Path]:
        files = [self.folder / name for name in ("run.json", "metrics.json", _SERIES, *PICTURES)]
        if self._record:
            files.append(self.folder / run_format.weights_name(self._record["weights_sha256"]))
        return [draft for path in (*files, self._checkpoint) for draft in drafts_of(path)]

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


def pictures_for(metrics: Mapping[str, Any]) -> list[str]:
    """The pictures that the commands draw for a run with these metrics."""
    wanted = True, metrics.get("epochs", True), metrics.get("backend"), "pcr" in metrics
    return [name for name, drawn in zip(PICTURES, wanted, strict=True) if drawn]


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # a folder that is not empty stays
        (path.rmdir if path.is_dir() else path.unlink)()
