"""The adapter and the tap on the real libraries. One file, so that one worker imports them."""

import copy
import io
import os
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from dpr import attach_dpr, detach_dpr
from dpr.adapter import load_lightning, load_neuralforecast, load_pretrained
from dpr.hosts.registry import HOSTS
from dpr.hosts.tap import Tap
from tests.hosts import zoo
from tests.hosts.zoo import LINEAR, PLACES, B, C, D, H, L, build, by_hand, library, randomise

AUTOREGRESSIVE = ["transformers-Informer", "transformers-TimeSeriesTransformer"]
CHRONOS = ["chronos-Bolt", "chronos-2"]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
BRIEF = QUIET | {"max_steps": 2, "val_check_steps": 2, "windows_batch_size": 4, "learning_rate": 0.1}
SINE = pd.DataFrame({"unique_id": 0, "ds": range(80), "y": np.sin(np.arange(80.0))})
VARIANTS = [
    ("tslib-Informer", {"task_name": "short_term_forecast"}),
    ("tslib-TimeMixer", {"channel_independence": 0, "use_norm": 0}),
    ("basicts-PatchTST", {"decomp": True, "use_revin": False}),
    ("neuralforecast-iTransformer", {"use_norm": False}),
    ("neuralforecast-PatchTST", {"revin": False}),
    ("neuralforecast-SOFTS", {"use_norm": False}),
    ("neuralforecast-TimeMixer", {"channel_independence": 0}),
    ("transformers-PatchTST", {"scaling": "mean", "pooling_type": None}),
    ("tsfm-TinyTimeMixer", {"use_decoder": False, "d_model": D}),
]


def each(cases):
    return pytest.mark.parametrize(("host", "options"), cases, ids=["-".join([h, *o]) for h, o in cases])


ADAPTED = [(host, {}) for host in PLACES] + VARIANTS


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)


def test_every_row_of_the_table_is_tested():
    assert len(HOSTS) == len(PLACES) + len(LINEAR)


@each(ADAPTED)
def test_attaching_changes_no_bit(host, options):
    case = build(host, **options)
    plain = copy.deepcopy(case.model)
    attach_dpr(case.model)
    for training in (True, False):
        assert torch.equal(case(case.model.train(training)), case(plain.train(training)))
    with torch.no_grad():
        assert torch.equal(case(), case(plain))
    if "TimesNet" not in host:  # whose FFT takes no bf16 on a CPU
        with torch.autocast("cpu"):
            assert torch.equal(case(), case(plain))


