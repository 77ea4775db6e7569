"""A row that is unlike those of validation gets the backbone's own forecast, and one warning."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from dpr import PCR
from dpr.pcr import UncorrectedWarning
from dpr.pcr.coverage import CONTEXT_TOLERANCE
from tests.hosts import zoo
from tests.hosts.conftest import unreported_warnings  # noqa: F401  (it also puts the hosts on the path)
from tests.hosts.zoo import H, L
from tests.pcr.problems import planted
from tests.pcr.test_pretrained import CHRONOS, build, corrected_mixer, median

pytestmark = pytest.mark.filterwarnings("error::dpr.pcr.UncorrectedWarning")

STEPS = 12  # of context in the fit
SHIFTS = {"up": 1.0, "down": -1.0, "high": 2.0}


def fit(host, **inputs):
    """Each series is to be moved by its own number of deviations."""
    model, context = build(host), torch.randn(96, STEPS)
    shifts = torch.tensor([*SHIFTS.values()] * 32)[:, None] * context.std(1, keepdim=True)
    inputs["context"] = context
    pcr, batches = PCR(model, experts=3), [(inputs, median(model(**inputs)) + shifts, [*SHIFTS] * 32)]
    pcr.fit(batches, batches, rounds=1)
    return pcr


def corrected_rows(pcr, *args, series="up", **kwargs):
    own, frozen = pcr(*args, series=series, **kwargs), pcr.backbone(*args, **kwargs)
    return (own.quantile_preds != frozen.quantile_preds).flatten(1).any(1).tolist()


def padded(*lengths):
    return torch.randn(len(lengths), L).where(
        torch.arange(L, 0, -1) <= torch.tensor(lengths)[:, None], torch.nan
    )


@pytest.mark.parametrize("host", CHRONOS)
def test_only_contexts_near_the_validated_length_are_corrected(host, tmp_path):
    fit(host).save_correction(tmp_path / "pcr.safetensors")
    pcr = PCR.load_correction(build(host), tmp_path / "pcr.safetensors")
    assert pcr.report["series"]["up"]["context"] == [STEPS, STEPS]
    longest = int(STEPS * CONTEXT_TOLERANCE)
    with pytest.warns(UncorrectedWarning, match=f"validation \\({STEPS} steps\\); fit on") as caught:
        rows = corrected_rows(pcr, padded(STEPS, longest, longest + 1, 4))
    assert (rows, len(caught)) == ([True, True, False, False], 1)
    assert corrected_rows(pcr, torch.randn(1, L), padded(STEPS).isfinite()) == [True]  # padding by a mask


def test_each_series_has_its_own_context_lengths():
    pcr, context = fit("chronos-Bolt"), torch.randn(48, L)
    pcr.add_channels([(context, median(pcr.backbone(context)) + 1, "long")], ["long"])
    with pytest.warns(UncorrectedWarning, match="longer or shorter"):
        rows = corrected_rows(pcr, padded(L, STEPS, L, STEPS), series=["long", "long", "up", "up"])
    assert rows == [True, False, False, True]
    assert corrected_rows(pcr, torch.randn(1, 5 * L), series="long") == [True]  # the model reads only L


@pytest.mark.parametrize("padding", [0, H - 2], ids=["short", "missing"])
def test_steps_without_a_validation_target_are_not_corrected(padding):
    model, context = build("chronos-Bolt"), torch.randn(96, STEPS)
    pcr, targets = PCR(model, experts=1), median(model(context)) + 1
    early = nn.functional.pad(targets[:, :2], (0, padding), value=torch.nan)
    pcr.fit([(context, targets)], [(context, early)], rounds=1)
    shift = median(pcr(context)) - median(model(context))
    assert shift[:, :2].mean() > 0.5
    assert not shift[:, 2:].any()


def test_a_new_series_whose_targets_are_shorter_than_the_fits_is_not_corrected():
    model, context = build("chronos-Bolt"), torch.randn(96, STEPS)
    pcr, targets = PCR(model, experts=1), median(model(context)) + 1
    pcr.fit([(context, targets, "old")], [(context, targets, "old")], rounds=1)
    pcr.add_channels([(context, targets, "whole")], ["whole"])
    with pytest.warns(UncorrectedWarning, match="targets as long as the fit's"):
        pcr.add_channels([(context, targets[:, :2], "short")], ["short"])
    assert (pcr.strengths > 0).tolist() == [True, True, False]


def test_a_row_can_be_left_out_though_the_fit_named_no_series():
    model, context = build("chronos-Bolt"), torch.randn(96, STEPS)
    pcr, batches = PCR(model, experts=1), [(context, median(model(context)) + 1)]
    pcr.fit(batches, batches, rounds=1)
    shift = median(pcr(context[:2], series_index=torch.tensor([-1, 0]))) - median(model(context[:2]))
    assert shift.any(1).tolist() == [False, True]
    pipeline = pcr.for_pipeline(zoo.library("chronos").ChronosBoltPipeline(model))
    table = frame(["any", "other"], context[:2])
    torch.testing.assert_close(forecast(pipeline, table), median(pcr(context[:2]))[:, :4])
    pcr.add_channels(batches, ["second"])
    with pytest.raises(ValueError, match="`select` one"):
        forecast(pipeline, table)


def test_a_compiled_model_leaves_the_same_rows_uncorrected():
    pcr, context = fit("chronos-Bolt"), padded(STEPS, L)
    compiled = torch.compile(pcr, backend="eager", fullgraph=zoo.TRACES_COPIES)
    with pytest.warns(UncorrectedWarning):
        expected = pcr(context, series="up").quantile_preds
    torch.testing.assert_close(compiled(context, series_index=torch.tensor([0, 0])).quantile_preds, expected)


def test_a_mixer_is_not_corrected_on_a_window_that_is_mostly_padding():
    pcr, x, _ = corrected_mixer(build("tsfm-TinyTimeMixer"))
    with pytest.warns(UncorrectedWarning, match="longer or shorter"):
        assert torch.equal(pcr(x[:, -4:]).prediction_outputs, pcr.backbone(x[:, -4:]).prediction_outputs)


@pytest.mark.parametrize("layout", ["B C d", "B L d"])
def test_a_users_model_is_not_corrected_at_another_lookback(layout):
    class Pooled(nn.Sequential):
        def forward(self, x):
            return self[0](nn.functional.adaptive_avg_pool1d(x.mT, 12)).mT

    torch.manual_seed(0)
    pcr, x = PCR(Pooled(nn.Linear(12, 6)), head="0", layout=layout, routing="global"), torch.randn(2, 48, 6)
    assert pcr.fit(planted(), planted(seed=1), rounds=1)["alpha"] > 0
    with pytest.warns(UncorrectedWarning, match="contexts as long as"):
        assert torch.equal(pcr(x), pcr.backbone(x))


def test_groups_and_covariates_are_corrected_only_if_validation_had_them():
    context, groups, future = torch.randn(3, STEPS), torch.tensor([0, 0, 1]), torch.full((3, 4), torch.nan)
    alone, in_pairs = fit("chronos-2"), fit("chronos-2", group_ids=torch.arange(96) // 2)
    assert corrected_rows(alone, context, group_ids=torch.arange(3), future_covariates=future) == [True] * 3
    with pytest.warns(UncorrectedWarning, match="groups or covariates"):
        assert corrected_rows(alone, context, group_ids=groups) == [False, False, True]
    with pytest.warns(UncorrectedWarning, match="groups or covariates"):
        assert corrected_rows(in_pairs, context, group_ids=groups) == [True, True, False]
    future[1] = 0
    with pytest.warns(UncorrectedWarning, match="groups or covariates"):
        assert corrected_rows(in_pairs, context, group_ids=groups, future_covariates=future) == [False] * 3


def pipelines(host):
    pcr, chronos = fit(host), zoo.library("chronos")
    plain = (chronos.Chronos2Pipeline if host == "chronos-2" else chronos.ChronosBoltPipeline)(pcr.backbone)
    return pcr, plain, pcr.for_pipeline(plain)


def frame(names, context):
    """With the series' rows interleaved."""
    times = pd.date_range("2024", periods=context.shape[1], name="timestamp")
    wide = pd.DataFrame(context.T.numpy(), times, pd.Index(names, name="shop"))
    return wide.stack().rename("target").reset_index()


