"""Searches over many experts, and dense calls: k >= E, past the limit of the search."""

import math

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from dpr_kernels import sparse_ridge_solve
from tests.dpr_calls import assert_identical, map_tensors, only_training
from tests.ridge.problems import (
    F64,
    assert_close,
    assert_right,
    exact,
    hard_problems,
    make_call,
    run,
    stacked,
)
from tests.ridge.scipy_solver import by_scipy

pytestmark = pytest.mark.usefixtures("nan_filled")
both = pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
cpu_only = pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
DENSE = {"experts": 24, "k": 24}
INDEFINITE = ("indefinite", "concave", "a local minimum")


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)


def assert_optimal(gram, rhs, w, tolerance=1e-13):
    """The KKT conditions, as a share of the terms that each sums. For a convex problem they are a proof."""
    unit = torch.maximum(gram.abs().max(), rhs.abs().max()).clamp(min=1e-305)
    gram, rhs = (gram / unit + gram.T / unit) / 2, rhs / unit
    slope, terms = gram @ w - rhs, gram.abs() @ w + rhs.abs()
    fall = w @ slope - slope
    assert (w >= 0).all()
    assert abs(w.sum() - 1) < 1e-14
    assert (torch.where(w > 0, fall.abs(), fall) <= tolerance * (terms + w @ terms)).all()


@both
@pytest.mark.parametrize(("experts", "k"), [(65, 1), (100, 2), (256, 2), (70, 3), (1024, 1)])
def test_a_search_is_limited_by_its_size_alone(backend, experts, k):
    # With gram = I this projects rhs, and the best support is that of its k largest entries.
    rhs = 0.01 * draw(experts)
    top, places = rhs.topk(k)
    expected = torch.zeros_like(rhs).scatter(0, places, top - top.mean() + 1 / k)
    w = sparse_ridge_solve(torch.eye(experts, dtype=F64), rhs, k, backend=backend.name)
    assert_close(w, expected, 1e-13)


@cpu_only
@pytest.mark.parametrize(("experts", "k"), [(100, 2), (24, 24), (70, 99)])
@pytest.mark.parametrize("dtype", [torch.float32, F64], ids=str)
def test_the_kernel_agrees_with_the_reference(kernels, experts, k, dtype):
    assert_right(make_call((5,), experts, k, dtype), "cpu")


@both
@pytest.mark.parametrize(("experts", "steps"), [(24, 40), (24, 5), (256, 30)])
def test_dense_against_scipy(backend, experts, steps):
    features, targets = draw(3, experts, steps), draw(3, steps, seed=1)
    features[1, 3:9], features[1, 9:11] = features[1, :1], 0
    features[2] *= torch.logspace(0, 4, experts, dtype=F64)[:, None]
    gram, rhs = features @ features.mT, (features @ targets[..., None])[..., 0]
    found = sparse_ridge_solve(gram, rhs, experts, backend=backend.name)
    for i, w in enumerate(found):
        assert_optimal(gram[i], rhs[i], w)
        loss, expected = by_scipy(features[i].numpy(), targets[i].numpy(), experts)
        assert (w @ features[i] - targets[i]).square().sum() == pytest.approx(loss, rel=1e-9, abs=1e-18)
        if steps > experts and i != 1:  # the others have many optima
            np.testing.assert_allclose(w, expected, rtol=1e-7, atol=1e-13)


def test_dense_hard_problems(build):
    if build.name not in ("reference", "cpu"):
        pytest.skip("leaves dense calls to another back end")
    problems = {name: p for name, p in hard_problems(25).items() if not name.startswith(INDEFINITE)}
    gram, rhs = problems["ordinary"]
    problems["all but linear"] = 1e-290 * gram, 1e20 * rhs
    found = sparse_ridge_solve(*stacked(problems, build.device), 25, backend=build.name).cpu()
    for (name, problem), w in zip(problems.items(), found, strict=True):
        assert_optimal(*problem, w, 1e-7 if "1e-315" in name else 1e-13)  # which has only 8 digits


@both
@pytest.mark.parametrize("huge", [1, 1e8])
def test_a_dense_exact_mixture_gets_no_stray_weight(backend, huge):
    features = draw(40, 26, 27)
    features[:, 1] -= 0.7 * huge * features[:, 0]  # so that these two all but cancel
    features[:, 0] *= huge
    gram = features @ features.mT
    w = sparse_ridge_solve(gram, gram[:, -2:].mean(1), 26, backend=backend.name)
    assert (w[:, :-2] == 0).all()
    assert ((w[:, -2:] - 0.5).abs() < 1e-12).all()


