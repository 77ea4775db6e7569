"""Small random models of the pretrained families, and their libraries' own ways to run and save them."""

import copy
import inspect
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from dpr import PCR
from dpr.pcr import UncorrectedWarning
from tests.hosts import zoo
from tests.hosts.conftest import unreported_warnings  # noqa: F401  (it also puts the hosts on the path)
from tests.hosts.zoo import C, H, L

CHRONOS = ["chronos-Bolt", "chronos-2"]
MIXERS = ["tsfm-TinyTimeMixer", "tsfm-Decomposed", "transformers-PatchTSMixer"]
SERIES = ["up", "down"] * 32
SIGNS = torch.tensor([1.0, -1.0]).repeat(32)[:, None]


def build(host, **options):
    return zoo.build(host, **options).model.eval().requires_grad_(False)


def median(output):
    return output.quantile_preds[:, output.quantile_preds.shape[1] // 2]


def corrected_chronos(model):
    """Fitted to lift one series by a deviation, and lower the other. Some contexts have gaps."""
    batches = []
    for _ in range(4):  # more rows than features, or the correction would magnify rounding
        context = torch.randn(64, L) * (1 + torch.rand(64, 1))
        targets = median(model(context)) + SIGNS * context.std(1, keepdim=True)
        context[0, :9], context[1, 5] = torch.nan, torch.nan
        batches.append((context, targets, SERIES))
    pcr = PCR(model, experts=2)
    pcr.fit(batches, batches[-1:], rounds=1)
    return pcr, context, targets


def corrected_mixer(model, channels=C):
    x = torch.randn(32, L, C) * (1 + torch.rand(32, 1, C))
    frozen = model(x)
    scale = x.std(1, correction=0, keepdim=True)[..., model.config.prediction_channel_indices or slice(None)]
    targets = frozen.prediction_outputs + scale * (1 + torch.arange(channels))
    pcr = PCR(model, experts=2)
    pcr.fit([(x, targets)], [({"past_values": x}, targets)], rounds=1)
    return pcr, x, targets


def quantile_loss(quantiles, targets, levels):
    errors, levels = targets[:, None] - quantiles, torch.tensor(levels)[:, None]
    return torch.maximum(levels * errors, (levels - 1) * errors).mean()


@pytest.mark.parametrize("host", CHRONOS)
def test_chronos_keeps_its_output_and_every_quantile_moves_alike(host):
    model = build(host)
    pcr, context, targets = corrected_chronos(model)
    frozen, output = model(context=context), pcr(context=context, series=SERIES)
    assert type(output) is type(frozen)
    shift = output.quantile_preds - frozen.quantile_preds
    torch.testing.assert_close(shift, shift[:, :1].expand_as(shift), atol=1e-4, rtol=1e-4)
    error = (median(output) - targets).square().mean()
    assert error == pytest.approx(pcr.report["validation_mse"], rel=1e-3, abs=1e-6)
    assert pcr.report["validation_mse"] < 0.5 * pcr.report["frozen_validation_mse"]
    torch.testing.assert_close(
        median(pcr(100 * context + 7, series=SERIES)), 100 * median(output) + 7, atol=0.05, rtol=1e-3
    )
    with pytest.warns(UncorrectedWarning, match="shorter"):
        assert pcr(torch.full((1, L), torch.nan), series="up").quantile_preds.isfinite().all()


def test_the_strength_stops_where_the_quantile_loss_is_least():
    model, context = build("chronos-Bolt"), torch.randn(1, L).repeat(200, 1)
    frozen, levels = model(context), model.chronos_config.quantiles
    spread = frozen.quantile_preds.std(1).mean()
    # Rare spikes pull the mean far from the median.
    targets = median(frozen) + spread * (0.3 + 50 * (torch.arange(200)[:, None] % 10 == 0))
    pcr = PCR(model, experts=1)
    pcr.fit([(context, targets.mean(0).expand_as(targets))], [(context, targets)], rounds=1)

    def loss(alpha):
        pcr.correction.alpha.fill_(alpha)
        return quantile_loss(pcr(context).quantile_preds, targets, levels)

    alpha = pcr.alpha
    assert 0 < alpha < 0.5
    assert loss(alpha) <= min(loss(0), loss(alpha - 0.05), loss(alpha + 0.05))


def test_rare_spikes_in_training_do_not_decide_the_correction_of_quantiles():
    model, context = build("chronos-Bolt"), torch.randn(1, L).repeat(200, 1)
    targets, spikes = median(model(context)) + 1, 1000 * (torch.arange(200)[:, None] % 50 == 0)
    pcr = PCR(model, experts=1)
    pcr.fit([(context, targets + spikes)], [(context, targets)], rounds=1)
    assert pcr.alpha > 0.9  # least squares would learn a shift of 21


def test_a_correction_of_chronos_can_repeat_the_last_inputs():
    """Noise is more than the head's few features can hold."""
    model, (training, validation) = build("chronos-Bolt"), torch.randn(2, 300, L)
    pcr = PCR(model, routing="global")
    pcr.fit([(training, training[:, -H:])], [(validation, validation[:, -H:])], rounds=1)
    pcr.correction.alpha.fill_(1)  # which a random model's quantiles do not allow
    assert (median(pcr(validation)) - validation[:, -H:]).square().mean() < 0.1


def test_chronos_takes_a_shorter_horizon_and_refuses_a_joint_fit():
    model, context = build("chronos-Bolt"), torch.randn(64, L)
    pcr, batches = PCR(model, experts=1), [(context, median(model(context))[:, :3] + 1)]
    pcr.fit(batches, batches, rounds=1)
    shift = median(pcr(context)) - median(model(context))
    assert shift[:, :3].mean() > 0.5
    assert shift[:, 3:].abs().max() < 1e-3
    with pytest.raises(ValueError, match="spoil this model's quantiles"):
        pcr.fit(batches, batches, rounds=1, joint=True)


@pytest.mark.filterwarnings("ignore:We recommend keeping prediction length")
def test_chronos_bolts_pipeline_is_corrected_past_the_models_horizon():
    pcr, context, _ = corrected_chronos(build("chronos-Bolt"))
    pipeline = zoo.library("chronos").ChronosBoltPipeline
    horizon, contexts = pcr.chronos_config.prediction_length, [context[2], context[3, 3:]]
    both = pipeline(pcr.for_series(["up", "down"])).predict(contexts, horizon + 5)
    context[3, :3] = torch.nan
    torch.testing.assert_close(both[..., :horizon], pcr(context[2:4], series=["up", "down"]).quantile_preds)
    for row, name in enumerate(["up", "down"]):
        padded = nn.functional.pad(contexts[row], (L - len(contexts[row]), 0), value=torch.nan)
        alone = pipeline(pcr.for_series(name)).predict(padded, horizon + 5)
        torch.testing.assert_close(both[row], alone[0], atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="for_series"):
        pipeline(pcr).predict(contexts)


def test_chronos_2s_pipeline_is_corrected_at_the_fitted_horizon():
    pcr, context, targets = corrected_chronos(build("chronos-2"))
    pipeline, horizon = (
        zoo.library("chronos").Chronos2Pipeline(pcr.for_series(["up", "down"])),
        targets.shape[1],
    )
    predict = partial(pipeline.predict, list(context[2:4]), unrolled_quantiles=[0.5])
    expected = pcr(context[2:4], series=["up", "down"]).quantile_preds
    torch.testing.assert_close(torch.cat(predict(horizon)), expected)
    with pytest.warns(UncorrectedWarning, match=f"fitted for {horizon}"):
        longer = predict(horizon + 1)
    pipeline.model = pcr.backbone
    assert torch.equal(torch.cat(longer), torch.cat(predict(horizon + 1)))


@pytest.mark.parametrize("host", MIXERS)
@pytest.mark.parametrize("chosen", [None, [1, 3]])
def test_a_mixer_keeps_its_output(host, chosen):
    model = build(host, prediction_channel_indices=chosen)
    pcr, x, targets = corrected_mixer(model, len(chosen or range(C)))
    output = pcr(past_values=x)
    assert type(output) is type(model(x))
    error = (output.prediction_outputs - targets).square().mean()
    assert error == pytest.approx(pcr.report["validation_mse"], rel=1e-3)
    assert error < 0.5 * pcr.report["frozen_validation_mse"]
    assert pcr.report["by_position"] == bool(chosen)


def test_ttms_quantiles_move_with_its_forecast():
    model = build("tsfm-TinyTimeMixer", multi_quantile_head=True)
    pcr, x, _ = corrected_mixer(model)
    frozen, output = model(x), pcr(x)
    shift = (output.prediction_outputs - frozen.prediction_outputs)[:, None]
    assert shift.mean() > 1
    torch.testing.assert_close(output.quantile_outputs, frozen.quantile_outputs + shift)


def test_a_users_module_around_chronos_takes_gaps():
    class Channels(nn.Module):
        def __init__(self):
            super().__init__()
            self.bolt = build("chronos-Bolt")

        def forward(self, x):
            return median(self.bolt(x.mT.flatten(0, 1))).unflatten(0, (len(x), -1)).mT

    model, x = Channels(), torch.randn(32, L, 2)
    x[0, :9] = torch.nan
    pcr, batches = PCR(model, head="bolt.output_patch_embedding", layout="(B C) L d"), [(x, model(x) + 1)]
    pcr.fit(batches, batches, rounds=1)
    assert (pcr(x) - model(x)).mean() > 0.5


def test_a_model_with_lora_is_corrected(tmp_path):
    peft = zoo.library("peft")
    config = peft.LoraConfig(r=2, target_modules=["fc1"], init_lora_weights=False)
    model = peft.get_peft_model(build("transformers-PatchTSMixer"), config).eval().requires_grad_(False)
    pcr, x, targets = corrected_mixer(model)
    assert (pcr(x).prediction_outputs - targets).square().mean() < 0.5 * pcr.report["frozen_validation_mse"]
    with pytest.raises(ValueError, match="save_correction"):
        pcr.save_pretrained(tmp_path)


@pytest.mark.parametrize("host", CHRONOS + MIXERS)
def test_save_pretrained_keeps_the_correction_and_the_plain_loader_refuses(host, tmp_path):
    model = build(host)
    pcr, x, _ = corrected_chronos(model) if host in CHRONOS else corrected_mixer(model)
    options = {"series": SERIES} if host in CHRONOS else {}
    pcr.save_pretrained(tmp_path)
    loaded = PCR.from_pretrained(type(model), tmp_path, use_kernels=False)
    torch.testing.assert_close(loaded(x, **options)[0], pcr(x, **options)[0])
    with pytest.raises((ValueError, OSError), match=r"PCR\.from_pretrained"):
        type(model).from_pretrained(tmp_path, use_kernels=False)


def test_a_correction_is_not_loaded_under_another_lora_adapter(tmp_path):
    peft, path = zoo.library("peft"), tmp_path / "pcr.safetensors"
    config = partial(peft.LoraConfig, r=2, target_modules=["fc1"], init_lora_weights=False)
    model = peft.get_peft_model(build("transformers-PatchTSMixer"), config())
    model.add_adapter("other", config())
    with torch.no_grad():
        corrected_mixer(model.eval())[0].save_correction(path)
    assert PCR.load_correction(model, path).alpha > 0
    with model.disable_adapter(), pytest.raises(ValueError, match="another active peft adapter"):
        PCR.load_correction(model, path)
    model.set_adapter("other")
    with pytest.raises(ValueError, match="another active peft adapter"):
        PCR.load_correction(model, path)


def test_a_trainer_finds_the_backbones_inputs(tmp_path):
    model, transformers = build("tsfm-TinyTimeMixer"), zoo.library("transformers")
    pcr, x, _ = corrected_mixer(model)
    own, shown = (list(inspect.signature(each.forward).parameters) for each in (model, pcr))
    assert shown == [*own, "series", "series_index"]
    options = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True)
    result = transformers.Trainer(pcr, options).predict([{"past_values": row, "spare": 0} for row in x[:3]])
    np.testing.assert_allclose(result.predictions[0], pcr(x[:3]).prediction_outputs, atol=1e-5)


