"""Every host, built small from its real library, and where DPR belongs in it: written without the table."""

import atexit
import gc
import importlib
import importlib.util
import os
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import nn

import dpr
from dpr_kernels import fused_dpr

# All different, and different from each host's count of patches (4, 7) or segments (3).
B, C, D, L, H, LABEL = 2, 5, 8, 32, 26, 16
TRACES_COPIES = torch.__version__ >= "2.13"  # the Dynamo of 2.11 cannot list a module's attributes
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}  # for Lightning


class Case(NamedTuple):
    model: nn.Module
    args: tuple
    kwargs: dict

    def __call__(self, model=None):
        """The forecast, or for a distribution its mean."""
        torch.manual_seed(1)  # for dropout, and for Informer's sampled attention
        output = (self.model if model is None else model)(*self.args, **self.kwargs)
        if isinstance(output, torch.Tensor):
            return output
        key = next((key for key in ("prediction_outputs", "quantile_preds") if key in output), None)
        return output[key] if key else output["params"][1]


def library(name):
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing: `make test` installs it")
    if name in sys.modules:
        return sys.modules[name]
    gc.disable()  # these imports make many lasting objects, which each collection would walk again
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports leaks


def checkout(name):
    if not os.environ.get("TSLIB_DIR"):
        pytest.skip("TSLIB_DIR names no checkout of Time-Series-Library")
    if os.environ["TSLIB_DIR"] not in sys.path:
        sys.path.insert(0, os.environ["TSLIB_DIR"])
    return importlib.import_module(name)


def window(channels=None):
    channels = channels or C
    return torch.randn(B, L, channels) * (0.5 + 2 * torch.rand(B, 1, channels)) + 1


def built_in(name, **options):
    sizes = {"DLinear": {}, "DPRNet": {"d_model": D, "use_dpr": False}}
    small = sizes.get(name, {"d_model": D, "num_heads": 2, "hidden": 6, "num_layers": 1})
    return Case(getattr(dpr, name)(L, H, C, **small | options), (window(),), {})


def tslib_options(**options):
    small = SimpleNamespace(
        task_name="long_term_forecast", seq_len=L, label_len=LABEL, pred_len=H, enc_in=C, dec_in=C, c_out=C,
        d_model=D, d_ff=6, n_heads=2, e_layers=1, d_layers=1, factor=1, dropout=0.1, embed="timeF", freq="h",
        activation="gelu", distil=True, top_k=2, num_kernels=1, moving_avg=5, channel_independence=1,
        decomp_method="moving_avg", use_norm=1, down_sampling_layers=1, down_sampling_window=2,
        down_sampling_method="avg", patch_len=8, alpha=None, top_p=None, pos=1, batch_size=B,
        device=torch.device("cpu"), use_amp=False,
    )  # fmt: skip
    return SimpleNamespace(**vars(small) | options)


def tslib(name, **options):
    model, x = checkout(f"models.{name}").Model(tslib_options(**options)), window()
    known = torch.cat([x[:, -LABEL:], torch.zeros(B, H, C)], 1)
    return Case(model, (x, torch.rand(B, L, 4), known, torch.rand(B, LABEL + H, 4)), {})


def basicts(name, **options):
    package = library(f"basicts.models.{name}")
    kind = getattr(package, f"{name}Config")
    small = {"input_len": L, "output_len": H, "num_features": C, "hidden_size": D, "intermediate_size": 6}
    small |= {"n_heads": 2, "num_layers": 1, "num_kernels": 1, "top_k": 2, "down_sampling_layers": 1}
    small |= {"patch_len": 12} if name == "Crossformer" else {}
    config = kind(**{key: v for key, v in small.items() if key in kind.__dataclass_fields__} | options)
    model = (getattr(package, f"{name}ForForecasting", None) or getattr(package, name))(config)
    extra = {"targets": torch.zeros(B, H, C)} if name == "Informer" else {}
    if name in ("TimesNet", "TimeMixer", "iTransformer"):
        extra = {"inputs_timestamps": torch.rand(B, L, 4)}
    return Case(model, (window(),), extra)