@both
@pytest.mark.parametrize(("experts", "mean"), [(24, 0), (24, 1000), (256, 0), (256, 30)])
def test_an_fp32_gram_that_rounding_made_indefinite_is_solved(backend, experts, mean):
    features, target = (mean + draw(experts, 12)).float(), (mean + 2 * draw(12, seed=1)).float()
    gram, rhs = features @ features.T, features @ target
    assert torch.linalg.eigvalsh(gram.double())[0] < -1e-9 * gram.max()
    w = sparse_ridge_solve(gram.double(), rhs.double(), experts, backend=backend.name)
    assert torch.equal(sparse_ridge_solve(gram, rhs, experts, backend=backend.name), w.float())
    assert_optimal(gram.double(), rhs.double(), w)
    least, _ = by_scipy(features.double().numpy(), target.double().numpy(), experts)
    assert (w @ features.double() - target).square().sum() <= least + 1e-6 * gram.max()


@both
def test_a_dense_problem_that_is_not_semidefinite_is_refused(backend):
    hard, good = hard_problems(24), make_call((5,), **DENSE)["gram"].detach()
    barely = hard["rank two"][0] - 1e-9 * torch.eye(24, dtype=F64)
    among_huge = torch.block_diag(1e20 * good[0, 2:, 2:], torch.tensor([[1.0, 2], [2, 1]], dtype=F64))
    hollow = 1e300 * (1 - torch.eye(24, dtype=F64))
    for gram in [
        barely,
        among_huge,
        hollow,
        *(p[0] for name, p in hard.items() if name.startswith(INDEFINITE)),
    ]:
        batch = good.clone()
        batch[0, 0, 0], batch[2], batch[4] = math.nan, gram, gram
        with pytest.raises(ValueError, match=r"not positive semi-definite in problem 2 .* E = 24"):
            sparse_ridge_solve(batch, good[:, 0], 24, backend=backend.name)
    with pytest.raises(ValueError, match="not positive semi-definite in problem 0"):
        sparse_ridge_solve(good, good[:, 0], 24, -50, backend.name)
    assert sparse_ridge_solve(barely, good[0, 0], 24, 1e-8, backend.name).sum() == pytest.approx(1)


@both
def test_dense_nan_and_inf_stay_in_their_problem(backend):
    call = make_call((6,), **DENSE)
    clean = run(call, backend.name)
    call["gram"].data[0, 1, 2], call["rhs"].data[2, 3], call["ridge"].data[4] = math.nan, math.inf, math.nan
    for name, value in run(call, backend.name).items():
        assert_close(value[1::2], clean[name][1::2], 0 if backend.name == "cpu" else 1e-13)
        assert value[::2].reshape(3, -1).isnan().any(1).all(), name


@both
def test_dense_derivatives_match_finite_differences(backend):
    def solve(gram, rhs, ridge):
        return sparse_ridge_solve(gram, rhs, 24, ridge, backend.name)

    *inputs, _ = make_call((2,), **DENSE).values()
    assert gradcheck(solve, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(solve, inputs, fast_mode=True)


@both
def test_dense_duplicates_go_to_the_first_and_have_the_gradient_of_one(backend):
    few = make_call((3,), 6, 6) | {"ridge": 0.0}
    copies = torch.arange(24) % 6
    many = few | {"gram": few["gram"][:, copies][..., copies], "rhs": few["rhs"][:, copies], "k": 24}
    found, expected = run(many, backend.name), exact(few)
    for name in ("w", "rhs"):
        assert_close(found[name], torch.nn.functional.pad(expected[name], (0, 18)), 1e-11)


@cpu_only
def test_dense_results_repeat_bitwise_whatever_the_threads_and_neighbours(kernels, set_threads):
    call = make_call((9,), **DENSE)
    set_threads(1)
    expected = {name: value[4:] for name, value in run(call, "cpu").items()}
    set_threads(3)
    assert_identical(run(map_tensors(call, lambda tensor: tensor[4:]), "cpu"), expected)


@both
def test_a_dense_call_compiles(backend):
    torch.compiler.reset()
    op = torch.compile(sparse_ridge_solve, fullgraph=True, backend="aot_eager")
    assert_right(make_call((3,), **DENSE), backend.name, op)


def test_dense_calls_under_vmap_on_meta_tensors_and_empty():
    call = only_training(make_call((3,), **DENSE))
    gram, rhs, _, _ = call.values()
    found = torch.vmap(lambda each: sparse_ridge_solve(gram, each, 24))(rhs)
    assert_close(found, sparse_ridge_solve(gram, rhs[:, None], 24), 1e-11)
    assert sparse_ridge_solve(gram.to("meta"), rhs.to("meta"), 24).shape == (3, 24)
    for name in ("auto", "reference"):
        assert sparse_ridge_solve(gram[:0], rhs[:0], 24, backend=name).shape == (0, 24)
