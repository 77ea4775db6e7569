"""`sparse_ridge_fit`."""

import functools
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck

from dpr_kernels import sparse_ridge_fit, sparse_ridge_solve
from dpr_kernels.ridge import fit
from tests.ridge.problems import F64, assert_close
from tests.ridge.scipy_solver import by_scipy


def make_data(batch=(4,), count=5, steps=12, dtype=F64, mean=0.0):
    """Experts, and a target that is near their mean."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(*batch, count + 1, steps, generator=generator, dtype=F64)
    experts, target = values[..., 1:, :], values.mean(-2)
    return [(t + mean).to(dtype).requires_grad_() for t in (experts, target)]


def results(experts, target, k, ridge=0.0, op=sparse_ridge_fit):
    w = op(experts, target, k, ridge)
    return w, *torch.autograd.grad(w, (experts, target), torch.arange(w.shape[-1]).cos().to(w).expand_as(w))


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 0), (torch.float32, 1e5), (F64, 1e12)], ids=str)
@pytest.mark.parametrize(("count", "k"), [(5, 2), (30, 30)])
def test_a_large_mean_costs_nothing(dtype, mean, count, k):
    data = make_data((3,), count, 40, dtype, mean)
    centred = [(t.detach().double() - mean).requires_grad_() for t in data]
    found, tolerance = results(*data, k), 1e-9 if dtype is F64 else 1e-6
    for i, w in enumerate(found[0]):
        _, expected = by_scipy(*(t[i].detach().numpy() for t in centred), k)
        assert_close(w, torch.from_numpy(expected), tolerance)
    for actual, expected in zip(found, results(*centred, k), strict=True):
        assert actual.dtype is dtype
        assert_close(actual, expected, tolerance)


def test_it_is_the_solve_of_the_normal_equations_and_batch_axes_broadcast():
    experts, target, ridge = make_data((2, 1))[0], make_data((3,))[1], torch.tensor([0.1, 1, 10])
    expected = sparse_ridge_solve(experts @ experts.mT, (experts @ target[..., None])[..., 0], 3, ridge)
    assert_close(sparse_ridge_fit(experts, target, 3, ridge), expected, 1e-12)
    assert sparse_ridge_fit(experts[:0], target, 3).shape == (0, 3, 5)


def test_derivatives_match_finite_differences():
    def op(experts, target, ridge):
        return sparse_ridge_fit(experts, target, 3, ridge)

    inputs = (*make_data(), torch.tensor(0.3, dtype=F64, requires_grad=True))
    assert gradcheck(op, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(op, inputs, fast_mode=True)


def test_a_long_series_is_taken_in_pieces(monkeypatch):
    data = make_data(steps=700)
    expected = results(*data, 3)
    monkeypatch.setattr(fit, "_ELEMENTS_AT_ONCE", 1)
    assert len(fit._pieces(*data, None, (4,))) == 3
    for actual, value in zip(results(*data, 3), expected, strict=True):
        assert_close(actual, value, 1e-12)


def test_autocast_and_low_precision_products_change_nothing():
    data = make_data(dtype=torch.float32, mean=1000)
    expected, before = results(*data, 3), torch.backends.fp32_precision
    torch.backends.fp32_precision = "tf32"
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert all(map(torch.equal, results(*data, 3), expected))
    finally:
        torch.backends.fp32_precision = before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_experts_with_an_fp32_target(dtype):
    experts, target = make_data(dtype=dtype)[0], make_data(dtype=torch.float32)[1]
    expected = sparse_ridge_fit(experts.double(), target.double(), 3).to(dtype)
    assert torch.equal(sparse_ridge_fit(experts, target, 3), expected)


def test_nan_and_inf_stay_in_their_problem():
    experts, target = (t.detach() for t in make_data())
    clean = sparse_ridge_fit(experts, target, 2)
    experts[0, 1, 2], target[2, 3] = math.nan, math.inf
    w = sparse_ridge_fit(experts, target, 2)
    assert w[::2].isnan().all()
    assert torch.equal(w[1::2], clean[1::2])


def weighted(weight):
    return functools.partial(sparse_ridge_fit, sample_weight=weight)


def test_a_whole_weight_counts_as_that_many_copies_of_the_step(monkeypatch):
    monkeypatch.setattr(fit, "_ELEMENTS_AT_ONCE", 1)
    experts, target = make_data(steps=700)
    copies = torch.arange(700) % 4

    def repeated(experts, target, k, ridge):
        return sparse_ridge_fit(*(t.repeat_interleave(copies, -1) for t in (experts, target)), k, ridge)

    found = results(experts, target, 3, 2.0, weighted(copies.float()))
    for actual, expected in zip(found, results(experts, target, 3, 2.0, repeated), strict=True):
        assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize("dtype", [torch.bool, F64], ids=str)
def test_a_step_of_weight_zero_may_hold_nan(dtype):
    experts, target = make_data()
    known = torch.arange(12) != torch.arange(4)[:, None]
    weight = known.to(dtype).requires_grad_(dtype is F64)
    spoiled = experts.where(known[:, None], math.inf), target.where(known, math.nan)
    found = results(*(t.detach().requires_grad_() for t in spoiled), 3, op=weighted(weight))
    assert all(map(torch.equal, found, results(experts, target, 3, op=weighted(weight))))
    assert not found[2][~known].any()
    assert_close(found[0][0], sparse_ridge_fit(experts[0, :, 1:], target[0, 1:], 3), 1e-12)


def test_the_weights_have_a_gradient_and_a_negative_one_spoils_only_its_problem():
    experts, target = make_data()
    weight = torch.linspace(0.5, 2, 48, dtype=F64).view(4, 12).requires_grad_()
    assert gradcheck(lambda weight: weighted(weight)(experts, target, 3), weight, fast_mode=True)
    weight.data[1, 0] = -1
    assert weighted(weight)(experts, target, 3).isnan().all(-1).tolist() == [False, True, False, False]


def test_it_compiles_once_for_any_batch_length_and_ridge():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    op = torch.compile(sparse_ridge_fit, fullgraph=True, dynamic=True, backend=counter)
    for batch, steps, ridge in ((4, 12, 0.1), (7, 300, 0.3)):
        data = make_data((batch,), steps=steps, dtype=torch.float32, mean=1000)
        for actual, expected in zip(results(*data, 3, ridge, op), results(*data, 3, ridge), strict=True):
            assert_close(actual, expected, 1e-6)
    assert counter.frame_count == 1


BAD = [
    ({"experts": [[1.0]]}, TypeError, "experts is a list"),
    ({"experts": torch.zeros(4, 5, 12, dtype=torch.int64)}, TypeError, "experts has dtype torch.int64"),
    ({"experts": torch.zeros(12)}, ValueError, r"experts has shape \[12\]"),
    ({"experts": torch.zeros(0, 12)}, ValueError, "E >= 1"),
    ({"experts": torch.zeros(1025, 12)}, ValueError, "experts has E = 1025"),
    ({"target": torch.zeros(4, 12, 1)}, ValueError, r"target has shape \[4, 12, 1\].*\[\.\.\., 12\]"),
    ({"target": torch.zeros(3, 12)}, ValueError, r"target has batch axes \[3\]"),
    ({"target": torch.zeros(12, device="meta")}, ValueError, "target is on device meta"),
    ({"sample_weight": torch.ones(4, 11)}, ValueError, r"sample_weight has shape \[4, 11\]"),
    ({"sample_weight": torch.ones(3, 12)}, ValueError, r"sample_weight has batch axes \[3\]"),
    ({"k": 0}, ValueError, "k is 0"),
    ({"ridge": torch.zeros(3)}, ValueError, r"ridge has batch axes \[3\]"),
    ({"backend": "gpu"}, ValueError, "backend is 'gpu'"),
]


@pytest.mark.parametrize(("change", "error", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_a_bad_argument_is_named(change, error, cause):
    experts, target = make_data()
    with pytest.raises(error, match=cause):
        sparse_ridge_fit(**{"experts": experts, "target": target, "k": 2} | change)
