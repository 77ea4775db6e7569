"""Padding has no effect on real tokens or on any parameter, whatever it holds."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.contract.layouts import transposed
from tests.dpr_calls import assert_all_close, assert_right, named_tensors, only_training

pytestmark = pytest.mark.usefixtures("nan_filled")


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (3, 53, 16), "widths": (4,)},
        {"shape": (2, 3, 5, 19), "widths": (1, 3), "causal": True, "top_k": 3},
        {"shape": (9, 2, 8), "widths": (1,), "biases": False},
        {"shape": (3, 11, 24), "widths": (2, 3), "dtype": torch.float16, "param_dtype": torch.float32},
    ],
    ids=["across tiles", "causal, top_k", "pointwise", "fp16"],
)
def test_any_mask_is_right(build, options):
    assert_right(build.call(**options, masked=True, return_routing=True), build.name)


def test_a_mask_may_have_any_strides(kernels):
    call = kernels.call((3, 5, 16), (3,), masked=True)
    assert_right(
        call | {"mask": transposed(call["mask"]), "x": transposed(call["x"].detach()).requires_grad_()},
        kernels.name,
    )
    assert_right(only_training(call | {"mask": call["mask"][:1].expand(3, 5)}), kernels.name)


@pytest.mark.parametrize("causal", [False, True])
def test_a_padded_sequence_gets_what_it_gets_alone(build, causal):
    call = build.call((1, 6, 20), (2, 5), causal=causal, return_routing=True, backend=build.name)
    (x, *parameters), spans = named_tensors(call).values(), [slice(0, 6), slice(3, 9), slice(5, 11)]
    alone = fused_dpr(**call)
    incoming = [output.detach().cos() for output in alone]
    dx, *gradients = torch.autograd.grad(alone, [x, *parameters], incoming)

    def padded(tensor, fill):
        """The sequence at three places, and a row that is all padding."""
        batch = tensor.new_full((4, 11, *tensor.shape[2:]), fill)
        for row, span in zip(batch, spans, strict=False):
            row[span] = tensor.detach()[0]
        return batch

    mask, batch = padded(x[..., 0], 0) != 0, padded(x, torch.nan)
    batch[3, 4] = torch.arange(20)
    y, routing = outputs = fused_dpr(**call | {"x": batch.requires_grad_(), "mask": mask})
    dy, drouting = (padded(gradient, torch.nan) for gradient in incoming)
    dy[3, 4] = 7
    dbatch, *sums = torch.autograd.grad(outputs, [batch, *parameters], [dy, drouting])

    assert_all_close([t[mask] for t in (y, routing, dbatch)], [t[0].repeat(3, 1) for t in (*alone, dx)], 2e-6)
    assert_all_close(sums, [3 * gradient for gradient in gradients], 2e-5)
    torch.testing.assert_close(
        (y[~mask], dbatch[~mask]), (batch[~mask], dy[~mask]), rtol=0, atol=0, equal_nan=True
    )
    assert not routing[~mask].any()


def test_second_derivatives_are_finite_on_long_padding(backend):
    # With no biases, a token deep in the padding has a context of zero.
    call = backend.call((1, 9, 6), (3,), biases=False, backend=backend.name)
    y = fused_dpr(**call, mask=(torch.arange(9, device=backend.device) < 4)[None])
    (dx,) = torch.autograd.grad(y.square().sum(), call["x"], create_graph=True)
    assert all(
        g.isfinite().all() for g in torch.autograd.grad(dx.square().sum(), [*named_tensors(call).values()])
    )
