"""A run on disk: a folder of safetensors and JSON. Loading one executes no code.

    weights-<hash>.safetensors   the members, their weights, the scaler and the intervals
    run.json                     the format version, the settings and state, and the SHA-256 of each file
    metrics.json                 a copy of the metrics, for people and scripts
    series.csv                   each series' test errors
    *.png                        the pictures that the command line draws
    .checkpoint/                 the state of training, until the run is saved

`dpr.forecaster.run_writer` writes one.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

FORMAT_VERSION, _OLDEST_VERSION = 4, 2
_DIGITS = 12  # of the hash, in the weights' name


def is_run(folder: str | Path) -> bool:
    return Path(folder, "run.json").is_file()


def checkpoint_in(folder: str | Path) -> Path:
    return Path(folder, ".checkpoint", "training.safetensors")


def read(folder: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    path = Path(folder)
    if not is_run(path):
        if checkpoint_in(folder).exists():
            raise FileNotFoundError(
                f"the run in {folder} is unfinished; if its `dpr fit` has stopped, repeat it with --resume"
            )
        why = "it has no run.json" if path.is_dir() else "it is not a folder"
        raise FileNotFoundError(f"{folder} is not a run: {why}")
    try:
        record = json.loads((path / "run.json").read_bytes())
        version = record["format_version"]
        whole = record.pop("sha256", None) == _checksum(record)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damage_error(folder, "run.json is not valid") from error
    if version not in range(_OLDEST_VERSION, FORMAT_VERSION + 1):
        known = f"{_OLDEST_VERSION} to {FORMAT_VERSION}"
        raise ValueError(f"{folder} has run format {version!r}, but this version reads {known}")
    if not whole:
        raise damage_error(folder, "run.json does not match its checksum")
    digest = str(record.get("weights_sha256"))
    file = path / weights_name(digest)
    if not file.is_file():
        raise damage_error(folder, f"{file.name} is missing")
    weights = file.read_bytes()
    if hashlib.sha256(weights).hexdigest() != digest:
        raise damage_error(folder, f"{file.name} does not match its checksum")
    try:
        return record, safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise damage_error(folder, f"{file.name} is not a safetensors file") from error


def damage_error(folder: str | Path, why: str) -> ValueError:
    return ValueError(f"the run in {folder} is damaged: {why}")


def weights_name(digest: str) -> str:
    return f"weights-{digest[:_DIGITS]}.safetensors"


def json_with_checksum(record: dict[str, Any]) -> bytes:
    """The content of run.json."""
    return as_json(record | {"sha256": _checksum(record)})


def _checksum(record: dict[str, Any]) -> str:
    """Of the content, so that a change of line endings or of layout is no damage."""
    return hashlib.sha256(json.dumps(json.loads(as_json(record)), sort_keys=True).encode()).hexdigest()


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, allow_nan=False, default=_plain) + "\n").encode()


def _plain(value: object) -> object:
    if isinstance(value, np.generic):  # a user may have passed NumPy's scalars as settings
        return value.item()
    raise TypeError(f"{value!r} cannot be stored in a run, which holds only numbers, text and lists")
