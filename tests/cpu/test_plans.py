"""Each way in which csrc/dpr/cpu/plan.h cuts a call."""

from unittest import mock

import pytest
import torch

from dpr_kernels.dpr.operands import Options, Sizes
from tests.contract.layouts import sliced
from tests.dpr_calls import assert_close, assert_right, exact, make_call, map_tensors, only_training, run

pytestmark = pytest.mark.usefixtures("each_instruction_set", "nan_filled")

TRAINED = [None, "x", "conv_weights[0]", "conv_biases[0]", "proj_weight", "basis"]
# x's shape, the widths and d_c. From 65,536 weights on, a projection is large. A block has 256 channels.
FOLDING = {
    "width 1": ((13, 7, 269), (1,), 39),
    "width 1, in place": ((13, 7, 272), (1,), 39),
    "L = 1": ((91, 1, 269), (4, 1, 7), 39),
    "L = 1, large": ((389, 1, 517), (3, 2), 67),
}
LARGE = {
    "sliced, one token": ((1, 1, 517), (3, 7), 67),
    "sliced": ((5, 7, 517), (2, 15), 67),
    "sliced, in place": ((5, 7, 528), (2, 15), 67),
    "sliced, several dot products a part": ((5, 19, 1283), (2,), 67),
    "packed, in place": ((3, 131, 528), (3, 7), 67),
    "sliced backward alone": ((2, 53, 517), (3, 7), 67),
    "packed": ((3, 131, 517), (3, 7), 67),
    "sliced, padded rows": ((3, 3, 140), (3, 4), 256),
    "packed, padded rows": ((3, 131, 140), (3, 4), 256),
}


@pytest.mark.parametrize("width", [*range(1, 10), 14, 15, 22])
def test_each_number_of_taps_in_a_pass(width):
    # Up to 7 taps make a pass, and 23 tokens go as five groups of four, one of two and one alone.
    assert_right(make_call((2, 23, 48), (width, 2)), "cpu")


@pytest.mark.parametrize("threads", [1, 2])
def test_more_than_65536_tokens_a_thread(threads, set_threads):
    set_threads(threads)
    assert_right(make_call((3, 22_003 * threads, 3), (2,), 3, 2), "cpu")


def test_long_sums_of_equal_terms_do_not_drift(set_threads):
    # Equal terms round the same way each time, and short sequences make the most additions.
    set_threads(1)
    call = only_training(make_call((21_845, 3, 16), (3,), 16, 4), "conv_weights[0]", "proj_weight", "basis")
    call["x"] = call["x"][0, 0].expand_as(call["x"])

    def around(op):
        return lambda **call: op(**call).sum()

    assert_right(call, "cpu", around=around)


def test_more_threads_than_tokens(set_threads):
    # Enough work for three parts, so that most of the team has none.
    call = make_call((2, 19, 130), (3, 7), 48)
    expected = exact(call)
    set_threads(40)
    actual = run(call, "cpu")
    set_threads(1)
    assert_close(actual, expected)


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("shape", [*FOLDING, "sliced"])
def test_each_gradient_alone(shape, trained, set_threads):
    set_threads(2)
    call = make_call(*(FOLDING | LARGE)[shape], 5)
    assert_right(only_training(call, trained) if trained else call, "cpu")


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("shape", LARGE)
def test_a_large_projection(shape, threads, set_threads):
    call = make_call(*LARGE[shape], 5, return_routing=True)
    expected = exact(call)
    set_threads(threads)
    assert_close(run(call, "cpu"), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_sliced_call_reads_half_weights_in_place(dtype):
    assert_right(map_tensors(make_call(*LARGE["sliced"], 5, dtype), sliced), "cpu")


@pytest.mark.parametrize("sequences", [32, 64])
def test_the_workspace_of_few_tokens_is_bounded_on_64_threads(sequences):
    from dpr_kernels.dpr import cpu

    x, sizes = torch.empty(sequences, 12, 4096), Sizes(12, 4096, 1024, 8, (3, 7))
    absent, options = [None] * 8, Options(2, False, None, False, 0, None)
    with (
        mock.patch.object(torch, "get_num_threads", return_value=64),
        mock.patch.object(cpu.cpu, "workspace", side_effect=MemoryError) as workspace,
        pytest.raises(MemoryError),  # so that no kernel runs
    ):
        cpu.backward(x, None, absent, sizes, options, None, x, None, None, absent)
    x_and_projection = sequences * 12 * 4096 + 1024 * 2 * 4096
    assert workspace.call_args.args[1] < 10 * x_and_projection
