"""The cases of `dpr bench` under pytest-benchmark: `make bench`."""

import functools

import pytest
import torch

from dpr.bench.baselines import FORMS
from dpr.bench.cases import default_device, standard_cases
from dpr.bench.compare import PASSES, checked_contenders, timed_call

DEVICE = default_device()
CONTENDERS = ["fused_dpr", "eager, Conv1d", *(f"compiled, {name}" for name in FORMS)]


@functools.lru_cache(maxsize=1)
def prepared(case):
    arguments = case.arguments(DEVICE)
    return arguments, checked_contenders(arguments, ["auto"], compiled=True)[0]


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("case", standard_cases(DEVICE), ids=str)
def test_dpr(benchmark, case, which, contender):
    arguments, ops = prepared(case)
    (op,) = (op for label, op in ops.items() if label.startswith(contender))
    backward = which != "forward"
    call = timed_call(op, arguments, backward)

    def finished_call():
        call()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    benchmark.group = f"{case}: {which}"
    with torch.set_grad_enabled(backward):
        finished_call()  # compiles, where the pass is new
        benchmark(finished_call)
