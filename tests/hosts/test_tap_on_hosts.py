"""What the tap reads from each known host."""

import pickle

import pytest
import torch

from dpr import attach_dpr
from dpr.hosts.tap import Tap
from tests.hosts.zoo import (
    ADAPTED,
    AUTOREGRESSIVE,
    CHRONOS,
    LINEAR,
    PLACES,
    B,
    C,
    D,
    H,
    L,
    build,
    each,
    library,
)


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
    forecast, features, scale, *_ = tap.read(model, *args, **kwargs)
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
        forecast, features, scale, *_ = tap.read(model, *inputs)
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
