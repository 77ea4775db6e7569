"""The state of a training run between two epochs, as one safetensors file."""

import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dpr.common.atomic_files import atomic_write
from dpr.training.state_dicts import storable_copies

_TIME_PER_SAVE = 20  # saves are this many times their own duration apart, so they take at most 5% of a run


class Checkpoint:
    """A file that belongs to one run: to its settings, its data and its initial weights."""

    def __init__(self, path: Path, settings: object, inputs: Iterable[Tensor]) -> None:
        self.path = path
        self._run_digest = _digest(repr(settings), inputs)
        self._next_save = 0.0

    def read(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        if not self.path.exists():
            return None
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                header = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            intact = header["sha256"] == _checksum(header["run"] + header["record"], tensors)
        except (safetensors.SafetensorError, KeyError):
            intact = False
        if not intact:
            raise ValueError(f"cannot resume: {self.path} is damaged; delete it to start again")
        if header["run"] != self._run_digest:
            raise ValueError(f"cannot resume: {self.path} was written for other data or other settings")
        return json.loads(header["record"]), tensors

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def write(self, record: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        started = time.monotonic()
        copies = storable_copies(tensors)
        text = json.dumps(record)
        checksum = _checksum(self._run_digest + text, copies)
        header = {"run": self._run_digest, "record": text, "sha256": checksum}
        with atomic_write(self.path) as file:
            file.write(safetensors.torch.save(copies, header))
        self._next_save = started + _TIME_PER_SAVE * (time.monotonic() - started)


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    names = sorted(tensors)
    return _digest(text + repr(names), (tensors[name] for name in names))


def _digest(text: str, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for tensor in tensors:
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
