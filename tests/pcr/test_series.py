"""A univariate backbone, whose rows the caller names."""

import numpy as np
import pytest
import torch

from dpr import PCR
from dpr.pcr import ROUTINGS, UncorrectedWarning
from tests.hosts import zoo
from tests.pcr.problems import planted, silent_backbone

NAMES = list("abcdef")


def as_rows(batches, shuffle=True, names=NAMES):
    """The same windows, a series at a time or in any order."""
    x, y = (torch.cat(parts).permute(2, 0, 1).flatten(0, 1) for parts in zip(*batches, strict=True))
    series = np.repeat(names, len(x) // len(names))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    parts = (order if shuffle else order.sort().values).split(250)
    return [(x[rows, :, None], y[rows], series[rows.numpy()]) for rows in parts]


def by_row(shuffle=True, fit=(), **options):
    pcr = PCR(silent_backbone(), **{"experts": 3, "rank": 2} | options)
    pcr.fit(as_rows(planted(), shuffle), as_rows(planted(seed=1), shuffle), rounds=2, **dict(fit))
    return pcr


def mse(pcr, batches):
    return torch.cat([pcr(x, series=series)[..., 0] - y for x, y, series in batches]).square().mean().item()


@pytest.mark.parametrize("shuffle", [False, True])
def test_named_rows_give_the_fit_that_whole_windows_give(shuffle):
    pcr, whole = by_row(shuffle), PCR(silent_backbone(), experts=3, rank=2)
    assert sorted(pcr.channels) == NAMES
    order = [NAMES.index(name) for name in pcr.channels]  # on which the fit's random start depends
    batches = ([(x[..., order], y[..., order]) for x, y in planted(seed=seed)] for seed in (0, 1))
    whole.fit(*batches, channels=pcr.channels, rounds=2)
    x = planted(seed=2)[0][0]
    rows = pcr(x.mT.flatten(0, 1)[..., None], series=NAMES * len(x))
    torch.testing.assert_close(rows.view(len(x), 6, -1).mT, whole.select(NAMES)(x), atol=0.003, rtol=0)
    if not shuffle:  # each series is halved in time, though the batches hold one series after another
        assert pcr.report["held_out_mse"] == pytest.approx(whole.report["held_out_mse"], rel=0.02)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_report_is_true_for_every_routing(routing):
    pcr = by_row(routing=routing, fit={"channels": [*NAMES, "unseen"], "joint": True, "epochs": 1})
    assert mse(pcr, as_rows(planted(seed=1))) == pytest.approx(pcr.report["validation_mse"], rel=1e-3)
    assert pcr.report["validation_mse"] < pcr.report["frozen_validation_mse"]
    assert pcr.weights.isfinite().all()


def test_every_way_to_name_rows_agrees():
    batches = [(x, y, torch.from_numpy(ids)) for x, y, ids in as_rows(planted(), names=range(1001, 1007))]
    pcr, x = PCR(silent_backbone(), experts=2, rank=2), batches[0][0][:2]
    pcr.fit(batches, batches, rounds=1)
    expected = pcr(x, series=["1002", "1002"])
    for series in ("1002", 1002, [1002], torch.tensor([1002, 1002]), list(torch.tensor([1002, 1002]))):
        assert torch.equal(pcr(x, series=series), expected)
        assert torch.equal(pcr.for_series(series)(x), expected)
    assert torch.equal(pcr.select([1002])(x), expected)
    assert not torch.allclose(pcr(x, series=1001), expected)


def test_an_unknown_series_gets_the_backbones_forecast_and_the_rest_are_corrected():
    pcr, x = by_row(), torch.ones(3, 12, 1)
    with pytest.warns(UncorrectedWarning, match="not seen series 'z'.*add_channels") as caught:
        forecast = pcr(x, series=["z", "b", "z"])
    assert [warning.filename for warning in caught] == [__file__]
    assert forecast.any(1)[:, 0].tolist() == [False, True, False]
    with pytest.warns(UncorrectedWarning, match="not seen series 'z'"):
        assert torch.equal(pcr.for_series(["z", "b", "z"])(x), forecast)
    with pytest.warns(UncorrectedWarning, match="past the end"):
        assert torch.equal(pcr(x, series_index=torch.tensor([-1, pcr.channels.index("b"), 6])), forecast)
    with pytest.raises(TypeError, match="tensor of integers"):
        pcr(x, series_index=torch.ones(3, dtype=torch.bool))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_model_takes_names_and_leaves_an_unknown_series_uncorrected(dynamic):
    torch.compiler.reset()
    pcr, x = by_row(), torch.ones(2, 12, 1)
    compiled = torch.compile(pcr, backend="eager", fullgraph=zoo.TRACES_COPIES, dynamic=dynamic)
    expected = pcr(x, series_index=torch.tensor([-1, pcr.channels.index("b")]))
    torch.testing.assert_close(compiled(x, series=["z", "b"]), expected)
    view = torch.compile(
        pcr.for_series(["b", "b"]), backend="eager", fullgraph=zoo.TRACES_COPIES, dynamic=dynamic
    )
    torch.testing.assert_close(view(x), pcr(x, series="b"))


def test_channels_may_be_given_as_a_tensor():
    batches = as_rows(planted(), names=range(6))
    pcr = PCR(silent_backbone())
    pcr.fit(batches, batches, channels=torch.arange(6), rounds=1)
    assert pcr.select(torch.tensor([4, 2])).channels == ("4", "2")


CHANGES = {
    "load": lambda pcr: pcr.load_state_dict(pcr.select(NAMES[::-1]).state_dict()),
    "add": lambda pcr: pcr.add_channels(as_rows(planted(channels=1, seed=3), names=["x"]), ["x"]),
    "fit": lambda pcr: pcr.fit(as_rows(planted()), as_rows(planted(seed=1)), channels=NAMES[::-1], rounds=1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_view_keeps_its_series_when_its_own_or_the_originals_channels_change(change):
    pcr, x = by_row(shuffle=False), torch.ones(2, 12, 1)
    view, changed_view = pcr.for_series(["a", "b"]), pcr.for_series(["a", "b"])
    expected, report = view(x), pcr.report

    CHANGES[change](changed_view)
    assert torch.equal(changed_view(x), changed_view(x, series=["a", "b"]))
    assert torch.equal(pcr(x, series=["a", "b"]), expected)
    assert pcr.report == report

    CHANGES[change](pcr)
    assert torch.equal(view(x), expected)
    assert view.report == report


def test_it_exports_with_the_series_as_an_input():
    class Serve(torch.nn.Sequential):
        def forward(self, x, index):
            return self[0](x, series_index=index)

    pcr, x, batch = by_row(shuffle=False), as_rows(planted())[0][0], {0: torch.export.Dim("batch")}
    program = torch.export.export(Serve(pcr), (x[:2], torch.tensor([0, 1])), dynamic_shapes=(batch, batch))
    forecast = program.module()(x[:4], torch.tensor([5, 2, 0, 99]))
    torch.testing.assert_close(forecast[:3], pcr(x[:3], series=["f", "c", "a"]))
    assert not forecast[3].any()


def test_a_new_series_gets_weights():
    pcr, newcomers = by_row(), as_rows(planted(channels=2, seed=3), names=["x", "y"])
    assert mse(pcr.add_channels(newcomers, ["y", "x"]), newcomers) < 0.02


@pytest.mark.parametrize(
    ("series", "cause"),
    [
        (None, "say which one each row is"),
        (NAMES, "4 rows, but 6 series"),
    ],
)
def test_a_call_that_does_not_name_its_rows_is_refused(series, cause):
    with pytest.raises(ValueError, match=cause):
        by_row()(torch.zeros(4, 12, 1), series=series)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"validation": as_rows(planted(), names=list("abcdez"))}, "series 'z', which is not a channel"),
        ({"validation": [batch[:2] for batch in as_rows(planted())]}, "every batch or none"),
        ({"training": [batch[:2] for batch in as_rows(planted())]}, r"should be \(inputs, targets\), as"),
        ({"training": [(x, y, "a") for x, y in planted()]}, "forecasts one channel, but this one has 6"),
        ({"training": [(x, y, s[:3]) for x, y, s in as_rows(planted())]}, "250 rows, but 3 series"),
    ],
)
def test_bad_names_in_a_fit_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        PCR(silent_backbone()).fit(
            **{"training": as_rows(planted()), "validation": as_rows(planted())} | change
        )
