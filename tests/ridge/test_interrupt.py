"""Ctrl-C during a CPU solve. Each call here would run for many seconds."""

import math
import signal
import threading

import pytest
import torch

from dpr_kernels.ridge.operands import Problems
from tests.ridge.problems import F64, assert_right, make_call

pytestmark = pytest.mark.parametrize("kernels", ["cpu"], indirect=True)


def interrupt(function):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach the main thread alone")
    timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGINT])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            timer.start()
            function()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


def copies(count, experts, k):
    """Problems whose optimum without the limit has every expert, and an output of NaN."""
    gram, rhs = torch.eye(experts, dtype=F64), torch.zeros(experts, dtype=F64)
    problems = Problems(gram.expand(count, -1, -1), rhs.expand(count, -1), None, 0.0, k)
    return problems, torch.full((count, experts), math.nan, dtype=F64)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("sizes", [(20_000, 24, 6), (2000, 200, 200)], ids=str)
def test_forward_stops_early(kernels, set_threads, threads, sizes):
    from dpr_kernels.ridge import cpu

    set_threads(threads)
    problems, w = copies(*sizes)
    interrupt(lambda: cpu.forward(problems, w))
    assert w[-1].isnan().all()
    assert_right(make_call(), "cpu")


def test_the_caller_looks_for_signals_while_it_waits_for_another_thread(kernels, set_threads):
    from dpr_kernels.ridge import cpu

    set_threads(2)
    problems, w = copies(2, 1024, 1024)
    rhs = problems.rhs.clone()
    rhs[0, 0] = math.nan  # soon done, and most often by the caller
    interrupt(lambda: cpu.forward(problems._replace(rhs=rhs), w))
    assert not (w[1] > 0).all()


def test_backward_stops_early(kernels):
    from dpr_kernels.ridge import cpu

    problems, drhs = copies(4000, 300, 300)
    w = torch.full_like(drhs, 1 / 300)
    interrupt(lambda: cpu.backward(problems, w, w, [None, drhs, None]))
    assert drhs[-1].isnan().all()
