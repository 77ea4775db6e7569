"""The weights, against SciPy, exact arithmetic and optima known by construction."""

import math

import numpy as np
import pytest
import torch

from dpr_kernels import sparse_ridge_solve
from dpr_kernels.ridge import reference
from tests.ridge.problems import (
    F64,
    as_fractions,
    assert_close,
    assert_exact_on_hard_problems,
    assert_feasible,
    assert_right,
    excess,
    hard_problems,
    make_call,
    run,
    stacked,
)
from tests.ridge.scipy_solver import by_scipy

# Triton's interpreter reports each division by a pivot that is then thrown away.
pytestmark = pytest.mark.usefixtures("nan_filled")


def test_against_scipy(build):
    random = np.random.default_rng(0)
    features, targets = random.normal(size=(16, 6, 7)), 0.5 * random.normal(size=(16, 7))
    features[4:8] *= np.logspace(0, 5, 6)[random.permutation(6), None]  # badly scaled
    features[8:12, :, 2:] = 0  # singular
    features[12:, 3:] = features[12:, :3]  # tied
    a, y = torch.from_numpy(features).to(build.device), torch.from_numpy(targets).to(build.device)
    found = sparse_ridge_solve(a @ a.mT, (a @ y[..., None])[..., 0], 3, backend=build.name).cpu()
    assert_feasible(found, 3)
    for i, w in enumerate(found.numpy()):
        loss, expected = by_scipy(features[i], targets[i], 3)
        assert np.square(w @ features[i] - targets[i]).sum() == pytest.approx(loss, rel=1e-9)
        if i < 8:  # the others have many optima
            np.testing.assert_allclose(w, expected, rtol=1e-7, atol=1e-13)


@pytest.mark.parametrize("k", [1, 2, 3, 5])
def test_hard_problems_against_exact_arithmetic(build, k):
    assert_exact_on_hard_problems(build.name, k, build.device)


def test_hard_problems_in_a_long_search(kernels):
    """Here the CPU tries an active set first. Exact arithmetic is too slow, so the reference is the rival."""
    if kernels.interpreted:
        pytest.skip("slow in the interpreter")
    problems = hard_problems(15, seed=1)
    rivals = sparse_ridge_solve(*stacked(problems), 5, backend="reference")
    found = sparse_ridge_solve(*stacked(problems, kernels.device), 5, backend=kernels.name).cpu()
    assert_feasible(found, 5)
    for name, w, rival in zip(problems, found, rivals, strict=True):
        assert excess(*problems[name], w, as_fractions(rival)) <= 1e-11, name


def test_an_exact_mixture_gets_no_stray_weight(kernels):
    """Every other weight is 0 but for rounding. The search is long, so the CPU's active set runs."""
    if kernels.interpreted:
        pytest.skip("slow in the interpreter")
    features = torch.randn(100, 15, 16, generator=torch.Generator().manual_seed(0), dtype=F64)
    gram = (features @ features.mT).to(kernels.device)
    w = sparse_ridge_solve(gram, gram[:, :3].mean(1), 5, backend=kernels.name)
    assert (w[:, :3] > 0.33).all()
    assert (w[:, 3:] == 0).all()


@pytest.mark.parametrize(
    ("experts", "k", "dtype"), [(1, 1, F64), (4, 2, torch.float32), (7, 9, F64), (16, 3, F64)], ids=str
)
def test_weights_and_gradients(build, experts, k, dtype):
    assert_right(make_call((35 if experts == 4 else 11,), experts, k, dtype, build.device), build.name)


@pytest.mark.parametrize(
    ("experts", "k", "used"), [(16, 8, 9), (16, 15, 16), (16, 16, 16), (23, 23, 23), (64, 2, 3), (64, 5, 6)]
)
def test_large_searches_find_a_known_optimum(backend, experts, k, used):
    if backend.name == "triton" and (backend.interpreted or experts > 16 or k > 8):
        pytest.skip("past its limits, or slow in the interpreter")
    if backend.name == "reference" and k > 2:
        pytest.skip("seconds to minutes on the reference")
    # With gram = I this projects rhs, and the best support is that of its k largest entries.
    rhs = torch.full((experts,), -1.0, dtype=F64)
    order = torch.randperm(experts, generator=torch.Generator().manual_seed(0))
    rhs[order[:used]] = torch.linspace(0.01, 0, used, dtype=F64)
    expected = torch.zeros_like(rhs)
    expected[order[:k]] = rhs[order[:k]] - rhs[order[:k]].mean() + 1 / k
    gram = torch.eye(experts, dtype=F64, device=backend.device)
    assert_close(sparse_ridge_solve(gram, rhs.to(gram), k, backend=backend.name), expected, 1e-13)


def test_the_reference_works_in_pieces_of_bounded_size(monkeypatch):
    call, sizes = make_call((9,), 8, 4), []
    expected, score = run(call, "reference"), reference._score
    monkeypatch.setattr(reference, "_ELEMENTS_AT_ONCE", 1000)
    monkeypatch.setattr(
        reference, "_score", lambda gram, *rest: sizes.append(gram.numel()) or score(gram, *rest)
    )
    assert torch.equal(run(call, "reference")["w"], expected["w"])
    assert len(sizes) > 1
    assert max(sizes) <= 1000


def test_a_tie_between_duplicates_goes_to_the_first_and_has_a_tame_gradient(build):
    features = torch.tensor([[0.3, 0.1, 0.7], [0.9, -0.2, 0.1]], dtype=F64, device=build.device)[[0, 1, 0, 1]]
    call = {"gram": features @ features.T, "rhs": (features @ features.mean(0)).requires_grad_(), "k": 4}
    found = run(call, build.name)
    assert_close(found["w"], torch.tensor([0.5, 0.5, 0, 0], dtype=F64), 1e-14)
    assert found["rhs"].abs().max() < 1


@pytest.mark.parametrize("ridge", [0.1, 1e-200, -3])
def test_a_plain_ridge_keeps_every_digit_and_may_be_negative(backend, ridge):
    call = make_call(experts=4, k=2, device=backend.device)
    gram, rhs = (abs(ridge) * call[name].detach() for name in ("gram", "rhs"))
    expected = sparse_ridge_solve(gram + ridge * torch.eye(4).to(gram), rhs, 2, backend="reference")
    assert_close(sparse_ridge_solve(gram, rhs, 2, ridge, backend.name), expected, 1e-14)


def test_nan_and_inf_stay_in_their_problem(build):
    call = make_call((19,), 4, 2, device=build.device)
    clean = run(call, build.name)
    bad = list(range(0, 18, 2))
    spots = [("gram", (0, 0)), ("gram", (1, 3)), ("rhs", (2,))] * 2 + [
        ("gram", (3, 1)),
        ("ridge", ()),
        ("ridge", ()),
    ]
    for n, (name, at), value in zip(
        bad, spots, [math.nan] * 3 + [math.inf, -math.inf] * 2 + [math.nan, math.inf], strict=True
    ):
        call[name].data[n, *at] = value
    good = [n for n in range(19) if n not in bad]
    found = run(call, build.name)
    assert found["w"][bad].isnan().all()
    for name, value in found.items():
        assert torch.equal(value[good], clean[name][good]), name
        assert value[bad].reshape(len(bad), -1).isnan().any(1).all(), name
