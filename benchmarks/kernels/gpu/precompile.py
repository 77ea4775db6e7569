"""Calls one contender of `dpr bench` on one case, so that its compiled code is in the caches on disk."""

import json
import os
import sys
from pathlib import Path

import torch

from dpr.bench import compare, ridge, verify
from dpr.bench.cases import Case, default_device


def main(contender: str, fields: str) -> None:
    """`contender` is a back end or a baseline's label, and `fields` is the case as JSON."""
    values, compiled = json.loads(fields), contender.startswith("compiled")
    backends = [] if compiled else [contender]
    case = ridge.RidgeCase(**values) if "experts" in values else Case(**values)
    arguments = case.arguments(default_device())
    try:
        if isinstance(case, Case):
            ops = compare.contenders(arguments, backends, compiled, case.precision)
        else:
            ops = ridge.contenders(arguments, backends, compiled)
    except RuntimeError as refusal:  # a sweep has cases past a back end's limits, and skips them too
        print(refusal)
        return
    (op,) = (op for label, op in ops.items() if contender in label)
    verify.results(op, arguments, None)
    with torch.no_grad():
        op(**arguments)

    # Inductor has just tuned its kernels on a GPU that others were using, which could slow the baselines.
    for tuning in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).glob("*/*.best_config"):
        tuning.unlink(missing_ok=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
