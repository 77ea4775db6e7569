import pytest
import torch

from dpr.forecaster.calibration import solve_weights
from dpr.forecaster.members import Forecast
from dpr.forecaster.mixture import Batch, Mixture

NOISE = torch.randn(2, 50, 4, 10, generator=torch.Generator().manual_seed(0))


def batch_of(**points):
    """The targets are 0, and the spread is 1."""
    zeros = torch.zeros_like(next(iter(points.values())))
    windows, _, series = zeros.shape
    members = {name: Forecast(point) for name, point in points.items()}
    steady = torch.zeros(series, dtype=torch.bool)
    return Batch(torch.arange(windows), torch.arange(series), steady, members, zeros, zeros + 1, zeros)


def mix(**points):
    batch = batch_of(**{name: torch.full((1, 1, 1), point) for name, point in points.items()})
    point, spread, _ = Mixture.equal(dict.fromkeys(points), 1).mix(batch)
    return point.item(), spread[0].item()


def test_weights_follow_many_errors_and_stay_near_equal_on_few():
    batches = [batch_of(ets=NOISE[0], theta=5 * NOISE[1])]
    assert solve_weights(batches, ["ets", "theta"], 1000, 100)[-1, 0] > 0.9
    assert 0.5 < solve_weights(batches, ["ets", "theta"], 0.1, 0.1)[-1, 0] < 0.6


def test_a_series_keeps_the_pools_weights_unless_a_member_plainly_fails_it():
    ets, theta = NOISE.clone()
    theta[..., 0] += 20
    ets[..., 1] = theta[..., 1] = torch.nan
    failing, unknown, *others, pooled = solve_weights(
        [batch_of(ets=ets, theta=theta)], ["ets", "theta"], 10, 2
    )
    assert failing[1] < 0.02 < 0.3 < pooled[1]
    torch.testing.assert_close(unknown, pooled)
    assert (torch.stack(others) - pooled).abs().max() < 0.1


def test_one_wild_member_widens_the_interval_and_does_not_move_the_forecast():
    agreed = {"dprnet": 5.0, "ridge": 5.0, "ets": 5.0, "theta": 5.0}
    assert mix(**agreed) == pytest.approx((5, 1))
    point, spread = mix(**agreed | {"theta": 105.0})
    assert point == pytest.approx(5)
    assert spread > 25


def test_members_that_sit_out_are_not_trimmed_in_the_others_place():
    assert mix(dprnet=torch.nan, ridge=torch.nan, ets=2.0, theta=4.0)[0] == pytest.approx(3)


def test_one_spike_does_not_decide_the_weights():
    ets, theta = NOISE[0, :, :, :1].clone(), 2 * NOISE[1, :, :, :1]
    ets[-1, 0] = 30  # its mean squared error is now the larger one
    assert ets.square().mean() > theta.square().mean()
    assert solve_weights([batch_of(ets=ets, theta=theta)], ["ets", "theta"], 50, 50)[-1, 0] > 0.6
