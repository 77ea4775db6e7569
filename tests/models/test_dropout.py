import math

import pytest
import torch

from dpr.models.dropout import Dropout
from tests.jit import needs_jit_trace


@pytest.mark.parametrize("p", [0.02, 0.1, 0.5, 0.9])
def test_drops_each_element_independently_with_probability_p(p):
    torch.manual_seed(0)
    layer, x = Dropout(p), torch.ones(60_000)
    outputs = torch.stack([layer(x) for _ in range(20)])
    dropped = outputs == 0
    assert outputs[~dropped].sub(1 / (1 - p)).abs().max() < 1e-6

    def assert_share(events, expected):
        # Five deviations, of events that may overlap their two neighbours.
        assert events.double().mean() == pytest.approx(
            expected, abs=5 * math.sqrt(3 * expected / events.numel())
        )

    for part in (dropped, dropped[:, :1000], dropped[:, -1000:]):
        assert_share(part, p)
    assert_share(dropped[:, 1:] & dropped[:, :-1], p * p)
    assert_share(dropped[1:] & dropped[:-1], p * p)


def test_a_draw_of_zero_does_not_end_the_dropping(monkeypatch):
    monkeypatch.setattr(
        torch, "rand", lambda draws, **_: torch.full((draws,), 0.7).index_fill_(0, torch.tensor(3), 0)
    )
    assert Dropout(0.1)(torch.ones(20_000))[-20:].min() == 0


def test_the_gradient_goes_through_the_same_mask_and_the_input_is_kept():
    x = torch.rand(300, 200).add(1).T.requires_grad_()
    before, y = x.detach().clone(), Dropout(0.1)(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad * before, y)
    assert torch.equal(x, before)


def test_follows_the_seed_and_the_mode():
    layer, x = Dropout(0.1), torch.rand(20_000)
    outputs = [(torch.manual_seed(seed), layer(x))[1] for seed in (0, 0, 1)]
    assert [torch.equal(outputs[0], other) for other in outputs[1:]] == [True, False]
    assert layer.eval()(x) is x


def test_works_under_vmap():
    kept = torch.vmap(Dropout(0.1), randomness="different")(torch.ones(2, 20_000)) != 0
    assert kept.float().mean(1).tolist() == pytest.approx([0.9, 0.9], abs=0.02)
    assert not torch.equal(*kept)


@needs_jit_trace
def test_a_trace_drops_from_all_of_a_larger_input():
    traced = torch.jit.trace(Dropout(0.1), torch.ones(20_000), check_trace=False)
    assert traced(torch.ones(80_000))[-1000:].min() == 0