@each(ADAPTED)
def test_matches_the_reference_applied_by_hand(host, options):
    case, (heads, apply, kernel_sizes) = build(host, **options), PLACES[host]
    plain = copy.deepcopy(case.model.eval())
    before, layer = case(plain), randomise(attach_dpr(case.model))
    assert (layer.d_model, layer.kernel_sizes) == (D, kernel_sizes)
    for head in heads:
        plain.get_submodule(head).register_forward_pre_hook(lambda _, x: apply(by_hand(layer), x[0]))
    after = case()
    torch.testing.assert_close(after, case(plain), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(after, before, atol=1e-4)

    assert set(case.model.state_dict()) == {*plain.state_dict(), *layer.state_dict(prefix="dpr.")}
    file = io.BytesIO()
    with torch.no_grad():
        case()  # some hosts keep a statistic, which cannot be copied while it has a gradient
    torch.save(case.model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    detach_dpr(case.model)
    assert torch.equal(case(), before)
    assert torch.equal(case(loaded), after)


@pytest.mark.parametrize("host", PLACES)
def test_the_adapter_alone_learns(host):
    case = build(host)
    teacher = copy.deepcopy(case.model.eval().requires_grad_(False))
    randomise(attach_dpr(teacher))
    target, layer = case(teacher).detach(), attach_dpr(case.model)
    optimiser, losses = torch.optim.Adam(layer.parameters(), 0.05), []
    for _ in range(5):
        optimiser.zero_grad()
        loss = (case() - target).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.99 * losses[0]
    assert [name for name, p in layer.named_parameters() if not p.grad.any()] == []


@pytest.mark.parametrize("host", ["basicts-PatchTST", "neuralforecast-PatchTST", "transformers-PatchTST"])
def test_compiles_to_one_graph(host):
    case = build(host)
    randomise(attach_dpr(case.model.eval()))
    torch.testing.assert_close(case(torch.compile(case.model, fullgraph=True, backend="eager")), case())


@pytest.mark.parametrize("host", LINEAR)
def test_dlinear_takes_no_adapter_and_its_features_are_its_window(host):
    model, args, _ = build(host)
    with pytest.raises(ValueError, match="DLinear has no hidden state"):
        attach_dpr(model)
    reading, window = Tap(model).read(model, *args), args[0]["insample_y"] if "neural" in host else args[0]
    assert torch.equal(reading.features, window.mT)
    assert reading.scale is None


@each([case for case in ADAPTED if case[0] not in AUTOREGRESSIVE + CHRONOS])
def test_the_tap_reads_the_forecast_and_the_real_scale(host, options):
    case = build(host, **options)
    model, args, kwargs = case
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if name.endswith(("affine_weight", "revin.weight")):
            parameter.uniform_(0.5, 2)
    tap = pickle.loads(pickle.dumps(Tap(model)))
    torch.manual_seed(1)
    forecast, features, scale, _ = tap.read(model, *args, **kwargs)
    assert torch.equal(forecast, case())
    assert features.shape[:2] == (B, forecast.shape[2])
    assert features.dim() == 3

    # Whatever the host does after its head, adding to the head's output moves the forecast by the scale.
    head = model.get_submodule(PLACES[host][0][0])
    head.register_forward_hook(lambda _, __, y: y + 8)
    moved = (case() - forecast)[:, -H:].mean(1)
    per_unit = moved if scale is None else moved / scale
    gain = {"TimeMixer": 2, "WPMixer": 0.5**0.5}.get(host.split("-")[1], 1)  # two scales; a wavelet
    torch.testing.assert_close(per_unit, torch.full_like(per_unit, 8 * gain), atol=0, rtol=1e-4)


@pytest.mark.parametrize(
    ("host", "count"),
    [
        ("built_in-PatchTST", 4 * D),
        ("tslib-Crossformer", 2 * 3 * D),
        ("tslib-PatchTST", 4 * D),
        ("basicts-Crossformer", 2 * 3 * D),
        ("basicts-iTransformer", D),
        ("basicts-TimeMixer", H * D),
        ("basicts-TimesNet", L + H),
        ("transformers-PatchTST", 7 * D),
    ],
)
def test_a_channels_forecast_is_linear_in_its_features(host, count):
    model, args, kwargs = build(host)
    model, tap = model.eval().double(), Tap(model)
    repeats = count // (B * C) + 3
    inputs = [torch.randn(B * repeats, *x.shape[1:]).double() for x in (*args, *kwargs.values())]
    with torch.no_grad():
        forecast, features, scale, _ = tap.read(model, *inputs)
    assert features.shape == (B * repeats, C, count)
    if scale is not None:
        forecast = (forecast - inputs[0].mean(1, keepdim=True)) / scale[:, None]
    rows = torch.cat([features.flatten(0, 1), torch.ones(B * repeats * C, 1)], 1)
    wanted = forecast.mT.flatten(0, 1)
    torch.testing.assert_close(rows @ (rows.pinverse(1e-10) @ wanted), wanted, atol=1e-5, rtol=0)


def test_the_tap_refuses_distributions():
    quantiles = library("neuralforecast.losses.pytorch").MQLoss()
    for case in (
        build("transformers-Informer"),
        build("transformers-PatchTST", loss="nll"),
        build("neuralforecast-PatchTST", loss=quantiles),
    ):
        with pytest.raises(ValueError, match="predicts a distribution"):
            Tap(case.model)


def test_the_tap_returns_the_hosts_own_kind_of_output():
    model, _, inputs = build("transformers-PatchTST")
    inputs["future_values"] = torch.randn(B, H, C)
    reading = Tap(model).read(model, **inputs)
    output = reading.with_forecast(inputs["future_values"])
    assert output.prediction_outputs is inputs["future_values"]
    assert output.loss is None
    with pytest.raises(ValueError, match="returned tuple"):
        Tap(model).read(model, **inputs, return_dict=False)


@pytest.mark.parametrize("host", AUTOREGRESSIVE)
@pytest.mark.parametrize(
    "place", [{}, {"head": "parameter_projection", "causal": True}, {"after": "decoder.layers.*"}], ids=str
)
def test_an_autoregressive_host_sees_no_future_and_generates_as_it_trains(host, place):
    model, _, inputs = build(host, attention_type="full", num_parallel_samples=1)
    with pytest.raises(ValueError, match="one step at a time in generate"):
        attach_dpr(model, head="parameter_projection", d_model=D)
    randomise(attach_dpr(model.eval(), **place))
    steps = []
    with model.parameter_projection.register_forward_hook(lambda _, __, params: steps.append(params[1])):
        sample = model.generate(**{key: x for key, x in inputs.items() if key != "future_values"}).sequences
    taught = model(**inputs | {"future_values": sample[:, 0]}).params[1]
    torch.testing.assert_close(torch.cat(steps, 1), taught, atol=1e-4, rtol=1e-4)


def test_a_causal_layer_is_refused_where_generation_uses_a_cache():
    package = library("transformers")
    model = package.GPT2LMHeadModel(package.GPT2Config(vocab_size=4, n_embd=D, n_layer=1, n_head=1))
    for place in {"head": "lm_head"}, {"after": "h.*"}:
        with pytest.raises(ValueError, match="one step without its history"):
            attach_dpr(model, causal=True, **place)
    attach_dpr(model, head="lm_head", causal=True, kernel_sizes=(1,))


@pytest.mark.parametrize("host", CHRONOS)
@pytest.mark.parametrize("after", ["encoder.block.*", "encoder", "encoder.block.*.layer.0"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_layers_inside_chronos_do_not_see_its_padding(host, after, attention):
    model, (context,), _ = build(host, attn_implementation=attention)
    short, padded = context[:, 12:], context.clone()
    padded[:, :12] = torch.nan
    before = model.eval()(padded).quantile_preds
    with pytest.raises(ValueError, match="not told which tokens are padding"):
        attach_dpr(model, after="encoder.final_layer_norm", d_model=D, kernel_sizes=(3,))
    layers = attach_dpr(model, after=after)
    assert torch.equal(model(padded).quantile_preds, before)
    assert randomise(layers)[0].kernel_sizes == (3, 7)
    assert not torch.allclose(model(padded).quantile_preds, before, atol=1e-2)
    torch.testing.assert_close(
        model(padded).quantile_preds, model(short).quantile_preds, atol=1e-3, rtol=1e-3
    )


def test_a_named_head_of_chronos_takes_the_weights_that_were_saved_for_it():
    assert attach_dpr(build("chronos-Bolt").model, head="output_patch_embedding").kernel_sizes == (3, 7)


def test_ttms_flattened_head_is_refused_in_the_default_layout():
    case = build("tsfm-TinyTimeMixer")
    with pytest.raises(ValueError, match="look like the model's channels"):
        attach_dpr(case.model, head="head.base_forecast_block", example_inputs=case.kwargs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("place", [{}, {"after": "encoder.block.*"}], ids=str)
def test_a_half_precision_host_saves_and_loads_its_layers_in_fp32(dtype, place, tmp_path):
    case = build("chronos-Bolt")
    layer = randomise(attach_dpr(case.model.eval().to(dtype), **place))
    case.model.save_pretrained(tmp_path)
    for options in {}, {"dtype": dtype}:
        loaded = load_pretrained(type(case.model), tmp_path, use_kernels=False, **options)
        assert loaded.dtype == dtype
        torch.testing.assert_close(loaded.dpr.state_dict(), layer.state_dict(), atol=0, rtol=0)


def with_lora(model, **options):
    peft = library("peft")
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ["fc1"]} | options))


def train_briefly(case, model):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        case(model).square().mean().backward()
        optimiser.step()


@pytest.mark.parametrize("peft_first", [True, False])
@pytest.mark.parametrize(
    ("place", "options"),
    [
        ({}, {}),
        ({}, {"modules_to_save": ["dpr"]}),
        ({}, {"modules_to_save": ["head"]}),
        ({"after": "mixers.*"}, {}),
        ({"after": "fc1"}, {}),
        (
            {"head": "head.base_forecast_block", "layout": "B C (L d)", "d_model": D},
            {"target_modules": ["base_forecast_block"]},
        ),
    ],
    ids=str,
)
def test_peft_trains_saves_loads_and_merges_the_layer(peft_first, place, options, tmp_path):
    case, peft = build("transformers-PatchTSMixer"), library("peft")
    base, before = copy.deepcopy(case.model.eval()), case()
    if peft_first:
        layer = attach_dpr(model := with_lora(case.model, **options), **place)
    else:
        layer, model = attach_dpr(case.model, **place), with_lora(case.model, **options)
    train_briefly(case, model.eval())
    assert all(p.any() for name, p in layer.named_parameters() if name.endswith("gamma"))
    trained = case(model)
    with model.disable_adapter():
        assert torch.equal(case(model), before)

    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="call attach_dpr on the base model first"):
        attach_dpr(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), **place)
    attach_dpr(base, **place)
    assert torch.equal(case(peft.PeftModel.from_pretrained(base, tmp_path)), trained)
    merged = model.merge_and_unload()
    torch.testing.assert_close(case(merged.forward), trained, atol=1e-3, rtol=1e-3)
    assert detach_dpr(merged) is layer


