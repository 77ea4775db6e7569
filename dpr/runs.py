"""A run on disk: a folder of safetensors and JSON. Loading one executes no code.

    weights-<hash>.safetensors   the model, the scaler and the intervals
    run.json                     the format version, the settings, the metrics, and the SHA-256 of both files
    metrics.json                 a copy of the metrics, for people and scripts
    *.png                        the pictures that the command line draws
    .checkpoint/                 the state of training, until the run is saved

Weights are named by their content, so new ones never replace old ones. One rename, of run.json, switches
from the old run to the new: a process killed at any point leaves one of the two whole.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from dpr.outputs import check_folder

FORMAT_VERSION = 2
PICTURES = ("forecast.png", "training.png", "routing.png", "experts.png")
_CHECKPOINT, _STAGING = ".checkpoint", ".writing-"
_DIGITS = 12  # of the hash, in the weights' name


def check_destination(folder: str | Path, overwrite: bool) -> None:
    """Raise unless a run can be written to `folder`. Creates nothing, so call it before training too."""
    path = Path(folder)
    check_folder(path, f"a run to {folder}")
    if path.exists() and not overwrite:
        unfinished = checkpoint_in(path).exists()
        if unfinished or any(p.name != _CHECKPOINT for p in path.iterdir()):
            why = "holds an unfinished run" if unfinished else "is not empty"
            raise FileExistsError(f"{folder} {why}; choose another folder, or ask to overwrite it")


def is_run(folder: str | Path) -> bool:
    return Path(folder, "run.json").is_file()


def checkpoint_in(folder: str | Path) -> Path:
    return Path(folder, _CHECKPOINT, "training.safetensors")


def check_start(folder: str | Path, overwrite: bool, resume: bool) -> bool:
    """Raise unless training may begin or go on in `folder`. Return whether it goes on from a checkpoint."""
    if checkpoint_in(folder).is_file():
        if not (resume or overwrite):
            raise FileExistsError(
                f"{folder} holds an unfinished run; pass --resume to go on, or --overwrite to start again"
            )
        check_destination(folder, overwrite=True)  # the command that began here was allowed to write
        return resume
    if resume and not overwrite and is_run(folder):
        raise FileExistsError(f"there is nothing to resume: the run in {folder} is finished")
    check_destination(folder, overwrite)
    return False


def discard_checkpoint(folder: str | Path) -> None:
    if (path := Path(folder, _CHECKPOINT)).exists():
        shutil.rmtree(path)


def write(folder: str | Path, record: dict[str, Any], tensors: dict[str, Tensor], overwrite: bool) -> None:
    """Write a run, and clear away what an unfinished one left. Other files in the folder are left alone."""
    check_destination(folder, overwrite)
    weights = safetensors.torch.save(storable(tensors))
    digest = hashlib.sha256(weights).hexdigest()
    record = {"format_version": FORMAT_VERSION, "weights_sha256": digest, **record}
    files = {
        _weights_name(digest): weights,
        "run.json": as_json(record | {"sha256": _checksum(record)}),
        "metrics.json": as_json(record["metrics"]),
    }
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path, prefix=_STAGING) as staging:
        for name, content in files.items():
            write_through(Path(staging, name), content)
        if is_run(path):  # the old run's pictures must not pass for the new one's
            for name in PICTURES:
                (path / name).unlink(missing_ok=True)
        for name in files:
            Path(staging, name).replace(path / name)
    for old in path.glob(_weights_name("?" * _DIGITS).replace("?", "[0-9a-f]")):
        if old.name not in files:
            old.unlink()
    for abandoned in path.glob(f"{_STAGING}*/"):
        shutil.rmtree(abandoned)
    discard_checkpoint(path)  # or a later --resume would replace this run


def read(folder: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    path = Path(folder)
    if not is_run(path):
        if checkpoint_in(folder).exists():
            raise FileNotFoundError(f"the run in {folder} is unfinished; repeat its `dpr fit` with --resume")
        why = "it has no run.json" if path.is_dir() else "it is not a folder"
        raise FileNotFoundError(f"{folder} is not a run: {why}")
    try:
        record = json.loads((path / "run.json").read_bytes())
        version = record["format_version"]
        whole = record.pop("sha256", None) == _checksum(record)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(folder, "run.json is not valid") from error
    if version != FORMAT_VERSION:
        raise ValueError(f"{folder} has run format {version!r}, but this version reads {FORMAT_VERSION}")
    if not whole:
        raise damaged(folder, "run.json does not match its checksum")
    digest = str(record.get("weights_sha256"))
    file = path / _weights_name(digest)
    if not file.is_file():
        raise damaged(folder, f"{file.name} is missing")
    weights = file.read_bytes()
    if hashlib.sha256(weights).hexdigest() != digest:
        raise damaged(folder, f"{file.name} does not match its checksum")
    try:
        return record, safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise damaged(folder, f"{file.name} is not a safetensors file") from error


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies, since safetensors refuses tied weights and strides."""
    for name, value in tensors.items():
        if not isinstance(value, Tensor):  # a module's `get_extra_state` may return anything
            raise TypeError(f"{name} is a {type(value).__name__}, but only tensors can be saved")
    return {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo `state_dict(prefix=prefix)`."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def write_through(path: Path, content: bytes) -> None:
    """Write all the way to the disk, so that a rename cannot get there first."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def damaged(folder: str | Path, why: str) -> ValueError:
    return ValueError(f"the run in {folder} is damaged: {why}")


def _weights_name(digest: str) -> str:
    return f"weights-{digest[:_DIGITS]}.safetensors"


def _checksum(record: dict[str, Any]) -> str:
    """Of the content, so that a change of line endings or of layout is no damage."""
    return hashlib.sha256(json.dumps(json.loads(as_json(record)), sort_keys=True).encode()).hexdigest()


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, allow_nan=False, default=_plain) + "\n").encode()


def _plain(value: object) -> object:
    if isinstance(value, np.generic):  # a user may have passed NumPy's scalars as settings
        return value.item()
    raise TypeError(f"{value!r} cannot be stored in a run, which holds only numbers, text and lists")
