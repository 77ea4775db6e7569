"""The PCR paper's half of the runner. test_papers_dpr.py runs its experiments at toy size."""

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.datasets import SOURCES, TOY, load
from benchmarks.papers.pcr_paper import latency, rivals, training
from benchmarks.papers.pcr_paper.claims import backbone_claims, judged_cells
from benchmarks.papers.pcr_paper.experiments import PCR, TIMED, VARIANTS
from benchmarks.papers.pcr_paper.rivals import CCM, EXPERTS, RANK, VE, MoLE, Rival, cluster_loss
from benchmarks.papers.plan import Setup
from benchmarks.papers.results import Results
from benchmarks.papers.verdicts import judge
from dpr import DLinear, PatchTST
from dpr.hosts.tap import Tap
from dpr.pcr import galaxy_dataset


@pytest.fixture(autouse=True)
def one_thread_and_a_seed(set_threads):
    set_threads(1)
    torch.manual_seed(0)


def toy(label, **options):
    return VARIANTS["DLinear"][label].but(epochs=1, **options).on(TOY)


def test_corrections_share_one_backbone_and_a_calendar_is_not_scored(tmp_path, monkeypatch):
    setup, fit, fitted = Setup(tmp_path, tmp_path), training.fit, []

    def watched(forecaster, *arguments):
        fitted.append(forecaster.model)
        record = fit(forecaster, *arguments)
        if isinstance(forecaster.network, Rival):
            forecaster.network.up.data.zero_()  # which leaves the backbone's forecast
        return record

    monkeypatch.setattr(training, "fit", watched)
    corrected, frozen, mole = (training.train(toy(label), setup) for label in ("Global", "Frozen", "MoLE"))
    assert fitted.count("dlinear") == 1
    assert corrected["validation_mse"] < frozen["validation_mse"]
    for name in ("validation_mse", "validation_mae", "test_mse", "test_mae"):
        assert mole[name] == pytest.approx(frozen[name], rel=1e-5)


def test_moles_router_gets_the_calendar_of_each_windows_first_row(tmp_path, monkeypatch):
    forecasters, seen = [], []
    fit = training.fit
    monkeypatch.setattr(training, "fit", lambda one, *rest: forecasters.append(one) or fit(one, *rest))
    training.train(toy("MoLE"), Setup(tmp_path, tmp_path))
    forecaster, frame = forecasters[-1], load(TOY, tmp_path)
    dates = training.calendar(frame, None)
    data = forecaster.prepare(frame.assign(**dict(zip(forecaster.columns[2:], dates.T, strict=True))))
    forecaster.network.router.layers.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    forecaster.network(next(data.test.batches(9))[0])
    np.testing.assert_allclose(seen[0], dates[data.split.test][:9], atol=1e-6)


def test_calendars():
    dated = pd.DataFrame(index=pd.to_datetime(["2024-01-01 00:00", "2028-12-31 23:59"]))  # Monday, Sunday
    assert training.calendar(dated, None).tolist() == [[-0.5] * 5, [0.5] * 5]
    hourly = training.calendar(pd.DataFrame(index=range(400)), "h")
    assert np.array_equal(hourly[168:], hourly[:-168])
    assert len(np.unique(hourly, axis=0)) == 168
    with pytest.raises(ValueError, match="column of times"):
        training.calendar(pd.DataFrame(index=range(3)), None)


@pytest.mark.parametrize("name", ["MoLE", "CCM", "VE"])
def test_a_rival_is_its_formula_and_reads_no_other_window_or_later_date(name):
    backbone = PatchTST(16, 5, 3, d_model=4, num_heads=1, num_layers=1).eval()
    router = {"MoLE": MoLE(3, torch.zeros(2), torch.ones(2)), "CCM": CCM(16), "VE": VE(3)}[name]
    x, features = torch.randn(4, 16, 5), []
    rival = Rival(backbone, router, x[..., :3]).train()  # the backbone's dropout must stay off
    torch.nn.init.normal_(rival.up)
    backbone.head.register_forward_pre_hook(lambda _, given: features.append(given[0]))
    frozen, weights = backbone(x[..., :3]), router(x[..., :3], x[:, 0, 3:]).expand(4, 3, EXPERTS)
    codes, ups = rival.down(features[0]).split(RANK, -1), rival.up.split(RANK)
    change = sum(weights[..., e, None] * (codes[e] @ ups[e]) for e in range(EXPERTS)).mT
    expected = frozen + change * x[..., :3].std(1, correction=0, keepdim=True)
    torch.testing.assert_close(weights.sum(-1), torch.ones(4, 3))
    x[:, 1:, 3:] = torch.nan
    for rows in (slice(4), slice(1)):
        torch.testing.assert_close(rival(x[rows])[..., :3], expected[rows], atol=1e-4, rtol=1e-4)
    rival(x).sum().backward()
    assert {key.split(".")[0] for key, p in rival.named_parameters() if p.grad is not None} == {
        "router",
        "down",
        "up",
    }


def test_ccms_loss_prefers_the_true_clusters_and_reaches_its_router():
    series = torch.randn(1, 2, 16).repeat(1, 2, 1) + 0.01 * torch.randn(1, 4, 16)
    true, single, wrong = (
        cluster_loss(series, torch.eye(EXPERTS)[None, clusters])
        for clusters in ([0, 1, 0, 1], [0, 0, 0, 0], [0, 0, 1, 1])
    )
    assert true < min(single, wrong) - 0.1
    rival = Rival(DLinear(16, 2, 4), CCM(16), series.mT).train()  # its experts are still 0
    loss = rivals.CLUSTER_WEIGHT * cluster_loss(series, rival.router.eval()(series.mT, None))
    found, expected = (
        torch.autograd.grad(value, rival.router.prototypes)
        for value in (rival.train()(series.mT).sum(), loss)
    )
    assert expected[0].any()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("label", ["PCR-K4", "MoLE", "CCM", "VE"])
def test_every_timed_correction_reads_the_backbone_the_same_way(label, tmp_path, monkeypatch):
    read, reads = Tap.read, []
    monkeypatch.setattr(Tap, "read", lambda *arguments: reads.append(None) or read(*arguments))
    latency.time_window(TIMED["DLinear"][label].on(TOY), Setup(tmp_path, tmp_path))
    assert len(reads) > latency._CALLS


def test_each_seed_is_a_realisation_of_galaxy(tmp_path, monkeypatch):
    monkeypatch.setitem(SOURCES, "Galaxy0.66", SOURCES["Galaxy0.66"]._replace(rows=90, channels=5))
    assert np.array_equal(load("Galaxy0.66", tmp_path, seed=2), galaxy_dataset.generate(0.66, 5, 90, seed=2))


def test_claims_are_judged_on_the_cells_that_have_every_variant_twice(tmp_path):
    results, cells = Results(tmp_path), [("ETTh1", 96), ("ETTm1", 96), ("Weather", 96)]

    def finish(cell, seed):
        for label, variant in VARIANTS["DLinear"].items():
            results[variant.on(*cell, seed)] = {"test_mse": 0.9 if label == "PCR-K4" else 1.0}
        return judged_cells(results, "DLinear", cells)

    assert [finish(cells[0], 0), finish(cells[1], 0), finish(cells[1], 1)] == [
        cells[:1],
        cells[:2],
        cells[1:2],
    ]
    claim = next(backbone_claims("DLinear", cells[1:2]))
    assert (claim.paper, judge(claim, results).ratio) == pytest.approx((0.9614, 0.9))
    assert len(set(PCR.grid)) == 3 * 13 * 11 * 2 * 3
