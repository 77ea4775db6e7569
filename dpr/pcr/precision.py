"""The fit sums squares, whose small directions 10 bits of mantissa would lose."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and TF32 or bf16 inside fp32 matrix products."""
    libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined, unused-ignore]
    before = [library.fp32_precision for library in libraries]
    # PyTorch has an older setting too, which it refuses to read unless the newer ones agree with it.
    for library in libraries:
        library.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for library, precision in zip(libraries, before, strict=True):
            library.fp32_precision = precision
