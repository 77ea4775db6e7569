"""Runs a back end on awkward calls, and little else: the program that compute-sanitizer watches."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dpr.bench.cases import Case, default_device, half_dtype, trainable
from dpr.bench.ridge import RidgeCase
from dpr_kernels import fused_dpr, sparse_ridge_solve

CASES = [
    Case(23, 12, 256),
    Case(3, 67, 77, (1, 4, 15), patterns=5, causal=True),
    Case(9, 1, 16, (3,), patterns=2),
    Case(5, 9, 40, masked=True, top_k=2, step=True),
]
RIDGE_CASES = [
    RidgeCase(37, 4, 2),
    RidgeCase(5, 7, 7, False),
    RidgeCase(3, 16, 4),
    RidgeCase(3, 5, 3, dtype="float32"),
]
PAST_TRITON = [RidgeCase(2, 11, 9), RidgeCase(2, 64, 2), RidgeCase(1, 23, 1), RidgeCase(2, 17, 5)]


def _finish(case: object, outputs: Sequence[Tensor], arguments: dict[str, Any]) -> None:
    gradients = torch.autograd.grad(
        outputs, list(trainable(arguments).values()), [t.detach() for t in outputs]
    )
    if not all(t.cpu().isfinite().all() for t in (*outputs, *gradients)):
        raise SystemExit(f"{case} gave a value that is not finite")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    backend = parser.parse_args().backend
    device = torch.device("cpu") if backend == "cpu" else default_device()
    dtypes = [torch.float32, torch.float16]
    if device.type == "cpu" or half_dtype(device) is torch.bfloat16:
        dtypes.append(torch.bfloat16)
    for case, dtype in itertools.product(CASES, dtypes):
        arguments = replace(case, dtype=str(dtype).removeprefix("torch.")).arguments(device)
        _finish(f"{case} in {dtype}", fused_dpr(**arguments, return_routing=True, backend=backend), arguments)
    solves = RIDGE_CASES + PAST_TRITON * (backend != "triton")
    for solve in solves:
        arguments = solve.arguments(device)
        _finish(solve, [sparse_ridge_solve(**arguments, backend=backend)], arguments)
    print(f"{len(CASES) * len(dtypes) + len(solves)} calls ran on {backend}")


if __name__ == "__main__":
    main()
