"""A repeated call skips the checks and the dispatcher, but only where neither would have done anything."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from dpr_kernels import fused_dpr
from dpr_kernels.dispatch.backend_choice import load
from dpr_kernels.dpr import checks
from tests.contract.layouts import LAYOUTS, negative_bit, offset_by_one, transposed, with_incoming
from tests.dpr_calls import (
    FORWARD_TOLERANCE,
    as_function,
    assert_all_close,
    assert_identical,
    assert_right,
    make_call,
    map_tensors,
    only_training,
    operands,
    run,
)

pytestmark = [pytest.mark.parametrize("kernels", ["cpu"], indirect=True), pytest.mark.usefixtures("kernels")]

SQUARE = ((3, 4, 4), (2,), 4, 4)  # a transposed matrix keeps its shape


@pytest.mark.parametrize("context", [contextlib.nullcontext(), torch.device("meta")], ids=["plain", "device"])
def test_a_sliding_window_is_checked_once(context):
    call, series = make_call(*SQUARE), torch.ones(3, 9, 4)

    def both_ways_in(x):
        with context:
            fused_dpr(**call | {"x": x}).sum().backward()
            with torch.no_grad():
                torch.ops.dpr_kernels.dpr_forward(*operands(call | {"x": x}), "cpu", False)

    both_ways_in(series[:, :4])
    with mock.patch.object(checks, "check_tensor", side_effect=AssertionError):
        both_ways_in(series[:, 5:])
        with pytest.raises(AssertionError):
            both_ways_in(series[:, 6:])


def test_known_shapes_in_another_layout():
    call = make_call(*SQUARE, return_routing=True)
    expected = assert_right(call, "cpu")
    for layout in LAYOUTS:
        assert_identical(run(map_tensors(call, layout), "cpu", with_incoming(layout)(fused_dpr)), expected)


@pytest.mark.parametrize("layout", [torch.clone, offset_by_one])
@pytest.mark.parametrize("create_graph", [False, True])
def test_known_shapes_whose_storage_has_shrunk(layout, create_graph):
    call = only_training(make_call(*SQUARE), "x")
    basis = call["basis"] = layout(call["basis"])
    run(call, "cpu")
    y = fused_dpr(**call)
    basis.untyped_storage().resize_(4 * basis.storage_offset() + basis.nbytes - 1)
    with pytest.raises(ValueError, match="basis needs"):
        fused_dpr(**call)
    with pytest.raises(ValueError, match="basis needs"):
        torch.autograd.grad(y.sum(), call["x"], create_graph=create_graph)


def test_known_storage_size_with_an_offset_past_its_end():
    call, room = make_call(*SQUARE), torch.ones(40)
    early, late = room[:16].view(4, 4), room[24:].view(4, 4)
    room.untyped_storage().resize_(4 * 32)
    fused_dpr(**call | {"basis": early})
    with pytest.raises(ValueError, match="basis needs"):
        fused_dpr(**call | {"basis": late})


@pytest.mark.parametrize(("name", "good", "bad"), [("causal", True, 1), ("top_k", 2, 2.0), ("top_k", 2, [2])])
def test_known_shapes_with_a_bad_option(name, good, bad):
    fused_dpr(**make_call(*SQUARE), **{name: good})
    with pytest.raises(TypeError, match=f"^{name} is"):
        fused_dpr(**make_call(*SQUARE), **{name: bad})


@pytest.mark.parametrize("layout", [transposed, negative_bit])
def test_hooks_that_change_how_saved_tensors_are_held(layout):
    call = make_call(*SQUARE)
    expected = run(call, "cpu")
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, layout):
        assert_identical(run(call, "cpu"), expected)


def test_known_tensors_with_none_in_another_place():
    call = make_call(*SQUARE, biases=False)
    fused_dpr(**call)
    with pytest.raises(ValueError, match=r"^proj_bias has shape"):
        fused_dpr(**call | {"proj_bias": call["centroids"], "centroids": None})


def test_a_zero_tensor_is_given_memory():
    call, cpu = only_training(make_call(*SQUARE)), load("dpr", "cpu")
    fused_dpr(**call)
    with mock.patch.object(cpu, "forward", wraps=cpu.forward) as kernel:
        y = fused_dpr(**call | {"x": torch._efficientzerotensor(3, 4, 4)})  # as some derivatives return
    assert kernel.call_args.args[0].data_ptr()
    assert torch.equal(y, torch.zeros(3, 4, 4))


def test_subclasses_see_the_kernel():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *rest, **named):
            seen.append(function)
            return super().__torch_function__(function, *rest, **named)

    call, seen = make_call(*SQUARE), []
    x, expected = call["x"].detach(), fused_dpr(**call)
    y = fused_dpr(**call | {"x": x.as_subclass(Watched)})
    assert torch.ops.dpr_kernels.dpr_forward.default in seen
    assert type(y) is Watched
    assert torch.equal(y, expected)
    assert torch.equal(fused_dpr(**call | {"x": TwoTensor(2 * x, x)}).b, expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_tensor_that_outlived_its_transform(backend):
    call, kept = make_call(*SQUARE, backend=backend), []
    torch.func.grad(lambda x: kept.append(x) or x.sum())(call["x"].detach())
    assert torch.equal(fused_dpr(**call | {"x": kept[0]}), fused_dpr(**call))


@pytest.mark.parametrize(
    ("base", "method"), [(TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__")]
)
def test_modes_see_the_kernel(base, method):
    def watch(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    call, seen = make_call(*SQUARE), []
    expected = fused_dpr(**call)
    with torch.device("cpu"), type("Watcher", (base,), {method: watch})():
        y = fused_dpr(**call)
    assert torch.ops.dpr_kernels.dpr_forward.default in seen
    assert torch.equal(y, expected)


def test_the_profiler_sees_the_kernels():
    call = make_call(*SQUARE)
    run(call, "cpu")
    with torch.autograd.profiler.profile() as profile:
        run(call, "cpu")
    assert {"dpr_kernels::dpr_forward", "dpr_kernels::dpr_backward"} <= {
        e.key for e in profile.key_averages()
    }


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_graph_from_make_fx_is_right_and_refuses_to_lose_a_gradient(pre_dispatch):
    function, tensors = as_function(make_call(*SQUARE), "cpu")
    others = [2 * tensor for tensor in tensors]
    with torch.no_grad():
        expected = function(*others)
        graph = make_fx(function, pre_dispatch=pre_dispatch)(*tensors)
        assert_all_close([graph(*others)], [expected], FORWARD_TOLERANCE)
    with pytest.raises(RuntimeError, match="dpr_forward has no derivative"):
        graph(*others)