def test_lora_weights_without_dpr_load_onto_a_model_with_it(tmp_path):
    case, peft = build("transformers-PatchTSMixer"), library("peft")
    model = with_lora(copy.deepcopy(case.model), init_lora_weights=False).eval()
    bare = attach_dpr(model).state_dict(prefix="base_model.model.dpr.")
    model.load_state_dict({key: x for key, x in model.state_dict().items() if ".dpr." not in key} | bare)
    detach_dpr(model)
    model.save_pretrained(tmp_path)
    attach_dpr(case.model)
    loaded = peft.PeftModel.from_pretrained(case.model, tmp_path, is_trainable=True).eval()
    assert torch.equal(case(loaded), case(model))
    with pytest.raises(RuntimeError, match="call attach_dpr on the model that peft returns"):
        train_briefly(case, loaded)


def test_peft_on_any_other_model_keeps_the_layer_or_names_the_cure(tmp_path):
    case, lora = build("built_in-ITransformer"), {"target_modules": ["head"]}
    models = [copy.deepcopy(case.model.eval()) for _ in range(3)]
    for model in models:
        attach_dpr(model)
    with pytest.raises(RuntimeError, match="put 'dpr' in the modules_to_save"):
        train_briefly(case, with_lora(models[0], **lora))
    listed, late = with_lora(models[1], modules_to_save=["dpr"], **lora), with_lora(case.model, **lora)
    attach_dpr(late)
    for model in listed, late:
        train_briefly(case, model)
        assert model.dpr.gamma != 0
        model.save_pretrained(tmp_path)
        loaded = library("peft").PeftModel.from_pretrained(copy.deepcopy(models[2]), tmp_path)
        assert torch.equal(case(loaded), case(model))


