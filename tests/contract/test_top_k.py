"""Hard routing: the softmax is over each token's k largest logits."""

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.dpr_calls import assert_identical, assert_right, only_training, run

pytestmark = pytest.mark.usefixtures("nan_filled")


@pytest.mark.parametrize(("patterns", "top_k", "tau"), [(8, 2, 3.0), (5, 1, 3.0), (5, 4, -2.0), (31, 7, 3.0)])
def test_top_k_is_right(build, patterns, top_k, tau):
    call = build.call((3, 11, 20), (3,), patterns=patterns, top_k=top_k, return_routing=True) | {"tau": tau}
    assert ((assert_right(call, build.name)["routing"] > 0).sum(-1) == top_k).all()


def test_keeping_every_pattern_changes_nothing(backend):
    call = backend.call((3, 5, 16), (2,), patterns=5)
    assert_identical(run(call | {"top_k": 5}, backend.name), run(call, backend.name))


@pytest.mark.parametrize("tie", ["tau", "x", "centroids"])
def test_of_equal_logits_the_first_are_kept(build, tie):
    call = build.call((2, 3, 16), (2,), biases=False, top_k=3, return_routing=True)
    with torch.no_grad():
        call[tie].copy_(call[tie][:1].clone() if tie == "centroids" else 0)
    results = run(only_training(call, "basis"), build.name)
    assert (results["routing"] > 0).flatten(0, 1).tolist() == [[True] * 3 + [False] * 5] * 6
    assert not results["grad basis"][3:].any()


def test_nan_is_not_routed_away(build):
    call = only_training(build.call((2, 3, 16), (2,), top_k=2))
    call["centroids"][5, 0] = torch.nan
    assert fused_dpr(**call, backend=build.name).isnan().all()
