"""Shapes, strides, bad arguments and the choice of back end."""

import warnings

import numpy as np
import pytest
import torch

from dpr_kernels import (
    Availability,
    SlowBackendWarning,
    ridge_backend_for,
    sparse_ridge_solve,
)
from dpr_kernels.dispatch import availability, backend_choice
from tests.contract.layouts import LAYOUTS, with_incoming
from tests.dpr_calls import assert_identical, map_tensors
from tests.ridge.problems import F64, assert_close, assert_right, make_call, run

pytestmark = pytest.mark.usefixtures("nan_filled")
SMALL = {"experts": 3, "k": 2}


@pytest.mark.parametrize(
    ("gram", "rhs", "ridge"),
    [((), (), ()), ((2, 1), (3,), ()), ((), (4,), (2, 1, 1)), ((2, 0), (1,), ())],
    ids=str,
)
def test_batch_axes_broadcast_and_may_be_empty(backend, gram, rhs, ridge):
    shapes = {"gram": gram, "rhs": rhs, "ridge": ridge}
    call = {name: make_call(shape, **SMALL, device=backend.device)[name] for name, shape in shapes.items()}
    found = assert_right(call | {"k": 2}, backend.name)
    batch = torch.broadcast_shapes(gram, rhs, ridge)
    spread = [
        t.detach().expand(batch + t.shape[len(shapes[name]) :]).contiguous() for name, t in call.items()
    ]
    assert_close(found["w"], sparse_ridge_solve(*spread[:2], 2, spread[2], "reference"), 1e-11)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_nothing_is_changed(kernels, layout):
    call = map_tensors(make_call(**SMALL, device=kernels.device), layout)
    before = map_tensors(call, torch.clone)
    assert_right(call, kernels.name, with_incoming(layout)(sparse_ridge_solve))
    assert all(torch.equal(call[name], before[name]) for name in ("gram", "rhs", "ridge"))


def test_the_ridge_has_a_dtype_of_its_own(kernels):
    call = make_call(**SMALL, device=kernels.device)
    assert_right(call | {"ridge": call["ridge"].detach().float().requires_grad_()}, kernels.name)


def test_more_than_65535_problems(kernels):
    if kernels.interpreted:
        pytest.skip("slow in the interpreter")
    assert_right(make_call((70_000,), 2, 2, device=kernels.device), kernels.name)


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(kernels):
    if kernels.interpreted:
        pytest.skip("slow in the interpreter")
    last = make_call((3,), 16, 1, torch.float32, kernels.device)
    gram = last["gram"].new_zeros(2**23 + 3, 16, 16)
    gram[-3:] = last["gram"].detach()
    rhs = last["rhs"].detach()[0]
    expected = sparse_ridge_solve(gram[-3:], rhs, 2, backend=kernels.name)
    assert torch.equal(sparse_ridge_solve(gram, rhs, 2, backend=kernels.name)[-3:], expected)


def test_results_repeat_bitwise_whatever_the_neighbours(build):
    call = make_call((13,), 4, 3, device=build.device)
    expected = {name: value[5:] for name, value in run(call, build.name).items()}
    assert_identical(run(map_tensors(call, lambda tensor: tensor[5:]), build.name), expected)


def test_a_tie_falls_alike_in_a_batch_and_alone():
    """With a zero diagonal and few distinct entries, many supports differ only by rounding."""
    generator = torch.Generator().manual_seed(0)
    edges = torch.randint(-2, 1, (300, 6, 6), generator=generator).triu(1)
    gram = (edges + edges.mT) * torch.rand(300, 1, 1, generator=generator, dtype=F64)
    alone = [sparse_ridge_solve(each, zeros(6), 4) for each in gram]
    assert torch.equal(sparse_ridge_solve(gram, zeros(6), 4), torch.stack(alone))


def test_numbers_may_come_from_numpy():
    call = make_call()
    assert torch.equal(
        sparse_ridge_solve(**call | {"k": np.int64(2), "ridge": np.float32(2)}),
        sparse_ridge_solve(**call | {"k": 2, "ridge": 2}),
    )


def zeros(*shape, **options):
    return torch.zeros(shape, **{"dtype": F64} | options)


def freed(*shape):
    tensor = zeros(*shape)
    tensor.untyped_storage().resize_(8)
    return tensor