def test_transformers_trains_resumes_saves_and_reloads(tmp_path):
    transformers, case = library("transformers"), build("transformers-PatchTST")
    kind, resumed = type(case.model), copy.deepcopy(case.model)
    data = [{"past_values": x, "future_values": x[:H]} for x in case.kwargs["past_values"]]
    options = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=1, learning_rate=0.1, report_to="none"
    )
    for model, checkpoint in (case.model, None), (resumed, str(tmp_path / "checkpoint-1")):
        attach_dpr(model, num_patterns=np.int64(3), kernel_sizes=(3,), causal=True)
        transformers.Trainer(model, options, train_dataset=data).train(checkpoint)
    assert case.model.dpr.gamma != 0
    torch.testing.assert_close(case(resumed.eval()), case(case.model.eval()), atol=1e-4, rtol=1e-4)

    with pytest.raises(ValueError, match="has DPR: load it with load_pretrained"):
        kind.from_pretrained(tmp_path / "checkpoint-2", use_kernels=False)
    case.model.save_pretrained(tmp_path / "shards", max_shard_size=2000)
    loaded = load_pretrained(kind, tmp_path / "shards", use_kernels=False)
    assert torch.equal(case(loaded), case())
    detach_dpr(loaded)
    loaded.save_pretrained(tmp_path / "bare")
    assert type(loaded) is kind
    assert torch.equal(case(kind.from_pretrained(tmp_path / "bare", use_kernels=False)), case(loaded))