def neuralforecast(name, **options):
    small = {
        "DLinear": {},
        "Informer": {"hidden_size": D, "n_head": 2, "conv_hidden_size": 6, "encoder_layers": 1},
        "iTransformer": {"n_series": C, "hidden_size": D, "n_heads": 2, "d_ff": 6, "e_layers": 1},
        "PatchTST": {"hidden_size": D, "n_heads": 2, "linear_hidden_size": 6, "encoder_layers": 1},
        "SOFTS": {"n_series": C, "hidden_size": D, "d_core": 4, "d_ff": 6, "e_layers": 1},
        "TimeMixer": {"n_series": C, "d_model": D, "d_ff": 6, "e_layers": 1, "channel_independence": 1},
        "TimesNet": {"hidden_size": D, "conv_hidden_size": 6, "num_kernels": 1, "encoder_layers": 1},
    }[name]
    model = getattr(library("neuralforecast.models"), name)(h=H, input_size=L, **small | options)
    return Case(model, ({"insample_y": window(small.get("n_series", 1)), "futr_exog": None},), {})


def transformers(name, **options):
    package, small = library("transformers"), {"context_length": L, "prediction_length": H, "d_model": D}
    if name == "PatchTST":
        small |= {"num_input_channels": C, "patch_length": 8, "patch_stride": 4, "num_hidden_layers": 1}
        small |= {"num_attention_heads": 2, "ffn_dim": 6}
        inputs = {"past_values": window()}
    elif name == "PatchTSMixer":
        small |= {"num_input_channels": C, "patch_length": 8, "patch_stride": 4, "num_layers": 1}
        small |= {"init_std": 0.3}
        inputs = {"past_values": window()}
    else:
        small |= {"context_length": L - 1, "lags_sequence": [1], "input_size": C, "num_time_features": 1}
        small |= {
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_layerdrop": 0.0,
            "decoder_layerdrop": 0.0,
        }
        inputs = {
            "past_values": window(),
            "past_time_features": torch.rand(B, L, 1),
            "past_observed_mask": torch.ones(B, L, C),
            "future_time_features": torch.rand(B, H, 1),
            "future_values": torch.randn(B, H, C),
        }
    config = getattr(package, f"{name}Config")(**small | options)
    return Case(getattr(package, f"{name}ForPrediction")(config), (), inputs)


def chronos(name, **options):
    patches = {"context_length": L, "input_patch_size": 4, "input_patch_stride": 4, "use_reg_token": True}
    patches |= {"quantiles": [0.1, 0.3, 0.5, 0.7, 0.9]}
    small = {"d_model": D, "d_kv": 4, "d_ff": 6, "num_layers": 2, "num_heads": 2, "initializer_factor": 1.0}
    if name == "Bolt":
        small |= {"num_decoder_layers": 1, "decoder_start_token_id": 0}
        small |= {"chronos_config": patches | {"prediction_length": H}}
        config = library("transformers").T5Config(**small | options)
        model = library("chronos.chronos_bolt").ChronosBoltModelForForecasting(config)
    else:
        small |= {"chronos_config": patches | {"output_patch_size": 4, "max_output_patches": 3}}
        config = library("chronos.chronos2.config").Chronos2CoreConfig(**small | options)
        model = library("chronos").Chronos2Model(config)
    return Case(model, (window().mT.flatten(0, 1),), {} if name == "Bolt" else {"num_output_patches": 3})


def tsfm(name, **options):
    package = library("tsfm_public.models.tinytimemixer")
    small = {"context_length": L, "prediction_length": H, "num_input_channels": C, "num_layers": 1}
    small |= {"d_model": 6, "decoder_d_model": D, "decoder_num_layers": 1}
    kind = getattr(package, f"{name}ForPrediction", None)
    if name == "Decomposed":
        kind = library(f"{package.__name__}.modeling_tinytimemixer").TinyTimeMixerForDecomposedPrediction
        small |= {"decompose": True, "residual_context_length": L, "trend_decoder_d_model": 4}
    return Case(kind(package.TinyTimeMixerConfig(**small | options)), (), {"past_values": window()})


def build(host, **options):
    torch.manual_seed(0)
    source, name = host.split("-")
    return globals()[source](name, **options)


