"""A back end against the reference in seconds, for `dpr info --check`."""

import functools
from collections.abc import Iterator

import torch

from dpr.bench.cases import Case, default_device
from dpr.bench.verify import TOLERANCES, verify
from dpr_kernels import backend_for, fused_dpr


def check_backend(backend: str) -> Iterator[tuple[bool, str]]:
    """For each dtype, whether all is well and a line that says so. A stated refusal is no failure."""
    device = torch.device("cpu") if backend == "cpu" else default_device()
    for dtype in TOLERANCES:
        name = str(dtype).removeprefix("torch.")
        # Several tiles, which end inside sequences, and sizes that fill no vector.
        arguments = Case(11, 19, 88, patterns=5, dtype=name).arguments(device)
        try:
            backend_for(**arguments, backend=backend)
        except RuntimeError as refusal:
            yield True, f"{name:10}skipped: {refusal}"
            continue
        try:
            error = verify("it", functools.partial(fused_dpr, backend=backend), arguments, dtype)
        except Exception as failure:  # a kernel's compiler can raise anything; the other checks still run
            yield False, f"{name:10}FAILED: {failure}"
        else:
            yield True, f"{name:10}ok, worst relative error {error:.1e}"
