"""Each series counts equally, and gets the strength that its own validation rows support."""

import pytest
import torch

from dpr import PCR
from dpr.pcr import UncorrectedWarning
from tests.pcr.problems import L, fitted, planted, silent_backbone

X = planted(seed=3)[0][0]
ONE_REVERSED = torch.tensor([-1, 1, 1, 1, 1, 1])


def times(batches, inputs=1, targets=1):
    return [(x * inputs, y * targets) for x, y in batches]


@pytest.mark.parametrize("max_features", [None, L - 2])
def test_the_units_of_one_series_change_no_correction(max_features):
    def fit(units):
        pcr = PCR(silent_backbone(), experts=2, rank=1)  # too small for both families, so they compete
        batches = (times(planted(noise=1, seed=seed), units, units) for seed in (0, 1))
        return pcr.fit(*batches, rounds=2, max_features=max_features), pcr(X * units) / units

    (report, forecast), (scaled_report, scaled) = fit(1), fit(torch.tensor([1000, 1, 1, 1, 1, 1]))
    assert report["mse_ratio"] < 0.9
    assert (scaled - forecast).norm() < 0.01 * forecast.norm()
    for key in ("alpha", "mse_ratio", "held_out_mse_ratio"):
        assert scaled_report[key] == pytest.approx(report[key], rel=0.01)


def test_a_series_that_is_forecast_almost_exactly_does_not_silence_the_rest():
    errors = torch.tensor([1e-6, 1, 1, 1, 1, 1])
    batches = (times(planted(seed=seed), targets=errors) for seed in (0, 1))
    series = PCR(silent_backbone(), experts=3, rank=2).fit(*batches, rounds=2)["series"]
    assert all(each["validation_mse"] < 0.02 for each in series.values())


def test_a_series_that_validation_does_not_support_is_left_alone_and_the_report_shows_each():
    pcr, validation = PCR(silent_backbone(), rank=2), times(planted(seed=1), targets=ONE_REVERSED)
    report = pcr.fit(planted(), validation, channels=list("abcdef"), rounds=1)
    assert pcr.strengths[0] == 0
    assert pcr.strengths[1:].min() > 0.95
    x, y = map(torch.cat, zip(*validation, strict=True))
    before, after = y.square().mean((0, 1)), (pcr(x) - y).square().mean((0, 1))
    for index, series in enumerate(report["series"].values()):
        expected = [each[index].item() for each in (pcr.strengths, before, after)]
        found = [series[key] for key in ("alpha", "frozen_validation_mse", "validation_mse")]
        assert found == pytest.approx(expected, rel=1e-3)
    assert report["mse_ratio"] == pytest.approx((after / before).mean().item(), rel=1e-3)
    assert list(pcr.select(["c", "a"]).report["series"]) == ["c", "a"]


def test_a_strength_is_shrunk_towards_the_pools_unless_many_windows_support_it():
    def strength(windows):
        pcr, halved = PCR(silent_backbone(), rank=2), torch.tensor([0.5, 1, 1, 1, 1, 1])
        pcr.fit(planted(), times(planted(windows, seed=1), targets=halved), rounds=1)
        return pcr.strengths[0]

    assert 0.5 < strength(2000) < 0.55 < 0.8 < strength(20) < 1


def test_the_papers_fit_has_one_strength():
    pcr = PCR(silent_backbone(), rank=2)
    pcr.fit(planted(), times(planted(seed=1), targets=ONE_REVERSED), rounds=1, per_series=False)
    assert 0.3 < pcr.alpha < 0.9
    assert pcr.strengths.tolist() == [pcr.alpha] * 6


def test_a_series_without_validation_targets_is_not_corrected():
    pcr, missing = PCR(silent_backbone(), rank=2), torch.tensor([torch.nan, 1, 1, 1, 1, 1])
    with pytest.warns(UncorrectedWarning, match="series '0' have no validation targets"):
        pcr.fit(planted(), times(planted(seed=1), targets=missing), rounds=1)
    assert (pcr.strengths > 0).tolist() == [False] + [True] * 5


def test_a_new_series_is_corrected_only_if_that_helps_on_its_last_windows():
    early, late = planted(100, channels=2, seed=4), planted(50, channels=2, seed=5)
    pcr = fitted().add_channels(early + times(late, targets=ONE_REVERSED[:2]), ["changed", "steady"])
    assert pcr.strengths[6] == 0
    assert pcr.strengths[7] > 0.5
    steady = pcr.report["series"]["steady"]
    assert steady["validation_mse"] < 0.3 * steady["frozen_validation_mse"]

    with pytest.warns(UncorrectedWarning, match="'short' could not be validated.*12 windows"):
        pcr.add_channels(planted(3, channels=1), ["short"])
    assert pcr.strengths[8] == 0


def test_changing_the_report_changes_nothing():
    pcr = fitted(fit={"rounds": 1}, routing="random")
    forecast, report = pcr(X), pcr.report
    report["by_row"] = True
    report["rounds"].clear()
    assert pcr.report["rounds"]
    assert torch.equal(pcr(X), forecast)