@pytest.mark.parametrize("name", ["PatchTST", "Informer"])
def test_transformers_loads_a_subclass_that_attaches(name, tmp_path, nan_filled):
    case = build(f"transformers-{name}")

    class Adapted(type(case.model)):
        def __init__(self, config):
            super().__init__(config)
            attach_dpr(self)

    case.model.eval().save_pretrained(tmp_path)
    model = Adapted.from_pretrained(tmp_path, use_kernels=False)
    assert torch.equal(case(model), case())
    randomise(model.dpr)
    model.save_pretrained(tmp_path)
    for kind in Adapted, type(case.model):
        assert torch.equal(case(load_pretrained(kind, tmp_path, use_kernels=False)), case(model))


def test_neuralforecast_fits_saves_and_reloads(tmp_path):
    models = [build(f"neuralforecast-{name}", **BRIEF).model for name in ("PatchTST", "DLinear")]
    attach_dpr(models[0], num_patterns=3, kernel_sizes=(3,), causal=True)
    forecaster = library("neuralforecast").NeuralForecast(models, freq=1)
    forecaster.fit(SINE)
    assert forecaster.models[0].dpr.gamma != 0
    forecaster.save(str(tmp_path))
    with pytest.warns(match="load_neuralforecast"), pytest.raises(Exception, match=r"unexpected keys \['dpr"):
        type(forecaster).load(str(tmp_path))
    loaded = load_neuralforecast(tmp_path).predict()
    pd.testing.assert_frame_equal(loaded, forecaster.predict(), check_like=True, check_exact=True)


def test_neuralforecast_starts_again_with_the_adapter_and_leaves_the_users_model_alone():
    models = [build("neuralforecast-PatchTST", **BRIEF).model]
    forecaster = library("neuralforecast").NeuralForecast(models, freq=1)
    attach_dpr(forecaster.models[0], num_patterns=3)
    forecaster.fit(SINE, use_init_models=True)
    assert forecaster.models[0].dpr.num_patterns == 3
    assert forecaster.models[0].dpr.gamma != 0
    detach_dpr(forecaster.models[0])
    assert not any(hasattr(model, "dpr") for model in (*models, *forecaster.models_init))


def test_neuralforecast_loads_the_files_of_version_3_2(tmp_path):
    case = build("neuralforecast-PatchTST")
    randomise(attach_dpr(case.model.eval(), causal=True, kernel_sizes=(3,)))
    content = {"hyper_parameters": dict(case.model.hparams), "state_dict": case.model.state_dict()}
    torch.save(content, tmp_path / "PatchTST_0.ckpt")
    for name, value in (
        ("alias_to_model", {"PatchTST": "patchtst"}),
        ("configuration", {"freq": 1, "_fitted": True}),
    ):
        (tmp_path / f"{name}.pkl").write_bytes(pickle.dumps(value))
    assert torch.equal(case(load_neuralforecast(tmp_path, allow_pickle=True).models[0].eval()), case())


