"""A bad argument raises before any kernel runs, and the message names it, by every way in."""

import re

import pytest
import torch

from dpr_kernels import backend_for, fused_dpr
from dpr_kernels.dispatch.backend_choice import load
from tests.dpr_calls import assert_right, make_call, named_tensors, only_training, operands, with_tensors

OPS = torch.ops.dpr_kernels
NAMES = list(named_tensors(make_call()))
PER_TOKEN = {"preact": (3, 5, 16), "dy": (3, 5, 24), "drouting": (3, 5, 8)}


@pytest.fixture
def guarded(kernels, monkeypatch):
    """A back end whose kernels fail the test if they are reached."""
    for name in ("forward", "backward"):
        monkeypatch.setattr(load("dpr", kernels.name), name, lambda *_: pytest.fail("a kernel was reached"))
    return kernels


def backward_op(call, backend, **changes):
    rest = {name: torch.zeros(shape, device=backend.device) for name, shape in PER_TOKEN.items()}
    rest |= {"wanted": [True] * (2 + len(named_tensors(call)))} | changes
    return OPS.dpr_backward(*operands(call), backend.name, **rest)


def assert_refused(call, backend, error, message):
    """Through the public name and through each op."""
    ways_in = [
        lambda: fused_dpr(**call, backend=backend.name),
        lambda: fused_dpr(**call, backend="reference"),
        lambda: OPS.fused_dpr(*operands(call), backend.name),
        lambda: OPS.dpr_forward(*operands(call), backend.name, True),
        lambda: backward_op(call, backend),
    ]
    for way_in in ways_in:
        with pytest.raises(error, match=message):
            way_in()


def changed(call, name, change):
    tensors = named_tensors(call)
    return with_tensors(call, (tensors | {name: change(tensors[name].detach())}).values())


def with_bytes(tensor, count):
    """FSDP frees a parameter between uses by resizing its storage; its shape stays as it was."""
    tensor.untyped_storage().resize_(count)
    return tensor


WRONG_SHAPES = {
    "x": [(), (24,), (3, 5, 0)],
    "conv_weights[0]": [(24, 3), (23, 1, 3), (24, 2, 3), (24, 1, 0), (24, 1, 3, 1)],
    "conv_weights[1]": [(25, 1, 7)],
    "conv_biases[0]": [(), (23,), (24, 1)],
    "conv_biases[1]": [(25,)],
    "proj_weight": [(48,), (16, 24), (48, 16), (0, 48), (16, 48, 1)],
    "proj_bias": [(1,), (15,), (1, 16)],
    "centroids": [(16,), (8, 15), (0, 16)],
    "basis": [(7, 24), (8, 23), (24, 8), (8, 24, 1)],
    "tau": [(0,), (2,)],
    "gamma": [(0,), (24,)],
}


@pytest.mark.parametrize("name", NAMES)
def test_wrong_shape(guarded, name):
    for shape in WRONG_SHAPES[name]:
        call = changed(guarded.call(), name, lambda tensor, shape=shape: tensor.new_zeros(shape))
        assert_refused(call, guarded, ValueError, re.escape(f"{name} has shape {list(shape)}, but should"))


@pytest.mark.parametrize("name", NAMES)
def test_wrong_dtype(guarded, name):
    wrong = [torch.int32, torch.bool, torch.complex64, torch.float8_e4m3fn]
    for dtype in wrong + ([] if name in ("x", "tau", "gamma") else [torch.float64]):
        call = changed(guarded.call(), name, lambda tensor, dtype=dtype: tensor.to(dtype))
        assert_refused(call, guarded, TypeError, re.escape(f"{name} has dtype {dtype}, but should"))


def test_fp64_input_needs_fp64_parameters(guarded):
    call = changed(guarded.call(), "x", torch.Tensor.double)
    assert_refused(call, guarded, TypeError, r"conv_weights\[0\] has dtype torch.float32, but .*float64")


@pytest.mark.parametrize("name", NAMES[1:])
def test_wrong_device(guarded, name):
    for device in {"meta", "cpu"} - {guarded.device}:
        call = changed(guarded.call(), name, lambda tensor, device=device: tensor.to(device))
        assert_refused(call, guarded, ValueError, re.escape(f"{name} is on device {device}, but should"))


@pytest.mark.parametrize("name", NAMES)
def test_freed_or_shrunk_storage(guarded, name):
    spoilers = [
        lambda t: with_bytes(t.clone(), 0),
        lambda t: with_bytes(t.clone(), t.nbytes - 1),
        lambda t: with_bytes(torch.stack([t, t])[1], t.nbytes),
        lambda t: with_bytes(torch.stack([t, t], -1)[..., 1], 2 * t.nbytes - 1),
    ]
    for spoil in spoilers:
        assert_refused(changed(guarded.call(), name, spoil), guarded, ValueError, re.escape(f"{name} needs"))


def test_storage_freed_between_forward_and_backward(kernels):
    call = kernels.call((2, 3, 6), (1,))
    y = fused_dpr(**call, backend=kernels.name)
    with_bytes(call["proj_weight"], 0)
    with pytest.raises(ValueError, match="proj_weight needs 384 bytes of storage, but has 0"):
        y.sum().backward()


