"""Outputs and gradients match the fp64 reference, for any shape, stride, dtype and option."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.contract.layouts import LAYOUTS, with_incoming
from tests.dpr_calls import assert_close, assert_right, exact, map_tensors, only_training, run, sizes_of_terms

pytestmark = pytest.mark.usefixtures("nan_filled")

# x's shape, the widths, d_c and K
SHAPES = {
    "one token": ((1, 1, 24), (3, 7), 16, 8),
    "L=1": ((9, 1, 24), (3, 7), 16, 8),
    "L shorter than the kernel": ((3, 2, 16), (9,), 16, 8),
    "even widths": ((2, 7, 16), (2, 4), 16, 8),
    "width 1": ((3, 5, 24), (1,), 16, 8),
    "width 1 among three": ((3, 5, 16), (3, 1, 5), 16, 8),
    "four branches": ((2, 9, 9), (1, 2, 3, 5), 16, 4),
    "width 15": ((2, 19, 8), (15,), 16, 8),
    "primes": ((3, 11, 37), (3, 5), 19, 5),
    "one channel": ((3, 7, 1), (3,), 5, 3),
    "one pattern": ((3, 5, 24), (3,), 16, 1),
    "many patterns": ((2, 5, 16), (3,), 16, 31),
    "wide context": ((2, 5, 16), (3,), 131, 8),
    "no batch axis": ((7, 16), (3,), 16, 8),
    "three batch axes": ((2, 1, 3, 4, 16), (3,), 16, 8),
    "sequences across tiles": ((3, 53, 16), (4,), 16, 8),
    "channels across tiles": ((2, 5, 133), (3,), 16, 8),
}
LARGE_SHAPES = {
    "the paper's": ((56, 12, 256), (3, 7), 64, 8),
    "pointwise": ((101, 12, 128), (1,), 32, 8),
    "long sequences": ((2, 1031, 40), (3, 7), 16, 8),
    "wide": ((3, 50, 512), (3, 7), 128, 16),
    "65,537 sequences": ((65_537, 2, 3), (3,), 8, 3),
}
DTYPES = {
    "fp16": (torch.float16, torch.float16),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16 x, fp32 parameters": (torch.float16, torch.float32),
    "bf16 x, fp32 parameters": (torch.bfloat16, torch.float32),
    "fp32 x, fp16 parameters": (torch.float32, torch.float16),
    "fp16 x, bf16 parameters": (torch.float16, torch.bfloat16),
}
TRAINED = {
    "x": ["x"],
    "all but x": [
        *("conv_weights[0]", "conv_weights[1]", "conv_biases[0]", "conv_biases[1]"),
        *("proj_weight", "proj_bias", "centroids", "basis", "tau", "gamma"),
    ],
    "one weight": ["conv_weights[1]"],
    "one bias": ["conv_biases[0]"],
    "proj_weight": ["proj_weight"],
    "proj_bias": ["proj_bias"],
    "centroids": ["centroids"],
    "tau": ["tau"],
    "basis": ["basis"],
    "gamma": ["gamma"],
    "nothing": [],
}
SMALL = ((3, 5, 20), (2, 3))


@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_shapes(build, shape):
    assert_right(build.call(*SHAPES[shape]), build.name)


@pytest.mark.parametrize("shape", LARGE_SHAPES)
def test_large_shapes(build, shape):
    if build.interpreted:
        pytest.skip("too large for Triton's interpreter")
    assert_right(build.call(*LARGE_SHAPES[shape]), build.name)


@pytest.mark.parametrize("shape", ["L shorter than the kernel", "four branches", "sequences across tiles"])
def test_causal(build, shape):
    assert_right(build.call(*SHAPES[shape], causal=True), build.name)


@pytest.mark.parametrize("dtypes", DTYPES)
def test_dtypes(build, dtypes):
    dtype, param_dtype = DTYPES[dtypes]
    call = build.call((3, 11, 37), (2, 3), dtype=dtype, param_dtype=param_dtype, return_routing=True)
    assert_right(call, build.name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_of_inputs_weights_and_incoming_gradients(build, layout):
    call = map_tensors(build.call(*SMALL, return_routing=True), layout)
    assert assert_right(call, build.name, around=with_incoming(layout))["y"].is_contiguous()


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_stride_zero(build, axes):
    def broadcast(tensor):
        first = tuple(slice(1) if axis in axes else slice(None) for axis in range(3))
        return tensor[first].clone().expand_as(tensor)

    call = build.call(*SMALL)
    call["x"] = broadcast(call["x"].detach()).requires_grad_()
    assert_right(call, build.name, around=with_incoming(broadcast))


@pytest.mark.parametrize(
    "absent", [["conv_biases"], ["proj_bias"], ["conv_biases", "proj_bias"]], ids="+".join
)
def test_without_biases(build, absent):
    assert_right(build.call((3, 5, 20), (1, 3)) | dict.fromkeys(absent), build.name)


@pytest.mark.parametrize("trained", TRAINED)
def test_frozen_subsets(build, trained):
    call = only_training(build.call((3, 5, 20), (3, 1), return_routing=True), *TRAINED[trained])
    assert_right(call, build.name)


def test_gradient_through_the_routing_alone(build):
    def routing_gradients(call, backend):
        _, routing = fused_dpr(**call, backend=backend)
        routing[..., 0].sum().backward()
        return {f"grad {name}": call[name].grad for name in ("x", "proj_weight", "centroids")}

    call = build.call(*SMALL, return_routing=True)
    expected = routing_gradients(map_tensors(call, torch.Tensor.double), "reference")
    assert_close(routing_gradients(call, build.name), expected)
    assert all(call[name].grad is None or not call[name].grad.any() for name in ("basis", "gamma"))


@pytest.mark.parametrize("form", ["float", "int", "no axes", "three axes", "fp64"])
def test_forms_of_tau_and_gamma(backend, form):
    make = {
        "float": float,
        "int": int,
        "no axes": lambda value: torch.full((), value, device=backend.device, requires_grad=True),
        "three axes": lambda value: torch.full((1, 1, 1), value, device=backend.device, requires_grad=True),
        "fp64": lambda value: torch.full((1,), value, device=backend.device).double().requires_grad_(),
    }[form]
    assert_right(backend.call((7, 16), (3,)) | {"tau": make(-2.5), "gamma": make(-1.25)}, backend.name)


def test_one_context_feature(build):
    # Normalising one number leaves its sign, so these gradients are zero, and have no relative error.
    vanishing = [f"grad {name}" for name in ("conv_weights[0]", "proj_weight", "centroids")]
    call = build.call((3, 5, 20), (3,), context=1, biases=False)
    actual, expected = run(call, build.name), exact(call)
    for name in vanishing:
        assert expected.pop(name).norm() < 1e-9
        assert actual.pop(name).norm() < 1e-4 * expected["grad x"].norm(), name
    assert_close(actual, expected, sizes=sizes_of_terms(call))


@pytest.mark.parametrize("name", ["tau", "gamma"])
def test_a_scalars_gradient_that_cancels_is_right_to_the_size_of_its_terms(build, name):
    def opposed(op):
        """Two nearly equal sequences get opposite incoming gradients."""
        return lambda **call: op(**call).diff(dim=0)

    call = only_training(build.call((2, 9, 20), (3,)), name)
    call["x"][1] = call["x"][0] * (1 + 2**-18)
    gradient, sizes = f"grad {name}", sizes_of_terms(call, opposed)
    expected = exact(call, opposed(fused_dpr))[gradient]
    assert expected.abs() < 1e-4 * sizes[gradient]
    actual = run(call, build.name, opposed(fused_dpr))[gradient]
    assert_close({gradient: actual}, {gradient: expected}, sizes=sizes)
    with pytest.raises(AssertionError):
        assert_close({gradient: actual + 2e-4 * sizes[gradient]}, {gradient: expected}, sizes=sizes)


@pytest.mark.parametrize("shape", [(0, 5, 24), (3, 0, 24), (2, 0, 5, 24), (0, 24)], ids=str)
def test_empty_batches(backend, shape):
    results = assert_right(backend.call(shape, return_routing=True), backend.name)
    assert results["y"].shape == shape
    assert not any(value.any() for value in results.values())
