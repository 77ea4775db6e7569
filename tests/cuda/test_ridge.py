"""The solver's kernels on an emulated GPU, through the public op. Each `check_*` runs in the worker."""

import math

import pytest
import torch

from dpr_kernels import sparse_ridge_solve
from tests.contract.layouts import LAYOUTS, with_incoming
from tests.cuda.bugs import RIDGE_BUGS
from tests.cuda.emulation import FALLING, NOT_RUN, RISING, SHUFFLED, STREAM, CaughtError, Gpu, take_launches
from tests.dpr_calls import assert_identical, map_tensors, only_training
from tests.ridge.problems import F64, assert_exact_on_hard_problems, assert_right, make_call, run


@pytest.fixture(scope="module")
def emulate(emulator_for):
    return emulator_for("ridge")


def check_right(*sizes):
    return assert_right(make_call(*sizes), "cuda")


# Each of the three search kernels, on blocks of 32 to 256 threads.
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, F64), (4, 2, torch.float32), (13, 4, F64), (64, 2, F64), (8, 7, F64), (10, 10, F64)],
    ids=str,
)
def test_right_in_any_order_of_threads(emulate, sizes):
    first, *others = (
        emulate(Gpu(order=order), check_right, (2,), *sizes) for order in (RISING, FALLING, SHUFFLED)
    )
    for other in others:
        assert_identical(other, first)


@pytest.mark.parametrize("k", [2, 3, 5])
def test_hard_problems(emulate, k):
    emulate(Gpu(), assert_exact_on_hard_problems, "cuda", k)


def check_layouts_and_single_gradients():
    for layout in LAYOUTS:
        assert_right(map_tensors(make_call((2,)), layout), "cuda", with_incoming(layout)(sparse_ridge_solve))
    for name in ("gram", "rhs", "ridge"):
        assert_right(only_training(make_call((2,)), name), "cuda")
    assert_right(make_call((2,)) | {"ridge": 0.1}, "cuda")


def test_layouts_and_single_gradients(emulate):
    emulate(Gpu(), check_layouts_and_single_gradients)


def check_nan_and_a_false_solution():
    call = make_call((3,))
    clean = run(call, "cuda")
    call["gram"].data[1, 2, 2] = math.nan
    for name, value in run(call, "cuda").items():
        assert value[1].isnan().all()
        assert torch.equal(value[::2], clean[name][::2])
    # Through torch.ops, w can hold more positive entries than a factor has rows, or none.
    gram, rhs, _, _ = only_training(make_call((2,), 40)).values()
    for w in (rhs.abs(), -rhs.abs()):
        torch.ops.dpr_kernels.ridge_backward(gram, rhs, None, 0.0, 2, "cuda", w, w, [True] * 3)


def test_nan_and_a_false_solution(emulate):
    emulate(Gpu(), check_nan_and_a_false_solution)


def check_limits():
    for experts, k, reason in ((65, 1, "E is 65, but .* most 64"), (24, 24, "k is 24, but .* most 23")):
        with pytest.raises(RuntimeError, match=reason):
            run(make_call((1,), experts, k), "cuda")


def test_wide_and_dense_calls_are_left_to_another_back_end(emulate):
    emulate(Gpu(), check_limits)


def check_launches(experts, k):
    run(make_call((862,), experts, k), "cuda")
    return [(x.blocks, x.threads, x.shared_bytes <= 24 * 1024, x.stream) for x in take_launches()]


@pytest.mark.parametrize(("experts", "k", "threads"), [(8, 4, 32), (16, 4, 256), (64, 5, 256)])
def test_one_launch_each_way_with_a_block_for_each_problem(emulate, experts, k, threads):
    expected = [(862, threads, True, STREAM), (862, 32, True, STREAM)]
    assert emulate(Gpu(75, NOT_RUN), check_launches, experts, k) == expected


def check_past_every_barrier():
    assert_right(map_tensors(make_call((6,), 11, 4), lambda tensor: 2.0**120 * tensor), "cuda")


def try_both_orders(emulate, name):
    for order in (RISING, FALLING):
        emulate(Gpu(order=order, bug=name), check_past_every_barrier)


def test_with_no_switch_on_the_copy_is_right(emulate):
    try_both_orders(emulate, None)


@pytest.mark.parametrize("name", RIDGE_BUGS)
def test_a_bug_is_caught(emulate, name):
    with pytest.raises(CaughtError, match=r"relative error|AddressSanitizer|wait at different"):
        try_both_orders(emulate, name)
