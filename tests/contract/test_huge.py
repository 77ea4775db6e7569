"""More than 2^31 elements. Runs with --huge."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.dpr_calls import assert_close, assert_right, named_tensors


def test_strides_past_2_to_the_31(kernels):
    """Three sequences, a gigaelement apart. The untouched gaps cost a CPU no memory, so this is cheap."""

    def op(x, **rest):
        return fused_dpr(x.new_empty_strided(x.shape, (2**30 + 16, 16, 1)).copy_(x), **rest)

    assert_right(
        kernels.call((3, 5, 16), (2,), dtype=torch.float16, param_dtype=torch.float32), kernels.name, op
    )


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2**19 + 8, 16, 256), (1, 2**23 + 128, 256)], ids=["many", "long"])
def test_more_than_2_to_the_31_elements(kernels, shape):
    """x, y and dx take 4 GiB each in fp16, the pre-activation half a GiB, and dy reuses y."""
    if kernels.interpreted:
        pytest.skip("too large for Triton's interpreter")
    call = kernels.call((2, 16, 256), (3,), dtype=torch.float16, param_dtype=torch.float32, biases=False)
    # Only the first and last 16 tokens are not zero. With no biases, and y as the incoming gradient, the
    # others add nothing to any gradient, so a call on those two pieces alone gives the whole answer.
    pieces = call["x"].detach()
    x = pieces.new_zeros(shape)
    x.view(-1, 16, 256)[[0, -1]] = pieces

    def results(call):
        leaves = named_tensors(call)
        y = fused_dpr(**call, backend=kernels.name)
        gradients = torch.autograd.grad(y, list(leaves.values()), y.detach())
        return {"y": y.detach()} | {f"grad {name}": g for name, g in zip(leaves, gradients, strict=True)}

    actual = results(call | {"x": x.requires_grad_()})
    for name in ("y", "grad x"):
        blocks = actual[name].view(-1, 16, 256)
        assert not any(part.any() for part in blocks[2:-2].split(2**14)), name
        actual[name] = blocks[[0, -1]]
    assert_close(actual, results(call))