def as_it_is(dpr, x):
    return dpr(x)


def transposed(dpr, x):
    return dpr(x.mT).mT


def flattened(dpr, x):
    return dpr(x.reshape(B, C, -1, D)).reshape(x.shape)


STEPS, POINT = (3, 7), (1,)
# The heads, how DPR meets their input, and the kernel sizes.
PLACES = {
    "built_in-DPRNet": (["head"], flattened, STEPS),
    "built_in-ITransformer": (["head"], as_it_is, POINT),
    "built_in-PatchTST": (["head"], flattened, POINT),
    "tslib-Crossformer": (["decoder.decode_layers.1.linear_pred"], as_it_is, STEPS),
    "tslib-Informer": (["decoder.projection"], as_it_is, STEPS),
    "tslib-iTransformer": (["projection"], as_it_is, POINT),
    "tslib-PatchTST": (["head"], transposed, POINT),
    "tslib-TimeFilter": (["head"], flattened, POINT),
    "tslib-TimeMixer": (["projection_layer"], as_it_is, STEPS),
    "tslib-TimesNet": (["projection"], as_it_is, STEPS),
    "tslib-WPMixer": ([f"wpmixerCore.resolutionBranch.{i}.head" for i in (0, 1)], as_it_is, POINT),
    "basicts-Crossformer": (["forecasting_head.1"], as_it_is, STEPS),
    "basicts-Informer": (["projection"], as_it_is, STEPS),
    "basicts-iTransformer": (["forecasting_head"], as_it_is, POINT),
    "basicts-PatchTST": (["forecasting_head"], flattened, POINT),
    "basicts-TimeMixer": (["projection"], as_it_is, STEPS),
    "basicts-TimesNet": (["projection"], as_it_is, STEPS),
    "chronos-2": (["output_patch_embedding"], as_it_is, POINT),
    "chronos-Bolt": (["output_patch_embedding"], as_it_is, POINT),
    "neuralforecast-Informer": (["decoder.projection"], as_it_is, STEPS),
    "neuralforecast-iTransformer": (["projector"], as_it_is, POINT),
    "neuralforecast-PatchTST": (["model.head"], transposed, POINT),
    "neuralforecast-SOFTS": (["projection"], as_it_is, POINT),
    "neuralforecast-TimeMixer": (["projection_layer"], as_it_is, STEPS),
    "neuralforecast-TimesNet": (["projection"], as_it_is, STEPS),
    "transformers-Informer": (["parameter_projection"], as_it_is, STEPS),
    "transformers-PatchTSMixer": (["head.base_forecast_block"], flattened, STEPS),
    "transformers-PatchTST": (["head"], as_it_is, POINT),
    "transformers-TimeSeriesTransformer": (["parameter_projection"], as_it_is, STEPS),
    "tsfm-Decomposed": (["residual_forecaster.head.base_forecast_block"], flattened, STEPS),
    "tsfm-TinyTimeMixer": (["head.base_forecast_block"], flattened, STEPS),
}
LINEAR = ["built_in-DLinear", "tslib-DLinear", "basicts-DLinear", "neuralforecast-DLinear"]
AUTOREGRESSIVE = ["transformers-Informer", "transformers-TimeSeriesTransformer"]
CHRONOS = ["chronos-Bolt", "chronos-2"]
# Options that change a host's layout or scale.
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
ADAPTED = [(host, {}) for host in PLACES] + VARIANTS


def each(cases):
    return pytest.mark.parametrize(("host", "options"), cases, ids=["-".join([h, *o]) for h, o in cases])


def randomise(layer):
    """At its initial values the layer does nothing, and any mistake would pass."""
    for parameter in layer.parameters():
        nn.init.normal_(parameter, mean=0.1, std=0.5)
    return layer


def by_hand(layer):
    """The layer's arithmetic on the reference."""
    weights = layer.proj_weight, layer.proj_bias, layer.centroids, layer.basis, layer.tau, layer.gamma
    convs = layer.conv_weights, layer.conv_biases
    return lambda x: fused_dpr(x, *convs, *weights, causal=layer.causal, backend="reference")
