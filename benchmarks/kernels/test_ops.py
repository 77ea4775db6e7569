"""The cases of `dpr bench` under pytest-benchmark: `make bench`."""

import functools

import pytest
import torch

from dpr.bench import compare, ridge
from dpr.bench.baselines import FORMS
from dpr.bench.cases import default_device, standard_cases

DEVICE = default_device()
DPR_CONTENDERS = ["fused_dpr", "eager, Conv1d", *(f"compiled, {name}" for name in FORMS)]
RIDGE_CONTENDERS = ["sparse_ridge_solve", "eager, solve_ex", "eager, elimination", "compiled, elimination"]


@functools.lru_cache(maxsize=1)
def prepared(module, case):
    arguments = case.arguments(DEVICE)
    precision = [case.precision] if module is compare else []
    return arguments, module.checked_contenders(arguments, ["auto"], True, *precision)[0]


def run(benchmark, module, case, which, contender):
    arguments, ops = prepared(module, case)
    (op,) = (op for label, op in ops.items() if label.startswith(contender))
    backward = which != "forward"
    call = compare.timed_call(op, arguments, backward)

    def finished_call():
        call()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    benchmark.group = f"{case}: {which}"
    with torch.set_grad_enabled(backward):
        finished_call()  # compiles, where the pass is new
        benchmark(finished_call)


@pytest.mark.parametrize("contender", DPR_CONTENDERS)
@pytest.mark.parametrize("which", compare.PASSES)
@pytest.mark.parametrize("case", standard_cases(DEVICE), ids=str)
def test_dpr(benchmark, case, which, contender):
    run(benchmark, compare, case, which, contender)


@pytest.mark.parametrize("contender", RIDGE_CONTENDERS)
@pytest.mark.parametrize("which", compare.PASSES)
@pytest.mark.parametrize("case", ridge.cases(ridge.SHAPES), ids=str)
def test_ridge(benchmark, case, which, contender):
    run(benchmark, ridge, case, which, contender)
