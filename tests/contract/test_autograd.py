"""Higher derivatives, torch.func, autocast, and what a call saves for backward."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from dpr_kernels import fused_dpr
from dpr_kernels.dispatch.backend_choice import load
from tests.dpr_calls import (
    BACKWARD_TOLERANCE,
    FORWARD_TOLERANCE,
    Layer,
    as_function,
    assert_all_close,
    assert_identical,
    assert_right,
    map_tensors,
    named_tensors,
    only_training,
    relative_error,
    run,
)

TINY = ((2, 4, 6), (1, 2), 5, 3)


def assert_agrees(backend, compute, tolerance=BACKWARD_TOLERANCE, **options):
    """`compute(function, tensors)` gives the same tensors on the back end as on the fp64 reference."""
    call = backend.call(*TINY, **options)
    expected = compute(*as_function(map_tensors(call, torch.Tensor.double), "reference"))
    assert_all_close(compute(*as_function(call, backend.name)), expected, tolerance)


def direction(tensor):
    return torch.arange(tensor.numel(), dtype=tensor.dtype, device=tensor.device).cos().view_as(tensor)


def penalty_gradients(loss, tensors):
    gradients = torch.autograd.grad(loss, tensors, create_graph=True)
    return (*gradients, *torch.autograd.grad(sum(g.square().sum() for g in gradients), tensors))


def test_second_derivatives(backend):
    def compute(function, tensors):
        y, routing = function(*tensors)
        return penalty_gradients(y.square().sum() + routing.square().sum(), tensors)

    assert_agrees(backend, compute, causal=True, return_routing=True)


def test_second_derivatives_of_a_layer_applied_twice(backend):
    def compute(function, tensors):
        return penalty_gradients(function(function(*tensors), *tensors[1:]).square().sum(), tensors)

    assert_agrees(backend, compute)


def test_second_derivatives_where_one_tensor_is_two_arguments(backend):
    def compute(function, tensors):
        *others, tau, _ = tensors
        return penalty_gradients(function(*others, tau, tau).square().sum(), [*others, tau])

    assert_agrees(backend, compute)


def test_second_derivatives_with_the_routing_frozen(backend):
    def compute(function, tensors):
        for tensor in tensors[:-3]:
            tensor.requires_grad_(False)
        basis, tau, gamma = tensors[-3:]
        y, routing = function(*tensors[:-2], tau.detach(), gamma)
        return penalty_gradients(y.square().sum() + routing.square().sum(), [basis, gamma])

    assert_agrees(backend, compute, return_routing=True)


def test_func_grad(backend):
    def compute(function, tensors):
        return torch.func.grad(lambda tensors: function(*tensors).square().sum())(tensors)

    assert_agrees(backend, compute)


def test_vmap_over_inputs_and_over_parameters(backend):
    def compute(function, tensors):
        x, *parameters = tensors
        ensemble = [torch.stack([tensor, tensor / 2]) for tensor in tensors]
        by_hand = function(*[tensor / 2 for tensor in tensors])
        mapped = torch.vmap(function)(*ensemble)
        assert_all_close([mapped[1]], [by_hand], FORWARD_TOLERANCE)
        return torch.vmap(lambda sequence: function(sequence, *parameters))(x), mapped

    assert_agrees(backend, compute, FORWARD_TOLERANCE)


@pytest.mark.parametrize("way", ["func.jvp", "dual tensors"])
def test_forward_mode_matches_finite_differences(backend, way):
    call = backend.call(*TINY)
    function, tensors = as_function(call, backend.name)
    tangents = tuple(map(direction, tensors))
    if way == "func.jvp":
        actual = torch.func.jvp(function, tensors, tangents)[1]
    else:
        with forward_ad.dual_level():
            actual = forward_ad.unpack_dual(function(*map(forward_ad.make_dual, tensors, tangents))).tangent

    function, tensors = as_function(map_tensors(call, torch.Tensor.double), "reference")
    ahead, behind = (
        function(*[t + step * v.double() for t, v in zip(tensors, tangents, strict=True)])
        for step in (1e-6, -1e-6)
    )
    assert_all_close([actual], [(ahead - behind) / 2e-6], BACKWARD_TOLERANCE)


@pytest.mark.parametrize("way", ["is_grads_batched", "vmap"])
def test_batched_incoming_gradients(backend, way):
    def compute(function, tensors):
        y = function(*tensors)
        batch = direction(torch.stack([y, y, y]))
        if way == "vmap":
            return torch.vmap(lambda dy: torch.autograd.grad(y, tensors, dy))(batch)
        return torch.autograd.grad(y, tensors, batch, is_grads_batched=True)

    assert_agrees(backend, compute)


def test_output_can_be_changed_in_place(backend):
    assert_right(backend.call(*TINY), backend.name, around=lambda op: lambda **call: op(**call).mul_(2))


def test_input_changed_before_backward_is_refused(kernels):
    call = only_training(kernels.call(*TINY), "basis")
    y = fused_dpr(**call, backend=kernels.name)
    call["x"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    function, tensors = as_function(backend.call(*TINY), backend.name)
    expected = torch.autograd.grad(function(*tensors).square().sum(), tensors)
    checkpoint(function, *tensors, use_reentrant=reentrant).square().sum().backward()
    assert all(torch.equal(tensor.grad, g) for tensor, g in zip(tensors, expected, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing_but_a_gpu_kernels_operands(backend, dtype):
    if backend.name in ("triton", "cuda") and dtype is torch.float32:
        pytest.skip("the next test has this case")
    call = backend.call(*TINY, dtype=dtype, param_dtype=torch.float32, return_routing=True)
    low = torch.bfloat16 if dtype is torch.bfloat16 else torch.float16
    results = run(call, backend.name, torch.autocast(backend.device, low)(fused_dpr))
    assert results.pop("y").dtype is results.pop("grad x").dtype is dtype
    assert {value.dtype for value in results.values()} == {torch.float32}
    assert_identical(
        results, {name: value for name, value in run(call, backend.name).items() if name in results}
    )


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16], ids=str)
def test_a_gpu_kernel_follows_autocast(kernels, low):
    if kernels.name == "cpu" or low not in kernels.dtypes:
        pytest.skip("only GPU kernels do, in the dtypes that they have")
    call = kernels.call((3, 11, 24), (2, 3), return_routing=True)
    results = assert_right(call, kernels.name, autocast=low)  # its backward pass is outside the block
    plain = run(call, kernels.name)
    assert relative_error(results["y"], plain["y"]) > 10 * FORWARD_TOLERANCE
    assert relative_error(results["grad proj_weight"], plain["grad proj_weight"]) > BACKWARD_TOLERANCE


@pytest.mark.parametrize(("scale", "overflows"), [(4.0, False), (2.0**40, True)])
def test_grad_scaler_sees_inf(backend, scale, overflows):
    call = backend.call(*TINY, dtype=torch.float16, param_dtype=torch.float32)
    layer = Layer(call, backend.name)
    optimiser = torch.optim.SGD(layer.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(backend.device, init_scale=scale)
    with torch.autocast(backend.device, torch.float16):
        loss = layer(call["x"]).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    assert scaler.get_scale() == (scale / 2 if overflows else scale)
    assert torch.equal(layer.weights[0], call["conv_weights"][0]) == overflows


def saved_by(call, backend):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = fused_dpr(**call, backend=backend)
    return y, saved


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_saves_at_most_half_of_x(kernels, dtype):
    call = kernels.call((2, 12, 64), context=16, dtype=dtype, param_dtype=torch.float32)
    given = {tensor.data_ptr() for tensor in named_tensors(call).values()}
    y, saved = saved_by(call, kernels.name)
    extra = sum(t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in given)
    assert 0 < extra <= call["x"].nbytes / 2
    assert not any(isinstance(value, torch.Tensor) for value in vars(y.grad_fn).values())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_saves_nothing_without_gradients(backend, mode):
    call = backend.call(*TINY)
    with mode():
        y, saved = saved_by(call, backend.name)
    assert not saved
    assert not y.requires_grad
    assert_all_close([y], [fused_dpr(**call, backend=backend.name)], FORWARD_TOLERANCE)


def spy_on(monkeypatch, backend, name):
    """The arguments of each call of the back end's `forward` or `backward`."""
    seen, real = [], getattr(load("dpr", backend), name)
    monkeypatch.setattr(
        load("dpr", backend), name, lambda *arguments: seen.append(arguments) or real(*arguments)
    )
    return seen


def test_kernels_are_asked_for_no_preactivation_without_gradients(kernels, monkeypatch):
    seen = spy_on(monkeypatch, kernels.name, "forward")
    run(only_training(kernels.call(*TINY)), kernels.name)
    ((*_, routing, preact),) = seen
    assert routing is preact is None


def test_kernels_are_asked_for_no_frozen_gradient(kernels, monkeypatch):
    seen = spy_on(monkeypatch, kernels.name, "backward")
    run(only_training(kernels.call(*TINY), "basis"), kernels.name)
    ((*_, dx, grads),) = seen
    assert [id(slot) for slot in (dx, *grads) if slot is not None] == [id(grads[-3])]  # the basis's
