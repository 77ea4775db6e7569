"""The AVX-512 build's tiling, on any machine. A panel is then four vectors, or 64 columns."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.contract.layouts import sliced, transposed, with_incoming
from tests.dpr_calls import HALF_TYPES, assert_right, make_call, map_tensors
from tests.ridge import problems

pytestmark = pytest.mark.usefixtures("sixteen_lanes", "nan_filled")

# x's shape, the widths, d_c and K
SHAPES = {
    "one token": ((1, 1, 5), (3,), 7, 5),
    "whole panels": ((3, 12, 128), (3, 7), 64, 8),
    "one vector over": ((3, 11, 64 + 7), (2, 5), 64 + 16, 5),
    "two vectors over": ((2, 19, 64 + 32), (1, 4), 64 + 17, 17),
    "three vectors over": ((2, 16, 128 + 33), (3,), 64 + 47, 35),
    "three vectors in all": ((5, 4, 48), (9,), 35, 67),
    "sequences across tiles": ((2, 131, 20), (2, 7), 19, 3),
    "pointwise": ((67, 3, 30), (1,), 16, 8),
    "pointwise, past a panel": ((9, 3, 64 + 30), (1,), 64 + 17, 8),
    "folded branches": ((9, 1, 64 + 30), (3, 2), 64 + 17, 8),
    "sliced": ((1, 11, 256 + 5), (3, 2), 128 + 3, 8),
}


def test_the_module_has_24_accumulators_of_16_lanes():
    from dpr_kernels.runtime import cpu

    assert cpu.kernels.saturate(cpu.instruction_set, 1, 1) == 2 * 24 * 16


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_shapes(shape, dtype, set_threads):
    set_threads(1)
    assert_right(make_call(*SHAPES[shape], dtype, return_routing=True), "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=str)
@pytest.mark.parametrize("layout", [transposed, sliced])
def test_strided_inputs(layout, dtype):
    call = map_tensors(make_call((2, 37, 41), (3, 4), dtype=dtype, causal=True), layout)
    assert_right(call, "cpu", around=with_incoming(layout))


@pytest.mark.parametrize("shape", ["whole panels", "sequences across tiles", "pointwise"])
def test_a_mask_with_top_k(shape):
    assert_right(make_call(*SHAPES[shape], masked=True, top_k=2, return_routing=True), "cpu")


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_several_threads(threads, set_threads):
    def op(**call):
        set_threads(threads)
        y = fused_dpr(**call)
        call["x"].register_hook(lambda _: set_threads(1))  # spares the reference
        return y

    assert_right(make_call((3, 47, 150), (3, 7), 70), "cpu", op)


@pytest.mark.parametrize("k", [3, 5])
def test_the_solver_with_eight_problems_at_once(k):
    problems.assert_exact_on_hard_problems("cpu", k)
    problems.assert_right(problems.make_call((19,), 6, k), "cpu")
