"""Runs a back end on awkward calls, and little else: the program that compute-sanitizer watches."""

import argparse
import itertools

import torch

from dpr.bench.cases import Case, default_device, half_dtype, leaves
from dpr_kernels import fused_dpr

CASES = [
    Case(23, 12, 256),
    Case(3, 67, 77, (1, 4, 15), patterns=5, causal=True),
    Case(9, 1, 16, (3,), patterns=2),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    backend = parser.parse_args().backend
    device = torch.device("cpu") if backend == "cpu" else default_device()
    dtypes = [torch.float32, torch.float16]
    if device.type == "cpu" or half_dtype(device) is torch.bfloat16:
        dtypes.append(torch.bfloat16)
    for case, dtype in itertools.product(CASES, dtypes):
        arguments = case.arguments(device)
        arguments["x"] = arguments["x"].detach().to(dtype).requires_grad_()
        outputs = fused_dpr(**arguments, return_routing=True, backend=backend)
        gradients = torch.autograd.grad(
            outputs, list(leaves(arguments).values()), [t.detach() for t in outputs]
        )
        if not all(t.cpu().isfinite().all() for t in (*outputs, *gradients)):
            raise SystemExit(f"{case} in {dtype} gave a value that is not finite")
    print(f"{len(CASES) * len(dtypes)} calls ran on {backend}")


if __name__ == "__main__":
    main()
