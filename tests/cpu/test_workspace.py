from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.dpr_calls import assert_identical, make_call, run


@pytest.fixture
def cpu():
    return pytest.importorskip("dpr_kernels.runtime.cpu")


def test_what_the_last_call_left_reaches_no_result(cpu):
    call = make_call((5, 23, 70), (3, 7), 20, return_routing=True)
    expected = run(call, "cpu")
    kept = cpu.workspace(call["x"], 1)
    with torch.inference_mode():  # in which an earlier test may have made it
        kept.fill_(torch.nan)
    assert_identical(run(call, "cpu"), expected)
    assert cpu.workspace(call["x"], 1) is kept
    assert not kept.isnan().all()


def test_each_thread_has_its_own_and_a_huge_one_is_not_kept(cpu):
    x = torch.empty(0)
    mine = cpu.workspace(x, 8)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(cpu.workspace, x, 8).result().data_ptr() != mine.data_ptr()
    assert cpu.workspace(x, cpu.KEPT_FLOATS + 1).numel() > cpu.KEPT_FLOATS
    assert cpu.workspace(x, 8) is mine
