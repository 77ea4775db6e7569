"""bf16 operands, forced on: with the CPU's own instructions, and in plain arithmetic on any machine."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.dpr_calls import assert_identical, assert_right, make_call, only_training, run

pytestmark = pytest.mark.usefixtures("nan_filled")

BF16 = torch.bfloat16
# x's shape, the widths and d_c. An odd d, d_c or number of tokens leaves half a pair.
SHAPES = {
    "whole pairs": ((3, 12, 128), (3, 7), 64),
    "half pairs": ((3, 11, 128 + 17), (2, 5), 64 + 17),
    "few channels": ((3, 5, 13), (3,), 65),
    "sequences across tiles": ((1, 203, 48), (2, 9), 67),
    "width 1": ((5, 7, 144), (1,), 79),
    "sliced backward": ((3, 23, 173), (3, 4), 193),
    "shared weights": ((3, 129, 131), (3, 4), 256),
}


@pytest.fixture(params=["avx512_bf16", "sixteen lanes"])
def cpu(request, monkeypatch):
    from dpr_kernels.runtime import cpu

    if request.param == "sixteen lanes":
        request.getfixturevalue("sixteen_lanes")
    elif cpu.kernels.has_bf16:
        monkeypatch.setattr(cpu, "instruction_set", "avx512")
    else:
        pytest.skip("the CPU or the compiler lacks avx512_bf16")
    monkeypatch.setattr(cpu, "bf16_products", True)
    return cpu


def with_and_without(cpu, call, autocast=None):
    op = torch.autocast("cpu", autocast)(fused_dpr) if autocast else fused_dpr
    forced = run(call, "cpu", op)
    cpu.bf16_products = False
    return forced, run(call, "cpu", op)


@pytest.mark.parametrize("shape", SHAPES)
def test_autocast_is_within_twice_eagers_error(cpu, shape, set_threads):
    set_threads(2)
    call = make_call(*SHAPES[shape], return_routing=True)
    assert_right(call, "cpu", autocast=BF16)

    forced, plain = with_and_without(cpu, call, BF16)
    assert not torch.equal(forced["y"], plain["y"])


@pytest.mark.parametrize("param_dtype", [torch.float32, BF16], ids=str)
def test_a_masked_bf16_input(cpu, param_dtype):
    call = make_call(*SHAPES["half pairs"], dtype=BF16, param_dtype=param_dtype, masked=True, causal=True)
    assert_right(call, "cpu")

    forced, plain = with_and_without(cpu, call)
    assert not torch.equal(forced["y"], plain["y"])


@pytest.mark.parametrize("trained", ["x", "conv_weights[0]", "proj_weight"])
def test_each_gradient_alone_after_a_forward_pass_in_fp32(cpu, trained):
    # With so few tokens only the backward pass has bf16 products, so any difference comes from there.
    call = only_training(make_call((1, 7, 173), (3, 4), 193), trained)
    assert_right(call, "cpu", autocast=BF16)

    forced, plain = with_and_without(cpu, call, BF16)
    assert torch.equal(forced["y"], plain["y"])
    assert not torch.equal(forced[f"grad {trained}"], plain[f"grad {trained}"])


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, None), (torch.float16, None), (torch.float32, torch.float16)]
)
def test_calls_that_do_not_ask_for_bf16_keep_fp32_products(cpu, dtype, autocast):
    assert_identical(*with_and_without(cpu, make_call(*SHAPES["whole pairs"], dtype=dtype), autocast))


def test_a_nan_stays_in_its_sequence(cpu):
    call = make_call(*SHAPES["half pairs"], dtype=BF16)
    clean = run(call, "cpu")
    call["x"].data[1] = torch.nan
    spoiled = run(call, "cpu")
    for name in ("y", "grad x"):
        assert spoiled[name][1].isnan().all()
        assert torch.equal(spoiled[name][::2], clean[name][::2])