BAD = [
    (lambda: {"gram": [[1.0]]}, TypeError, "gram is a list"),
    (lambda: {"gram": zeros(5, 6, 6, dtype=torch.bfloat16)}, TypeError, "gram has dtype torch.bfloat16"),
    (lambda: {"gram": zeros(5, 6, 6).to_sparse()}, TypeError, "gram is sparse"),
    (lambda: {"gram": zeros(5, 6, 5)}, ValueError, r"gram has shape \[5, 6, 5\]"),
    (lambda: {"gram": zeros(6)}, ValueError, "gram has shape"),
    (lambda: {"gram": zeros(0, 0), "rhs": zeros(0)}, ValueError, "E >= 1"),
    (lambda: {"gram": freed(5, 6, 6)}, ValueError, "gram needs 1440 bytes"),
    (lambda: {"rhs": zeros(5, 6, dtype=torch.float32)}, TypeError, "rhs has dtype torch.float32"),
    (lambda: {"rhs": zeros(5, 6, 1)}, ValueError, r"rhs has shape \[5, 6, 1\]"),
    (lambda: {"rhs": zeros(4, 6)}, ValueError, r"rhs has batch axes \[4\]"),
    (lambda: {"rhs": zeros(5, 6, device="meta")}, ValueError, "rhs is on device meta"),
    (lambda: {"ridge": zeros(6)}, ValueError, r"ridge has batch axes \[6\]"),
    (lambda: {"ridge": freed(5)}, ValueError, "ridge needs 40 bytes"),
    (lambda: {"ridge": None}, TypeError, "ridge is a NoneType"),
    (lambda: {"k": 0}, ValueError, "k is 0"),
    (lambda: {"k": 3.0}, TypeError, "k is 3.0"),
    (lambda: {"k": True}, TypeError, "k is True"),
    (lambda: {"backend": "gpu"}, ValueError, "backend is 'gpu'"),
]


@pytest.mark.parametrize(("change", "error", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_a_bad_argument_is_named(change, error, cause):
    for name in ("auto", "reference"):
        call = make_call() | {"backend": name}
        sparse_ridge_solve(**call)  # what it remembers of a good call must not let a bad one through
        with pytest.raises(error, match=cause):
            sparse_ridge_solve(**call | change())


@pytest.mark.parametrize(("experts", "most"), [(24, 12), (32, 7), (48, 5), (64, 5), (256, 3), (1024, 2)])
def test_a_search_too_large_is_refused_by_its_sizes_alone(experts, most):
    empty = zeros(0, experts, experts), zeros(0, experts)
    assert sparse_ridge_solve(*empty, most).shape == (0, experts)
    for k in (most + 1, experts - 1):
        with pytest.raises(ValueError, match=f"at most {most} with E = {experts}.*limit is 10,000,000"):
            sparse_ridge_solve(*empty, k)
    with pytest.raises(ValueError, match="E = 1025 experts, but should have at most 1024"):
        sparse_ridge_solve(zeros(0, 1025, 1025), zeros(1025), 1)


def test_torch_ops_check_what_they_are_given(kernels):
    gram, rhs, ridge, _ = map_tensors(make_call(**SMALL, device=kernels.device), torch.clone).values()
    good = {"gram": gram, "rhs": rhs, "ridge": ridge, "shift": 0.0, "k": 2, "backend": kernels.name}
    more = {"w": rhs, "dw": rhs, "wanted": [True] * 3}
    changes = [
        {"gram": gram[:4]},
        {"gram": gram[:, :2]},
        {"gram": gram[0, 0]},
        {"rhs": rhs[:2]},
        {"rhs": rhs.float()},
    ]
    changes += [{"ridge": ridge[:2]}, {"k": 0}, {"backend": "reference"}]
    if kernels.device == "cpu":
        changes.append({"rhs": freed(5, 3)})
    with torch.no_grad():
        for change in changes:
            with pytest.raises((TypeError, ValueError)):
                torch.ops.dpr_kernels.ridge_forward(**good | change, save=False)
        for change in [
            *changes,
            {"w": rhs[:4]},
            {"w": rhs[:1]},
            {"dw": rhs[:, :2]},
            {"dw": rhs.float()},
            {"wanted": [True]},
        ]:
            with pytest.raises((TypeError, ValueError)):
                torch.ops.dpr_kernels.ridge_backward(**good | more | change)


def test_a_saved_tensor_that_shrinks_is_not_read(kernels):
    call = make_call(**SMALL, device=kernels.device)
    w = sparse_ridge_solve(**call, backend=kernels.name)
    call["gram"].data = call["gram"].data[:2].clone()
    with pytest.raises(ValueError, match="batch axes"):
        w.sum().backward()


def test_auto_takes_a_kernel_that_has_run(backend):
    call = make_call(device=backend.device)
    assert ridge_backend_for(**call, backend=backend.name) == backend.name
    assert ridge_backend_for(**call) == ("cpu" if backend.device == "cpu" else "triton")


def test_without_a_kernel_auto_warns_once_and_a_forced_back_end_raises(monkeypatch):
    availability.warn_once.cache_clear()
    monkeypatch.setattr(
        backend_choice, "availability", lambda name: Availability(False, f"{name} is missing")
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert ridge_backend_for(**make_call()) == "reference"
        for k in (1, 2):
            sparse_ridge_solve(**make_call(k=k))
    (warning,) = caught
    assert (warning.category, warning.filename) == (SlowBackendWarning, __file__)
    assert "cpu is missing" in str(warning.message)
    with pytest.raises(RuntimeError, match="'cuda' cannot run this call: cuda is missing"):
        sparse_ridge_solve(**make_call(), backend="cuda")


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_tritons_limits(kernels):
    assert ridge_backend_for(**make_call((), 16, 8, device=kernels.device), backend="triton") == "triton"
    for experts, k, reason in ((17, 1, "E is 17, but should be at most 16"), (9, 9, "k is 9, but .* most 8")):
        with pytest.raises(RuntimeError, match=reason):
            sparse_ridge_solve(**make_call((), experts, k, device=kernels.device), backend="triton")
