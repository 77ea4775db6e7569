"""The threads of a build without OpenMP, which the sixteen-lane module is."""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dpr_kernels import fused_dpr
from tests.dpr_calls import assert_identical, make_call, only_training, run

pytestmark = pytest.mark.usefixtures("sixteen_lanes")

ENOUGH_FOR_THREE_THREADS = (4, 12, 96), (3, 7), 48


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_helpers_follow_torchs_count_and_end_with_their_caller(sixteen_lane_module, set_threads):
    assert not sixteen_lane_module.has_openmp
    call = only_training(make_call(*ENOUGH_FOR_THREE_THREADS))
    set_threads(3)

    def tasks():
        return set(os.listdir("/proc/self/task"))

    def started_by_two_calls():
        before = tasks()
        fused_dpr(**call, backend="cpu")
        fused_dpr(**call, backend="cpu")
        return tasks() - before

    with ThreadPoolExecutor(1) as pool:
        helpers = pool.submit(started_by_two_calls).result()
    assert len(helpers) == 2
    deadline = time.monotonic() + 30  # Python's join returns before the thread has wholly ended
    while helpers & tasks() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not helpers & tasks()


def test_two_callers_at_once_get_the_same_bits(set_threads):
    set_threads(3)
    call = make_call(*ENOUGH_FOR_THREE_THREADS)
    expected = run(call, "cpu")
    with ThreadPoolExecutor(2) as pool:
        for actual in pool.map(run, [call] * 6, ["cpu"] * 6):
            assert_identical(actual, expected)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_starts_helpers_of_its_own(set_threads):
    set_threads(3)
    call = only_training(make_call(*ENOUGH_FOR_THREE_THREADS)) | {"backend": "cpu"}
    expected = fused_dpr(**call).tolist()

    def check():
        assert fused_dpr(**call).tolist() == expected

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
