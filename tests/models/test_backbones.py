"""What every built-in model promises, and each against its paper's form in PyTorch's own layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpr.models import MODELS, DLinear, ITransformer, PatchTST

TRANSFORMER = {"d_model": 8, "num_heads": 2, "hidden": 12, "num_layers": 2}
SMALL = {"dprnet": {"d_model": 8, "gamma": 1.0}, "patchtst": TRANSFORMER, "itransformer": TRANSFORMER}


def small(name, lookback=24, channels=3):
    torch.manual_seed(0)
    return MODELS[name](lookback, 5, channels, **SMALL.get(name, {}))


@pytest.mark.parametrize("name", MODELS)
def test_a_forecast_does_not_depend_on_its_batch_mates(name):
    model, x = small(name), torch.randn(4, 24, 3)
    model(x)  # moves the batch statistics
    model.eval()(x.requires_grad_())[1].square().sum().backward()
    assert x.grad.flatten(1).any(1).tolist() == [False, True, False, False]
    torch.testing.assert_close(model(x[1:2]), model(x)[1:2])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("batch", "lookback", "channels"), [(1, 2, 1), (1, 8, 1), (3, 25, 2)])
def test_trains_at_any_size(name, batch, lookback, channels):
    model = small(name, lookback, channels)
    forecast = model(torch.randn(batch, lookback, channels))
    assert forecast.shape == (batch, 5, channels)
    forecast.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_a_wrong_lookback_is_refused(name):
    with pytest.raises(ValueError, match=r"should have shape .*\[B, 24, "):
        small(name)(torch.zeros(4, 3, 24))


@pytest.mark.parametrize("name", ["dlinear", "patchtst", "itransformer"])
def test_takes_other_channels_in_any_order(name):
    model, x, order = small(name).eval(), torch.randn(2, 24, 5), [3, 0, 4, 1, 2]
    torch.testing.assert_close(model(x[..., order]), model(x)[..., order])


@pytest.mark.parametrize("name", ["patchtst", "itransformer"])
def test_a_forecast_follows_its_windows_level_and_scale(name):
    model, x = small(name).eval(), torch.randn(4, 24, 3)
    torch.testing.assert_close(model(5 * x + 20), 5 * model(x) + 20, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_fills_a_model_built_without_memory(name, assign, nan_filled):
    trained, x = small(name).eval(), torch.randn(4, 24, 3)
    with torch.device("meta"):
        model = small(name).eval()
    (model if assign else model.to_empty(device="cpu")).load_state_dict(trained.state_dict(), assign=assign)
    assert torch.equal(model(x), trained(x))


@pytest.mark.parametrize("name", MODELS)
def test_resetting_a_model_built_without_memory_gives_a_fresh_one(name):
    def reset(model):
        torch.manual_seed(0)
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        return dict([*model.named_parameters(), *model.named_buffers()])

    with torch.device("meta"):
        model = small(name)
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.data.fill_(77)  # what the memory held
    torch.testing.assert_close(reset(model), reset(small(name)), rtol=0, atol=0)


@pytest.mark.parametrize(("batch", "lookback"), [(4, 7), (4, 40), (1, 40)])  # the last is too few to fold
def test_dlinear_is_one_map_of_the_trend_plus_one_of_the_remainder(batch, lookback):
    model, x = DLinear(lookback, 5, 3).eval(), torch.randn(batch, 3, lookback)
    head = model.head
    for parameter in head.parameters():
        nn.init.normal_(parameter, std=0.2)
    trend = F.avg_pool1d(F.pad(x, (12, 12), "replicate"), 25, 1)
    expected = F.linear(trend, head.trend_weight) + F.linear(x - trend, head.remainder_weight, head.bias)
    torch.testing.assert_close(model(x.transpose(1, 2)), expected.transpose(1, 2))


def test_the_encoder_layer_matches_pytorchs():
    ours = ITransformer(24, 5, 3, **TRANSFORMER).eval().encoder[0]
    theirs = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True).eval()
    attention = theirs.self_attn
    attention.in_proj_weight, attention.in_proj_bias = ours.qkv.weight, ours.qkv.bias
    attention.out_proj, theirs.linear1, theirs.linear2 = ours.mix, ours.mlp[0], ours.mlp[-1]
    h = torch.randn(2, 3, 5, 8)
    torch.testing.assert_close(ours(h), theirs(h.flatten(0, 1)).view_as(h))


def test_only_itransformer_mixes_channels():
    for name in MODELS:
        x = torch.randn(2, 24, 3, requires_grad=True)
        small(name).eval()(x)[..., 1].square().sum().backward()
        mixes = name == "itransformer"
        assert x.grad.flatten(0, 1).any(0).tolist() == [mixes, True, mixes]


def test_heads_must_divide_the_width():
    with pytest.raises(ValueError, match="d_model is 20, but should be a multiple of num_heads = 16"):
        PatchTST(24, 5, 3, d_model=20)