@pytest.mark.parametrize("place", [{"causal": True, "kernel_sizes": (3,)}, {"after": "embed"}], ids=str)
def test_a_lightning_checkpoint_loads_with_its_adapter(place, tmp_path):
    lightning = library("pytorch_lightning")

    class Module(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.save_hyperparameters()
            self.net = build(name).model

    case, module = build("built_in-ITransformer"), Module("built_in-ITransformer")
    randomise(attach_dpr(module.net, **place))
    trainer = lightning.Trainer(**QUIET)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = load_lightning(Module, tmp_path / "last.ckpt", weights_only=True)
    assert type(loaded) is Module
    assert torch.equal(case(loaded.net.eval()), case(module.net.eval()))


def test_basicts_trains_and_saves_under_its_default_decay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patchtst, built = library("basicts.models.PatchTST"), []

    class Adapted(patchtst.PatchTSTForForecasting):
        def __init__(self, config):
            super().__init__(config)
            built.append(attach_dpr(self))

    folder = tmp_path / "datasets" / "toy"
    folder.mkdir(parents=True)
    for split in ("train", "val", "test"):
        np.save(folder / f"{split}_data.npy", torch.randn(L + H + 3, C).numpy())
    config = library("basicts.configs").BasicTSForecastingConfig(
        model=Adapted,
        model_config=patchtst.PatchTSTConfig(input_len=L, output_len=H, num_features=C, hidden_size=D),
        dataset_name="toy", input_len=L, output_len=H, use_timestamps=False, num_epochs=1, gpus=None,
        ckpt_save_strategy=1,
    )  # fmt: skip
    library("basicts").BasicTSLauncher.launch_training(config)
    saved = torch.load(next(tmp_path.rglob("*best*.pt")), weights_only=False)["model_state_dict"]
    assert saved["dpr.gamma"] == built[0].gamma != 0
    assert config.optimizer_params["weight_decay"] > 0
    assert saved["dpr.tau"] == 1  # in the one step, at gamma = 0, only decay could move it


def test_a_checkout_is_recognised_under_any_name():
    path = zoo.checkout("models.PatchTST").__file__
    scope = {"__name__": "renamed"}
    with open(path) as file:
        exec(compile(file.read(), path, "exec"), scope)
    assert attach_dpr(torch.nn.DataParallel(scope["Model"](zoo.tslib_options()))).kernel_sizes == (1,)
    for other in build("tslib-Transformer"), build("tslib-PatchTST", task_name="imputation"):
        with pytest.raises(ValueError, match="not a known forecaster"):
            attach_dpr(other.model)


def test_time_series_library_trains_and_reloads(tmp_path, monkeypatch):
    # Its readers of files need several more libraries, and the loop takes only batches from them.
    monkeypatch.setitem(sys.modules, "data_provider.data_factory", SimpleNamespace(data_provider=None))
    loop = zoo.checkout("exp.exp_long_term_forecasting").Exp_Long_Term_Forecast
    monkeypatch.chdir(os.environ["TSLIB_DIR"])
    experiment = loop(zoo.tslib_options(
        model="PatchTST", use_gpu=False, use_multi_gpu=False, checkpoints=str(tmp_path), patience=1,
        train_epochs=1, learning_rate=0.01, lradj="type1", features="M",
    ))  # fmt: skip
    batch = (
        zoo.window(),
        torch.randn(B, zoo.LABEL + H, C),
        torch.rand(B, L, 4),
        torch.rand(B, zoo.LABEL + H, 4),
    )
    monkeypatch.setattr(experiment, "_get_data", lambda flag: (None, [batch, batch]))
    layer = attach_dpr(experiment.model)
    experiment.train("run")
    assert torch.load(tmp_path / "run" / "checkpoint.pth")["dpr.gamma"] == layer.gamma != 0