def test_ttms_pipeline_forecasts_with_the_correction():
    pcr, x, _ = corrected_mixer(build("tsfm-TinyTimeMixer"))
    names = [f"column {index}" for index in range(C)]
    table = pd.DataFrame(x[0].numpy(), columns=names).assign(time=pd.date_range("2024", periods=L, freq="h"))
    pipeline = zoo.library("tsfm_public").TimeSeriesForecastingPipeline(
        pcr, timestamp_column="time", id_columns=[], target_columns=names, freq="h", device="cpu"
    )
    forecast = pipeline(table).iloc[-1]
    found = np.stack([forecast[f"{name}_prediction"] for name in names], 1)
    np.testing.assert_allclose(found, pcr(x[:1]).prediction_outputs[0], atol=1e-4)


def test_a_model_that_is_trained_for_a_quantile_is_refused():
    losses = zoo.library("neuralforecast.losses.pytorch")
    for loss in (losses.QuantileLoss(q=0.9), losses.IQLoss(), losses.HuberQLoss(q=0.1)):
        with pytest.raises(ValueError, match=f"its loss is {type(loss).__name__}"):
            PCR(build("neuralforecast-DLinear", loss=loss))
    unknown = zoo.library("neuralforecast.models").MLP(H, L, hidden_size=4, loss=losses.QuantileLoss(q=0.9))
    with pytest.raises(ValueError, match="its loss is QuantileLoss"):
        PCR(unknown, head="out")
    with pytest.raises(ValueError, match="its loss is pinball"):
        PCR(build("tsfm-TinyTimeMixer", loss="pinball", quantile=0.9))
    PCR(build("neuralforecast-DLinear", loss=losses.HuberLoss()))


