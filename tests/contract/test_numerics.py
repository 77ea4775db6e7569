"""Extreme values stay where they belong, inputs are left alone, and runs repeat."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.dpr_calls import (
    assert_close,
    assert_identical,
    assert_right,
    exact,
    map_tensors,
    named_tensors,
    only_training,
    run,
)

pytestmark = pytest.mark.usefixtures("nan_filled")


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_poison_stays_in_its_sequence(build, poison):
    call = only_training(build.call((5, 3, 20), (2, 5), return_routing=True), "x")
    clean = run(call, build.name)
    with torch.no_grad():
        call["x"][1, 0, 0] = call["x"][1, -1, -1] = call["x"][4] = poison
    for name, value in run(call, build.name).items():
        assert torch.equal(value[[0, 2, 3]], clean[name][[0, 2, 3]]), name
        assert not value[[1, 4]].isfinite().any(), name


def test_poison_in_the_incoming_gradient_stays_in_its_sequence(build):
    call = only_training(build.call((3, 4, 20), (2, 5)), "x")
    y = fused_dpr(**call, backend=build.name)
    dy = torch.ones_like(y)
    (clean,) = torch.autograd.grad(y, call["x"], dy, retain_graph=True)
    dy[1] = torch.nan
    (dx,) = torch.autograd.grad(y, call["x"], dy)
    assert torch.equal(dx[::2], clean[::2])
    assert dx[1].isnan().all()


def test_causal_output_ignores_later_positions(build):
    call = only_training(build.call((2, 9, 20), (2, 5), causal=True))
    before = fused_dpr(**call, backend=build.name)
    call["x"][:, 6:] = torch.nan
    assert torch.equal(fused_dpr(**call, backend=build.name)[:, :6], before[:, :6])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_zero_tokens_have_finite_gradients(build, dtype):
    # With no biases a zero sequence has a zero context, and only the eps keeps 0 / 0 away.
    call = build.call((3, 5, 20), (1, 3), dtype=dtype, biases=False)
    with torch.no_grad():
        call["x"][1] = 0
    results = run(call, build.name)
    assert [name for name, value in results.items() if not value.isfinite().all()] == []
    assert not results["y"][1].any()
    if dtype is torch.float32:
        assert_close(results, exact(call))


def test_zero_centroid(build):
    call = build.call((3, 5, 20), (3,))
    with torch.no_grad():
        call["centroids"][2] = 0
    assert_right(call, build.name)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_small_and_large_inputs(build, scale):
    call = build.call((3, 5, 20), (3,), biases=False)
    with torch.no_grad():
        call["x"] *= scale
    assert_right(call, build.name)


@pytest.mark.parametrize("tau", [1e4, -1e4, 1e30])
def test_large_tau_does_not_overflow(build, tau):
    # K = 5 leaves lanes to spare in a vector, which must not win the maximum.
    call = build.call((3, 5, 20), (3,), patterns=5, return_routing=True) | {"tau": tau}
    actual, expected = run(call, build.name), exact(call)
    assert [name for name, value in actual.items() if not value.isfinite().all()] == []
    # The routing is all but one-hot, so the gradients through it are rounding error.
    names = ("y", "routing", "grad basis")
    assert_close({name: actual[name] for name in names}, {name: expected[name] for name in names})


def test_zero_gamma_is_exactly_the_identity(build):
    call = build.call((3, 5, 20), (3,))
    with torch.no_grad():
        call["gamma"].zero_()
    assert torch.equal(assert_right(call, build.name)["y"], call["x"])


def test_inputs_are_left_alone_and_backward_runs_twice(build):
    call = build.call((3, 5, 20), (1, 3), return_routing=True)
    tensors = named_tensors(call)
    before = named_tensors(map_tensors(call, torch.clone))
    outputs = fused_dpr(**call, backend=build.name)
    kept = [output.detach().clone() for output in outputs]
    incoming = [output.clone() for output in kept]
    first, second = (
        torch.autograd.grad(outputs, list(tensors.values()), incoming, retain_graph=True) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, [*outputs, *incoming], kept + kept))
    assert_identical(tensors, before)


def test_repeated_runs_are_bitwise_equal(build, set_threads):
    set_threads(3)
    call = build.call((7, 12, 16) if build.interpreted else (97, 12, 40), (2, 3), return_routing=True)
    first = run(call, build.name)
    for _ in range(1 if build.interpreted else 4):
        assert_identical(run(call, build.name), first)


@pytest.mark.parametrize("centre", [-4.0, -5.5, -7.0, -7.75])  # at the last, |c| is under the eps
def test_routing_in_the_tail_of_the_gelu(build, centre):
    call = build.call((3, 7, 20), (3,), return_routing=True)
    with torch.no_grad():
        call["proj_weight"] *= 0.1
        call["proj_bias"].fill_(centre)
    assert_close(run(call, build.name), exact(call))
