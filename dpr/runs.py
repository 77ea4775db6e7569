"""A run on disk: a folder of safetensors and JSON. Loading one executes no code.

    weights-<hash>.safetensors   the model and the scaler
    run.json                     the format version, the settings, the metrics and the weights' SHA-256
    metrics.json                 a copy of the metrics, for people and scripts

Weights are named by their content, so new ones never replace old ones. One rename, of run.json, switches
from the old run to the new: a process killed at any point leaves one of the two whole.
"""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

FORMAT_VERSION = 1
_DIGITS = 12  # of the hash, in the weights' name


def check_destination(folder: str | Path, overwrite: bool) -> None:
    """Raise unless a run can be written to `folder`. Creates nothing, so call it before training too."""
    path = Path(folder).absolute()
    nearest = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write a run to {folder}: {nearest} is not a folder")
    if nearest == path and not overwrite and any(path.iterdir()):
        raise FileExistsError(f"{folder} is not empty; choose another folder, or ask to overwrite it")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise type(error)(f"cannot write a run to {folder}: {error.strerror}") from None


def write(folder: str | Path, record: dict[str, Any], tensors: dict[str, Tensor], overwrite: bool) -> None:
    """Write a run. Other files in the folder are left alone."""
    check_destination(folder, overwrite)
    weights = safetensors.torch.save({name: t.detach().cpu().contiguous() for name, t in tensors.items()})
    digest = hashlib.sha256(weights).hexdigest()
    files = {
        _weights_name(digest): weights,
        "run.json": _as_json({"format_version": FORMAT_VERSION, "weights_sha256": digest, **record}),
        "metrics.json": _as_json(record["metrics"]),
    }
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path, prefix=".writing-") as staging:
        for name, content in files.items():
            with open(Path(staging, name), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for name in files:
            Path(staging, name).replace(path / name)
    for old in path.glob(_weights_name("?" * _DIGITS).replace("?", "[0-9a-f]")):
        if old.name not in files:
            old.unlink()


def read(folder: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    path = Path(folder)
    if not (path / "run.json").is_file():
        raise FileNotFoundError(f"{folder} is not a run: it has no run.json")
    try:
        record = json.loads((path / "run.json").read_bytes())
        version = record["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, "run.json is not valid") from error
    if version != FORMAT_VERSION:
        raise ValueError(f"{folder} has run format {version!r}, but this version reads {FORMAT_VERSION}")
    digest = str(record.get("weights_sha256"))
    file = path / _weights_name(digest)
    if not file.is_file():
        raise damaged(folder, f"{file.name} is missing")
    weights = file.read_bytes()
    if hashlib.sha256(weights).hexdigest() != digest:
        raise damaged(folder, f"{file.name} does not match its checksum")
    return record, safetensors.torch.load(weights)


def damaged(folder: str | Path, why: str) -> ValueError:
    return ValueError(f"the run in {folder} is damaged: {why}")


def _weights_name(digest: str) -> str:
    return f"weights-{digest[:_DIGITS]}.safetensors"


def _as_json(value: Any) -> bytes:
    # `default` takes NumPy's scalars, which a user may have passed as settings.
    return (
        json.dumps(value, indent=2, allow_nan=False, default=lambda scalar: scalar.item()) + "\n"
    ).encode()
