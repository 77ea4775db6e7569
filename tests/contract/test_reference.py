"""The reference judges every other back end, so it is itself held to the paper's layer and to calculus."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.dpr_calls import as_function, assert_close, assert_right, eager, exact, make_call

OPTIONS = [{}, {"causal": True}, {"top_k": 2}, {"biases": False}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 9, 5), (2, 1, 5), (3, 5)], ids=str)
def test_matches_the_conv1d_form(shape, options):
    call = make_call(shape, (1, 2, 3, 4, 7), return_routing=True, **options)
    assert_close(exact(call), exact(call, eager), tolerance=1e-12)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_gradcheck_and_gradgradcheck(options):
    call = make_call((2, 3, 2), (2, 3), 3, 3, torch.float64, return_routing=True, **options)
    function, tensors = as_function(call, "reference")
    assert torch.autograd.gradcheck(function, tensors)
    assert torch.autograd.gradgradcheck(function, tensors)


def test_top_k_keeps_the_best_logits():
    call = make_call(return_routing=True)
    _, soft = fused_dpr(**call, backend="reference")
    _, hard = fused_dpr(**call, top_k=3)
    assert torch.equal(hard > 0, soft >= soft.topk(3).values[..., -1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["x", "proj_bias", "tau"])
@pytest.mark.parametrize("factor", [1.25, torch.nan])
def test_the_comparison_catches_one_wrong_gradient(dtype, name, factor):
    def faulty(**call):
        call[name] = call[name].clone()
        call[name].register_hook(lambda gradient: gradient * factor)
        return fused_dpr(**call)

    with pytest.raises(AssertionError, match=f"grad {name}"):
        assert_right(make_call(dtype=dtype), "reference", faulty)
