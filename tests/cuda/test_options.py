"""`mask`, `state` and `top_k` on an emulated GPU: the contract's own tests, and then the kernels' edges."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.backends import Backend
from tests.contract import test_mask, test_streaming, test_top_k
from tests.contract.layouts import with_incoming
from tests.contract.test_streaming import in_chunks
from tests.cuda.emulation import Gpu, take_launches
from tests.dpr_calls import assert_identical, assert_right, make_call, only_training, run

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def cases(*tests):
    """Each test with each row of its parameters, if it has any."""
    for test in tests:
        (mark,) = getattr(test, "pytestmark", [None])
        for number, row in enumerate(mark.args[1] if mark else [()]):
            arguments = (row,) if mark and isinstance(mark.args[0], str) else row
            yield pytest.param(test, arguments, id=f"{test.__name__}-{number}")


@pytest.mark.parametrize(
    ("test", "arguments"),
    list(
        cases(
            test_mask.test_any_mask_is_right,
            test_mask.test_a_mask_may_have_any_strides,
            test_mask.test_a_padded_sequence_gets_what_it_gets_alone,
            test_streaming.test_chunks_give_the_whole_sequences_outputs_and_gradients,
            test_streaming.test_any_batch_axes,
            test_streaming.test_the_state_is_a_new_plain_tensor_of_the_latest_inputs,
            test_top_k.test_top_k_is_right,
            test_top_k.test_keeping_every_pattern_changes_nothing,
            test_top_k.test_of_equal_logits_the_first_are_kept,
            test_top_k.test_nan_is_not_routed_away,
        )
    ),
)
def test_the_contract(emulate, test, arguments):
    emulate(Gpu(), test, Backend("cuda", "cpu"), *arguments)


def check_padding_is_ignored(sizes, options, lengths):
    call = make_call(*sizes, **options, param_dtype=F32, masked=True, return_routing=True)
    if lengths:  # a stream skips padding at the start of a chunk, where the whole sequence would have a hole
        call["mask"][:, lengths[0]] = True
    op, padding = in_chunks(*lengths) if lengths else fused_dpr, ~call["mask"][..., None]
    clean = assert_right(call, "cuda", op)

    def poisoned(tensor):
        poison = torch.tensor([torch.nan, torch.inf, -torch.inf]).repeat(tensor.numel())
        return torch.where(padding, poison[: tensor.numel()].view_as(tensor).to(tensor), tensor)

    x = poisoned(call["x"].detach()).requires_grad_()
    expected = clean | {name: poisoned(clean[name]) for name in ("y", "grad x")}
    actual = run(call | {"x": x}, "cuda", with_incoming(poisoned)(op))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("sizes", "options", "lengths"),
    [
        (((7, 11, 16), (3, 7)), {"dtype": BF16}, None),
        (((2, 19, 9), (15, 2), 72, 9), {"top_k": 4}, None),
        (((5, 6, 16), (3, 7)), {"dtype": F16, "causal": True, "top_k": 7}, (1, 5)),
    ],
    ids=["bf16", "the widest kernel, two panels, top_k", "chunks, top_k"],
)
def test_nan_and_inf_in_padding_pass_through_and_change_nothing_else(emulate, sizes, options, lengths):
    emulate(Gpu(), check_padding_is_ignored, sizes, options, lengths)


def check_padded_preact():
    def spoil(saved):
        if saved.shape != (3, 5, 16):
            return saved
        spoiled.append(saved.masked_fill(~call["mask"][..., None], 3e38))
        return spoiled[-1]

    call, spoiled = make_call(widths=(3,), masked=True, return_routing=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, spoil):
        actual = run(call, "cuda")
    assert spoiled
    assert_identical(actual, run(call, "cuda"))


def test_backward_takes_any_finite_preact_at_a_padded_token(emulate):
    emulate(Gpu(), check_padded_preact)


def check_chunks(sizes, lengths, dtype):
    call = only_training(make_call(*sizes, dtype=dtype, param_dtype=F32, causal=True, return_routing=True))
    assert_identical(run(call, "cuda", in_chunks(*lengths)), run(call, "cuda"))


@pytest.mark.parametrize(
    ("capability", "sizes", "lengths", "dtype"),
    [
        (90, ((11, 19, 8), (3, 7)), (1, 4, 5, 9), BF16),
        (90, ((2, 40, 8), (4,)), (3, 37), F32),
        (75, ((33, 5, 72), (15,)), (1, 4), F16),
    ],
    ids=["lengths around a strip", "longer than a warp's strips", "room for only three warps' rows"],
)
def test_chunks_give_the_same_bits_as_the_whole(emulate, capability, sizes, lengths, dtype):
    emulate(Gpu(capability, multiprocessors=1), check_chunks, sizes, lengths, dtype)


def blocks_of_a_step(sequences):
    fused_dpr(**make_call((sequences, 1, 8), causal=True), return_state=True, backend="cuda")
    return take_launches()[-1].blocks


def test_history_takes_no_strips(emulate):
    assert emulate(Gpu(multiprocessors=132), blocks_of_a_step, 16) == 2  # of one warp each
