import copy

import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn

from dpr import DPR, DLinear, Forecaster


class Mine(nn.Module):
    """24 -> 6, with tied weights and a buffer that training changes."""

    def __init__(self, finish=lambda y: y, width=8):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(24, width), nn.BatchNorm1d(2), nn.Linear(width, 6)
        self.tied, self.finish = self.embed, finish

    def forward(self, x):
        return self.finish(self.head(self.norm(self.embed(x.mT))).mT)


class Along(nn.Module):
    """Applies `function(*parts, x)` along the time axis."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(*self.parts, x.mT).mT


def fit(frame, model, **options):
    return Forecaster(6, 24, model, **{"epochs": 1} | options).fit(frame, progress=False)


def test_a_copy_is_trained_and_the_users_module_is_left_alone(waves):
    module = Mine().double()
    before = copy.deepcopy(module.state_dict())
    forecaster = fit(waves, module, epochs=15, learning_rate=2e-2)
    assert forecaster.metrics["test"]["mse"] < 0.1
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    assert not forecaster.network._forward_hooks


@pytest.mark.parametrize("adapter", [False, {"head": "head", "layout": "B L d"}], ids=["plain", "adapter"])
def test_a_run_holds_the_weights_and_loading_needs_the_module(waves, tmp_path, adapter):
    forecaster = fit(waves, Mine(), adapter=adapter)
    assert (forecaster.metrics["backend"] is not None) == bool(adapter)
    forecaster.save(tmp_path)
    module = Mine()
    before = copy.deepcopy(module.state_dict())
    assert_frame_equal(Forecaster.load(tmp_path, model=module).predict(waves), forecaster.predict(waves))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"weights of a Mine.*model=your_module"):
        Forecaster.load(tmp_path)
    with pytest.raises(ValueError, match="model does not fit the weights"):
        Forecaster.load(tmp_path, model=Mine(width=9))


@pytest.mark.parametrize(
    "finish",
    [lambda y: y[:, :1], lambda y: y[..., :1], lambda y: y[:1], lambda y: y.squeeze(), lambda y: (y, None)],
    ids=["one step", "one channel", "one window", "squeezed", "a tuple"],
)
def test_a_wrong_output_is_refused_rather_than_broadcast(waves, finish):
    with pytest.raises(ValueError, match=r"should return \[B, horizon, C\] = \[\d+, 6, 2\]"):
        fit(waves, Mine(finish))


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda: Along(lambda head, x: head(x), nn.utils.weight_norm(nn.Linear(24, 6))),
        lambda: Along(lambda head, x: head(torch.fft.rfft(x) / 5).real, nn.Linear(13, 6, dtype=torch.cfloat)),
        lambda: Along(lambda layer, head, x: head(layer(x=x)), DPR(24), nn.Linear(24, 6)),
    ],
    ids=["weight_norm", "complex weights", "DPR called by keyword"],
)
def test_an_unusual_module_is_trained_and_saved(waves, tmp_path, build):
    torch.manual_seed(0)
    forecaster = fit(waves, build(), epochs=10, learning_rate=2e-2)
    assert forecaster.metrics["test"]["mse"] < 0.1
    forecaster.save(tmp_path)
    assert_frame_equal(Forecaster.load(tmp_path, model=build()).predict(waves), forecaster.predict(waves))


def test_a_module_that_writes_to_its_input_gets_the_same_intervals(waves):
    head, frame = nn.Linear(24, 6), waves.assign(price=waves["price"] * (1 + waves.index / 50))
    careful, careless = (
        fit(frame, Along(function, head))
        for function in (lambda head, x: head(x.clamp(-0.5, 0.5)), lambda head, x: head(x.clamp_(-0.5, 0.5)))
    )
    assert careless.metrics["intervals"]["coverage"] == careful.metrics["intervals"]["coverage"]
    assert_frame_equal(careless.predict(frame, level=50), careful.predict(frame, level=50))


def test_state_that_is_no_tensor_is_refused_by_name(waves, tmp_path):
    class Noted(Mine):
        def get_extra_state(self):
            return {"version": 2}

        def set_extra_state(self, state):
            pass

    with pytest.raises(TypeError, match="_extra_state is a dict, but only tensors"):
        fit(waves, Noted()).save(tmp_path)


def test_a_module_of_other_sizes_is_refused(waves):
    with pytest.raises(ValueError, match=r"cannot take \[B, lookback, C\] = \[1, 12, 2\]"):
        Forecaster(6, 12, Mine()).fit(waves)


def test_a_modules_own_lookback_is_the_default():
    assert Forecaster(6, model=DLinear(17, 6, 2)).lookback == 17