def forecast(pipeline, table, steps=4, **options):
    if "Chronos2" in type(pipeline).__name__:
        options["unrolled_quantiles"] = [0.5]  # the small model lacks some of the default ones
    result = pipeline.predict_df(table, id_column="shop", prediction_length=steps, **options)
    return torch.tensor(result["predictions"].to_numpy(np.float32)).view(-1, steps)


@pytest.mark.parametrize("host", CHRONOS)
@pytest.mark.parametrize("batch_size", [1, 2, 256])
def test_a_pipeline_reads_the_ids_in_any_order_and_at_any_batch_size(host, batch_size):
    pcr, plain, corrected = pipelines(host)
    names, context = ["high", "new", "up", "newer", "down"], torch.randn(5, STEPS)
    with pytest.warns(UncorrectedWarning, match="not seen series 'new', 'newer'") as caught:
        found = forecast(corrected, frame(names, context), batch_size=batch_size)
    assert len(caught) == 1
    expected = median(pcr(context, series_index=torch.tensor([2, -1, 0, -1, 1])))[:, :4]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert plain.model is pcr.backbone
    assert type(plain).REGISTRY[type(plain).__name__] is type(plain)  # from which Chronos loads the next one


@pytest.mark.parametrize("host", CHRONOS)
def test_a_copy_or_a_pickle_of_a_pipeline_gives_the_same_forecast(host):
    _, _, corrected = pipelines(host)
    table = frame(["high", "up"], torch.randn(2, STEPS))
    for again in (copy.copy(corrected), copy.deepcopy(corrected), pickle.loads(pickle.dumps(corrected))):
        assert torch.equal(forecast(again, table), forecast(corrected, table))