def test_a_corrected_model_is_not_taken_for_the_original():
    with pytest.raises(TypeError, match="already a PCR"):
        PCR(PCR(build("chronos-Bolt")))


def test_neuralforecast_predicts_with_the_correction(tmp_path):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    # Without decays, neuralforecast gives StepLR a float, which torch 2.16 refuses.
    brief = {"max_steps": 1, "val_check_steps": 1, "num_lr_decays": 1}
    model = zoo.build("neuralforecast-DLinear", **brief, **quiet).model
    values = np.random.default_rng(0).normal(size=(2, 80)).astype("float32")
    frame = pd.DataFrame(
        {"unique_id": np.repeat(["down", "up"], 80), "ds": [*range(80)] * 2, "y": values.ravel()}
    )
    forecaster = zoo.library("neuralforecast").NeuralForecast([model], freq=1)
    forecaster.fit(frame)
    frozen, model, x = forecaster.predict(), forecaster.models[0], torch.randn(64, L, 1)
    with torch.no_grad():
        targets = model({"insample_y": x}) + SIGNS[..., None] * x[:, -1:]
    pcr, batches = PCR(model, experts=2), [(({"insample_y": x},), targets, SERIES)]
    pcr.fit(batches, batches, rounds=1)

    forecaster.models[0] = pcr.for_series(["down", "up"])
    shift = (forecaster.predict()["DLinear"] - frozen["DLinear"]).to_numpy().reshape(2, H)
    last = {"insample_y": torch.from_numpy(values[:, -L:, None])}
    expected = (pcr(last, series=["down", "up"]) - model(last)).detach()[..., 0]
    np.testing.assert_allclose(shift, expected, atol=1e-5)
    assert expected.abs().min() > 1
    assert copy.deepcopy(forecaster).predict().equals(forecaster.predict())
    with pytest.raises(ValueError, match="save_correction"):
        pcr.save(tmp_path / "model")
    with pytest.raises(ValueError, match="call them on the original model"):
        forecaster.cross_validation(frame)


def test_a_method_of_any_other_backbone_is_not_lent():
    """It might forecast without calling the model, and so without the correction."""
    pcr = PCR(zoo.build("built_in-DLinear").model)
    assert hasattr(pcr.backbone, "head")
    assert not hasattr(pcr, "head")
