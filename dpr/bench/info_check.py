"""A back end against the reference in seconds, for `dpr info --check`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dpr.bench import ridge, verify
from dpr.bench.cases import Case, default_device
from dpr_kernels import backend_for, fused_dpr, ridge_backend_for, sparse_ridge_solve

# The first have several tiles, which end inside sequences, and sizes that fill no vector.
CASES: list[Case | ridge.RidgeCase] = [
    *(Case(11, 19, 88, patterns=5, dtype=dtype) for dtype in ("float32", "float16", "bfloat16")),
    *(ridge.RidgeCase(27, 7, 3, dtype=dtype) for dtype in ("float32", "float64")),
]


def _check(case: Any, op: Callable, choose: Callable, test: Callable, backend: str) -> tuple[bool, str]:
    title = f"{op.__name__:20}{case.dtype:10}"
    arguments = case.arguments(torch.device("cpu") if backend == "cpu" else default_device())
    try:
        choose(**arguments, backend=backend)
    except RuntimeError as refusal:
        return True, f"{title}skipped: {refusal}"
    try:
        error = test("it", functools.partial(op, backend=backend), arguments, getattr(torch, case.dtype))
    except Exception as failure:  # a kernel's compiler can raise anything; the other checks still run
        return False, f"{title}FAILED: {failure}"
    return True, f"{title}ok, worst relative error {error:.1e}"


def check_backend(backend: str) -> Iterator[tuple[bool, str]]:
    """For each op and dtype, whether all is well and a line that says so. A stated refusal is no failure."""
    for case in CASES:
        if isinstance(case, Case):
            yield _check(case, fused_dpr, backend_for, verify.verify, backend)
        else:
            yield _check(case, sparse_ridge_solve, ridge_backend_for, ridge.verify, backend)
