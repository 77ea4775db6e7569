"""The far ends of the CPU kernels' hand-written conversions between dtypes."""

import math

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.dpr_calls import HALF_TYPES

pytestmark = pytest.mark.usefixtures("each_instruction_set", "nan_filled")


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def assert_same_bits(actual, expected):
    """Any NaN will do for a NaN."""
    numbers = ~expected.isnan()
    assert torch.equal(~actual.isnan(), numbers)
    assert torch.equal(actual[numbers].view(torch.int16), expected[numbers].view(torch.int16))


def pointwise(x, basis, gamma):
    """x * (1 + gamma * basis): with one pattern the routing is exactly 1."""
    channels = x.shape[-1]
    zeros = [torch.zeros(channels, 1, 1)], None, torch.zeros(1, channels), None
    return fused_dpr(x, *zeros, torch.ones(1, 1), basis.view(1, channels), 1.0, gamma, backend="cpu")


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_every_half_value_survives_zero_gamma(dtype):
    x = every_value(dtype).view(-1, 32)
    # An inf or a NaN makes its token's routing NaN, as in the reference.
    expected = torch.where(x.isfinite().all(-1, keepdim=True), x, torch.nan)
    assert torch.equal(expected.isfinite(), x.isfinite())
    assert_same_bits(pointwise(x, torch.ones(32), 0.0), expected)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_every_half_value_is_read_exactly(dtype):
    # In the basis, infinities and NaNs stay in their own channel.
    basis = every_value(dtype)
    for gamma in (1.0, 2.0**24, 2.0**-24):
        y = pointwise(torch.ones(1, len(basis)), basis, gamma)
        torch.testing.assert_close(y[0], 1 + gamma * basis.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_every_half_value_is_rounded_as_torch_does(dtype):
    # Gains that give ties, near ties, denormals, overflow, and the non-finite.
    eps = torch.finfo(dtype).eps
    near_one = [1 + eps / 2, 1 + eps / 2 + 2**-23, 1 + eps / 2 - 2**-23, 1 - eps / 4]
    basis = torch.tensor([*near_one, 1.5, -0.5, 0.75, 1 / 3, 2**-10, 2, 1e3, 0, math.inf, math.nan]) - 1
    values = every_value(dtype)
    x = values[values.isfinite(), None].repeat(1, len(basis))
    assert_same_bits(pointwise(x, basis, 1.0), (x.float() * (1 + basis)).to(dtype))