def test_the_warning_names_the_users_line():
    pcr, plain, corrected = pipelines("chronos-Bolt")
    context = torch.randn(1, L)
    for call in (
        lambda: pcr(context, series="up"),
        lambda: type(plain)(pcr.for_series("up")).predict_quantiles(context, quantile_levels=[0.5]),
        lambda: forecast(corrected, frame(["up"], context)),
    ):
        with pytest.warns(UncorrectedWarning) as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]


def test_mistakes_with_a_pipeline_name_their_cure():
    pcr, plain, corrected = pipelines("chronos-2")
    context = torch.randn(2, STEPS)
    with pytest.raises(TypeError, match=r"pass its `\.model`"):
        PCR(plain)
    with pytest.raises(TypeError, match="inputs are a ndarray, but should be a tensor"):
        pcr.fit([(context.numpy(), context)], [(context, context)])
    with pytest.raises(ValueError, match="call it on the original pipeline"):
        corrected.fit(list(context), prediction_length=4)
    with pytest.raises(ValueError, match="predict_df"):
        corrected.predict(list(context), 4, unrolled_quantiles=[0.5])


def test_a_pipeline_leaves_a_frame_with_covariates_uncorrected():
    _, plain, corrected = pipelines("chronos-2")
    table = frame(list(SHIFTS), torch.randn(3, STEPS))
    for given, options in (table.assign(price=1.0), {"batch_size": 3}), (table, {"cross_learning": True}):
        with pytest.warns(UncorrectedWarning, match="groups or covariates"):
            assert torch.equal(forecast(corrected, given, **options), forecast(plain, given, **options))


def test_a_pipeline_names_each_of_several_targets():
    model, context, names = build("chronos-2"), torch.randn(96, STEPS), ["a/target", "a/other"]
    inputs = {"context": context, "group_ids": torch.arange(96) // 2}
    batches = [(inputs, median(model(**inputs)) + torch.tensor([[1], [-1]] * 48), names * 48)]
    pcr, chronos = PCR(model), zoo.library("chronos")
    assert pcr.fit(batches, batches, rounds=1)["alpha"] > 0
    table = frame(["a"], context[:1]).assign(other=context[1].numpy())
    found = forecast(pcr.for_pipeline(chronos.Chronos2Pipeline(model)), table, target=["other", "target"])
    expected = median(pcr(context[:2], group_ids=torch.tensor([0, 0]), series=names))
    torch.testing.assert_close(found.flip(0), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(TypeError, match="a PCR of its model"):
        pcr.for_pipeline(chronos.ChronosBoltPipeline(build("chronos-Bolt")))


@pytest.mark.filterwarnings("ignore:We recommend keeping prediction length")
def test_a_pipeline_corrects_only_the_models_own_horizon():
    pcr, _, corrected = pipelines("chronos-Bolt")
    context = torch.randn(3, STEPS)
    with pytest.warns(UncorrectedWarning, match="past the model's own horizon"):
        found = forecast(corrected, frame(list(SHIFTS), context), H + 2, batch_size=2)
    torch.testing.assert_close(found[:, :H], median(pcr(context, series=list(SHIFTS))), atol=1e-4, rtol=1e-4)
