"""The known hosts, one a row. The layouts' letters are explained in `dpr.hosts.layout`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dpr.hosts.scales import Deviation, OwnScaler, Reported, RevIN, Scale


class Host(NamedTuple):
    """Paths are attribute names from the model. In a head's path, `*` is each item of a list."""

    library: str  # the top-level package, or TSLIB
    name: str  # the class; in Time-Series-Library, where every class is `Model`, its file
    head: str = ""  # empty where there is no hidden state
    layout: str = ""  # of what enters the head
    kernel_sizes: tuple[int, ...] = ()
    scale: Scale | None = None  # what undoes the model's normalisation of its windows
    width: str | Callable[[Any], int] = ""  # where d is written, if it is not the head's `in_features`
    last_only: bool = False  # of several heads, DPR precedes only the last
    per_channel_if: str = ""  # an option without which the head gets "B L d" instead
    extra_tokens: bool = False  # C goes on past the channels, with a token for each time feature
    autoregressive: bool = False  # `head` is a decoder, and a causal DPR follows it
    padded: bool = False  # it pads short windows, and hides the padding with attention masks
    forecast: str = "prediction"  # its key, where the model returns a mapping


TSLIB = "Time-Series-Library"
STEP_HEAD = "parameter_projection"  # what follows an autoregressive host's decoder
STEPS, POINT = (3, 7), (1,)  # the paper's kernel sizes for tokens that are steps, and for the rest
_STD, _OWN_STD = Deviation(1e-5), Deviation(1e-6)


def _ttm_width(ttm: Any) -> int:
    return ttm.config.decoder_d_model if ttm.use_decoder else ttm.config.d_model


# fmt: off
HOSTS = (
    Host("dpr", "DLinear"),
    Host("dpr", "DPRNet", "head", "B C (L d)", STEPS, RevIN("revin", "weight", 1e-6),
         "embed.project.out_features"),
    Host("dpr", "ITransformer", "head", "B C d", POINT, _OWN_STD, "d_model"),
    Host("dpr", "PatchTST", "head", "B C (L d)", POINT, _OWN_STD, "d_model"),

    Host(TSLIB, "Crossformer", "decoder.decode_layers.*.linear_pred", "B C L d", STEPS, last_only=True),
    Host(TSLIB, "DLinear"),
    Host(TSLIB, "Informer", "decoder.projection", "B L d", STEPS,
         Deviation(1e-5, "task_name", "short_term_forecast")),
    Host(TSLIB, "iTransformer", "projection", "B C d", POINT, _STD, extra_tokens=True),
    Host(TSLIB, "PatchTST", "head", "B C d L", POINT, _STD, "patch_embedding.value_embedding.out_features"),
    Host(TSLIB, "TimeFilter", "head", "B C (L d)", POINT, RevIN("norm"), "dim"),
    Host(TSLIB, "TimeMixer", "projection_layer", "(B C) L d", STEPS, RevIN("normalize_layers.0"),
         per_channel_if="channel_independence"),
    Host(TSLIB, "TimesNet", "projection", "B L d", STEPS, _STD),
    Host(TSLIB, "WPMixer", "wpmixerCore.resolutionBranch.*.head", "B C L d", POINT, _STD,
         "wpmixerCore.d_model"),

    Host("basicts", "Crossformer", "forecasting_head.*", "(B C) L d", STEPS, last_only=True),
    Host("basicts", "DLinear"),
    Host("basicts", "Informer", "projection", "B L d", STEPS),
    Host("basicts", "iTransformerForForecasting", "forecasting_head", "B C d", POINT, RevIN("revin"),
         extra_tokens=True),
    Host("basicts", "PatchTSTForForecasting", "flatten", "B C L d", POINT, RevIN("revin"),
         "*backbone.patch_embedding.value_embedding.out_features"),
    Host("basicts", "TimeMixerForForecasting", "projection", "(B C) L d", STEPS,
         RevIN("backbone.norm_layers.0"), per_channel_if="backbone.channel_independence"),
    Host("basicts", "TimesNetForForecasting", "projection", "B L d", STEPS, RevIN("revin")),

    Host("chronos", "Chronos2Model", "output_patch_embedding", "B L d", POINT, None, "config.d_model",
         padded=True, forecast="quantile_preds"),
    Host("chronos", "ChronosBoltModelForForecasting", "output_patch_embedding", "B L d", POINT, None,
         "config.d_model", padded=True, forecast="quantile_preds"),

    Host("neuralforecast", "DLinear"),
    Host("neuralforecast", "Informer", "decoder.projection", "B L d", STEPS),
    Host("neuralforecast", "iTransformer", "projector", "B C d", POINT, Deviation(1e-5, "use_norm")),
    Host("neuralforecast", "PatchTST", "model.head", "B C d L", POINT, RevIN("model.revin_layer"),
         "model.backbone.W_P.out_features"),
    Host("neuralforecast", "SOFTS", "projection", "B C d", POINT, Deviation(1e-5, "use_norm")),
    Host("neuralforecast", "TimeMixer", "projection_layer", "(B C) L d", STEPS, RevIN("normalize_layers.0"),
         per_channel_if="channel_independence"),
    Host("neuralforecast", "TimesNet", "projection", "B L d", STEPS),

    # Trained on the true future, which a look ahead would leak; `generate` shows the head only one step.
    Host("transformers", "InformerForPrediction", "model.decoder", "B L d", STEPS, None, "config.d_model",
         autoregressive=True),
    Host("transformers", "TimeSeriesTransformerForPrediction", "model.decoder", "B L d", STEPS, None,
         "config.d_model", autoregressive=True),

    Host("transformers", "PatchTSMixerForPrediction", "head", "B C L d", STEPS, Reported(), "config.d_model",
         forecast="prediction_outputs"),
    Host("transformers", "PatchTSTForPrediction", "head", "B C L d", POINT, Reported(), "config.d_model",
         forecast="prediction_outputs"),

    Host("tsfm_public", "TinyTimeMixerForPrediction", "head", "B C L d", STEPS, Reported(), _ttm_width,
         forecast="prediction_outputs"),
    # Its forecasters of the trend and of the residual may differ in width, so they cannot share a layer.
    Host("tsfm_public", "TinyTimeMixerForDecomposedPrediction", "*_forecaster.head", "B C L d", STEPS,
         OwnScaler(), lambda ttm: _ttm_width(ttm.residual_forecaster), last_only=True,
         forecast="prediction_outputs"),
)
# fmt: on
