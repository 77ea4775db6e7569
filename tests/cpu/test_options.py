"""A mask, a state, top_k and packed sequences, in each way that csrc/dpr/cpu/plan.h cuts a call."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.contract.layouts import transposed, with_incoming
from tests.dpr_calls import assert_close, assert_identical, assert_right, exact, make_call, only_training, run

pytestmark = pytest.mark.usefixtures("each_instruction_set", "nan_filled")

# x's shape, the widths and d_c. Rows are read in place where d is a multiple of 16, and else copied.
PLANS = {
    "sequences across tiles": ((2, 151, 48), (2, 9), 19),
    "sequences across tiles, copied": ((2, 151, 21), (3, 16), 19),
    "short sequences, several bands": ((23, 5, 272), (3, 7), 16),
    "folded": ((9, 13, 272), (1,), 19),
    "folded, copied": ((9, 13, 269), (1, 1), 19),
    "sliced": ((5, 7, 528), (2, 4), 67),
    "sliced, copied": ((5, 7, 517), (2, 4), 67),
}

# The sequences' lengths, d, the widths and d_c.
PACKINGS = {
    "ragged, across tiles": ([0, 3, 151, 1, 0, 48, 96, 2, 29, 0], 48, (2, 9), 19),
    "ragged, copied": ([97, 1, 1, 0, 130, 5], 21, (3, 16), 19),
    "gaps that end a tile early": ([1, 2, 0, 1] * 40 + [70], 16, (3, 63), 19),
    "folded": ([5, 0, 130, 1], 32, (1,), 19),
    "sliced": ([7, 0, 1, 22, 2], 528, (2, 4), 67),
    "too many gaps to slice": ([1] * 300, 259, (15,), 256),
}


def padded_with(value):
    """The op with `value` in the padding's x and incoming gradients. The padding's results are dropped."""

    def op(x, mask, **call):
        real = mask[..., None]
        outputs = fused_dpr(torch.where(real, x, value), mask=mask, **call)
        for output in outputs:
            output.register_hook(lambda gradient: torch.where(real, gradient, value))
        return tuple(torch.where(real, output, 0) for output in outputs)

    return op


@pytest.mark.parametrize("plan", PLANS)
def test_a_mask_with_top_k(plan, set_threads):
    call = make_call(*PLANS[plan], 11, masked=True, top_k=3, return_routing=True)
    expected = exact(call)
    set_threads(2)
    assert_close(run(call, "cpu"), expected)


@pytest.mark.parametrize("plan", PLANS)
def test_nan_in_the_padding_changes_no_bit(plan):
    call = make_call(*PLANS[plan], masked=True, return_routing=True)
    assert_identical(run(call, "cpu", padded_with(torch.nan)), run(call, "cpu", padded_with(0.0)))


def test_padding_passes_through_strided_half_tensors():
    call = make_call((3, 37, 41), (3, 4), dtype=torch.bfloat16, masked=True)
    call["x"] = transposed(call["x"].detach()).requires_grad_()
    assert_right(call, "cpu", around=with_incoming(transposed))


@pytest.mark.parametrize("new", [1, 3, 140])
@pytest.mark.parametrize("plan", PLANS)
@torch.no_grad()
def test_a_state_gives_the_end_of_the_whole_sequence(plan, new, set_threads):
    (sequences, _, channels), widths, context = PLANS[plan]
    shape = (sequences if new < 4 else 2, 17 + new, channels)
    call = make_call(shape, widths, context, causal=True, masked=True, return_routing=True, backend="cpu")
    call["mask"][:, 16:18] = True  # a stream skips padding at the ends of a chunk
    set_threads(2)
    whole = fused_dpr(**call)
    x, mask = call.pop("x"), call.pop("mask")
    *_, state = fused_dpr(x[:, :17], mask=mask[:, :17], return_state=True, **call)
    end = fused_dpr(x[:, 17:], mask=mask[:, 17:], state=state, **call)
    assert_close(dict(zip("yr", end, strict=True)), {"y": whole[0][:, 17:], "r": whole[1][:, 17:]})


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "masked": True, "top_k": 3}], ids=["plain", "causal, mask and top_k"]
)
@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_sequences(packing, options, set_threads):
    lengths, channels, widths, context = PACKINGS[packing]
    cu_seqlens = torch.tensor([0, *lengths]).cumsum(0)
    call = make_call((1, sum(lengths), channels), widths, context, cu_seqlens=cu_seqlens, **options)
    expected = exact(call)
    set_threads(2)
    assert_close(run(call, "cpu"), expected)


@pytest.mark.parametrize("tokens", [1, 50, 203])
def test_both_passes_choose_alike_between_patterns_that_differ_by_rounding(tokens):
    # With top_k = 1 and this dy, row k of the basis's gradient sums the tokens that backward gave to k.
    call = make_call((1, tokens, 16), (3,), 40, 6, top_k=1, return_routing=True)
    call = only_training(call, "basis")
    noise = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))
    call["centroids"].copy_(call["centroids"][0] * (1 + 2e-7 * noise))
    y, routing = fused_dpr(**call, backend="cpu")
    (gradient,) = torch.autograd.grad(y.sum(), call["basis"])
    assert tokens == 1 or routing[0].any(0).sum() > 1
    assert_close({"basis": gradient}, {"basis": call["gamma"] * routing[0].T @ call["x"][0]})