def test_wrong_mask(guarded):
    call = guarded.call(masked=True)
    mask = call["mask"]
    for wrong, error, message in (
        (mask.long(), TypeError, "mask has dtype torch.int64, but should have torch.bool"),
        (mask[0], ValueError, r"mask has shape \[5\], but should have shape \[..., L\] = \[3, 5\]"),
        (mask[..., None], ValueError, "mask has shape"),
        (mask.to("meta"), ValueError, "mask is on device meta"),
        (with_bytes(mask.clone(), 14), ValueError, "mask needs 15 bytes"),
    ):
        assert_refused(call | {"mask": wrong}, guarded, error, message)


@pytest.mark.parametrize(
    ("causal", "history", "rows"), [(False, 6, 9), (True, 5, 9), (True, -1, 9), (True, 6, 5)]
)
def test_kernel_ops_check_the_history(guarded, causal, history, rows):
    with pytest.raises(ValueError, match=f"history is {history}"):
        OPS.dpr_forward(*operands(guarded.call((3, rows, 24)), causal, history=history), guarded.name, False)


def test_wrong_number_of_branches(guarded):
    call = guarded.call()
    assert_refused(call | {"conv_weights": []}, guarded, ValueError, "conv_weights is empty")
    assert_refused(
        call | {"conv_biases": call["conv_biases"][:1]}, guarded, ValueError, "conv_biases has length 1"
    )


@pytest.mark.parametrize("name", PER_TOKEN)
def test_backward_op_checks_its_own_arguments(guarded, name):
    call, right = only_training(guarded.call()), torch.zeros(PER_TOKEN[name], device=guarded.device)
    for wrong in (
        right[1:],
        right[..., 1:],
        right[0],
        right.half(),
        right.to("meta"),
        with_bytes(right + 0, 8),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            backward_op(call, guarded, **{name: wrong})


def test_backward_op_checks_what_is_wanted(guarded):
    with pytest.raises(ValueError, match="wanted has length 2, but should have 13"):
        backward_op(guarded.call(), guarded, wanted=[True, True])


@pytest.mark.parametrize("name", ["reference", "auto", "operands"])
def test_kernel_ops_take_only_a_kernel_back_end(name):
    with pytest.raises(ValueError, match=f"backend is '{name}'"):
        OPS.dpr_forward(*operands(make_call()), name, False)


def test_kernel_ops_refuse_fp64(guarded):
    with pytest.raises(RuntimeError, match="float64"):
        OPS.dpr_forward(*operands(guarded.call(dtype=torch.float64)), guarded.name, False)


@pytest.mark.parametrize("function", [fused_dpr, backend_for])
@pytest.mark.parametrize(
    ("name", "make", "error"),
    [
        ("x", lambda x: x.detach().numpy(), TypeError),
        ("x", lambda x: None, TypeError),
        ("x", lambda x: x.to_sparse(), TypeError),
        ("x", lambda x: x.detach().to_mkldnn(), TypeError),
        ("x", lambda x: torch.nested.as_nested_tensor([x[0], x[1, :2]], layout=torch.jagged), TypeError),
        ("conv_weights", lambda weights: weights[0], TypeError),
        ("conv_weights", lambda weights: None, TypeError),
        ("conv_weights", lambda weights: [weights[0], None], TypeError),
        ("conv_biases", lambda biases: torch.stack(biases), TypeError),
        ("conv_biases", lambda biases: [None, biases[1]], TypeError),
        ("proj_weight", lambda weight: torch.nn.Linear(48, 16), TypeError),
        ("proj_bias", lambda bias: 0.0, TypeError),
        ("centroids", lambda centroids: None, TypeError),
        ("basis", lambda basis: basis.to_sparse(), TypeError),
        ("tau", lambda tau: "1.0", TypeError),
        ("gamma", lambda gamma: None, TypeError),
        ("gamma", lambda gamma: 1j, TypeError),
        ("causal", lambda _: "yes", TypeError),
        ("return_routing", lambda _: None, TypeError),
        ("top_k", lambda _: 2.0, TypeError),
        ("top_k", lambda _: True, TypeError),
        ("top_k", lambda _: 0, ValueError),
        ("top_k", lambda _: 9, ValueError),
        ("mask", lambda _: [True] * 5, TypeError),
        ("return_state", lambda _: None, TypeError),
        ("backend", lambda _: "gpu", ValueError),
        ("backend", lambda _: None, ValueError),
    ],
)
def test_wrong_kind_of_argument(function, name, make, error):
    call = make_call()
    with pytest.raises(error, match=rf"^{name}(\[\d\])? is .*, but should"):
        function(**call | {name: make(call.get(name))})


def test_lists_may_be_any_iterable_and_biases_all_none():
    def op(conv_weights, conv_biases, **rest):
        return fused_dpr(conv_weights=iter(conv_weights), conv_biases=(None, None), **rest)

    assert_right(make_call(biases=False), "reference", op)
