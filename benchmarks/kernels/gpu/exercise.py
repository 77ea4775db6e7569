"""Runs a back end on awkward calls, and little else: the program that compute-sanitizer watches."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dpr.bench.cases import Case, default_device, dtype_name, half_dtype, trainable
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


def cases(backend: str, half: str) -> list[Case | RidgeCase]:
    """`half` is bfloat16 where the device has it."""
    dtypes = dict.fromkeys(["float32", "float16", half])
    solves = RIDGE_CASES if backend == "triton" else RIDGE_CASES + PAST_TRITON
    return [*(replace(case, dtype=dtype) for case in CASES for dtype in dtypes), *solves]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("--only", type=int, help="the index of a case")
    args = parser.parse_args(argv)
    device = torch.device("cpu") if args.backend == "cpu" else default_device()
    every = cases(args.backend, "bfloat16" if device.type == "cpu" else dtype_name(half_dtype(device)))
    chosen = every if args.only is None else [every[args.only]]
    for case in chosen:
        arguments = case.arguments(device)
        if isinstance(case, Case):
            _finish(case, fused_dpr(**arguments, return_routing=True, backend=args.backend), arguments)
        else:
            _finish(case, [sparse_ridge_solve(**arguments, backend=args.backend)], arguments)
    print(f"{len(chosen)} calls ran on {args.backend}")


if __name__ == "__main__":
    main()
