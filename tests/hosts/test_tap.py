"""The tap on models of the user's own. `test_libraries.py` has it on the known hosts."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from dpr import attach_dpr
from dpr.hosts.tap import Tap
from tests.hosts.zoo import TRACES_COPIES, B, C, D, H, L, build, randomise, window


class Mine(nn.Module):
    def __init__(self, normalises=False, arrange=torch.Tensor.contiguous, restore=torch.Tensor.contiguous):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(L, D), nn.Dropout(0.5), nn.LayerNorm(D))
        self.out, self.spare = nn.Linear(D, H), nn.Linear(D, H)
        self.normalises, self.arrange, self.restore = normalises, arrange, restore

    def forward(self, history):
        mean, std = (history.mean(1, True), history.std(1, keepdim=True)) if self.normalises else (0, 1)
        hidden = self.body(((history - mean) / std).mT)
        return self.restore(self.out(self.arrange(hidden))).mT * std + mean


@pytest.fixture
def x():
    torch.manual_seed(0)
    return window()


@pytest.mark.parametrize(
    ("layout", "arrange", "restore"),
    [
        (None, lambda h: h, lambda y: y),
        ("C B d", lambda h: h.transpose(0, 1), lambda y: y.transpose(0, 1)),
        ("(B C) d", lambda h: h.flatten(0, 1), lambda y: y.view(B, C, H)),
        ("(C B) d", lambda h: h.transpose(0, 1).flatten(0, 1), lambda y: y.view(C, B, H).transpose(0, 1)),
        ("B C (L d)", lambda h: h, lambda y: y),
    ],
)
def test_each_layout_gives_each_channel_its_features(x, layout, arrange, restore):
    model = Mine(False, arrange, restore).eval()
    reading = Tap(model, "out", layout).read(model, history=x)
    assert torch.equal(reading.forecast, model(x))
    assert torch.equal(reading.features, model.body(x.mT))


@pytest.mark.parametrize("normalises", [False, True])
def test_normalisation_is_measured_unless_it_is_stated(x, normalises):
    model, state = Mine(normalises), torch.get_rng_state()
    scale = Tap(model, "out").read(model, x).scale
    assert model.training
    if normalises:
        torch.testing.assert_close(scale, x.std(1, correction=0), atol=1e-4, rtol=0)
    else:
        assert scale is None
    torch.set_rng_state(state)
    assert (Tap(model, "out", normalises=not normalises).read(model, x).scale is None) == normalises


def test_normalisation_around_a_known_host_is_found(x):
    class Normalised(nn.Sequential):
        def forward(self, x):
            mean, std = x.mean(1, True), x.std(1, keepdim=True)
            return self[0]((x - mean) / std) * std + mean

    model = Normalised(build("built_in-DLinear").model)
    _, features, scale, *_ = Tap(model).read(model, x)
    torch.testing.assert_close(features * scale[..., None], (x - x.mean(1, True)).mT)


@pytest.mark.parametrize(
    ("head", "layout", "message"),
    [
        (None, None, "Likely heads: 'out'"),
        ("spare", None, "never called head 'spare'"),
        ("out", "C B d", "with B = 2 and C = 5"),
        ("out", "(B C) L d", "with B = 2 and C = 5"),
        ("out", "... d", "where B is"),
    ],
)
def test_what_cannot_be_read_is_refused(x, head, layout, message):
    model = Mine()
    with pytest.raises((RuntimeError, ValueError), match=message):
        Tap(model, head, layout).read(model, x)


def test_a_heads_input_is_found_among_its_keywords(x):
    class Head(nn.Linear):
        def forward(self, hidden, shift):
            return super().forward(hidden) + shift

    class Shifted(nn.Sequential):
        def forward(self, x):
            return self[0](shift=x.mT[..., :1], hidden=x.mT).mT

    model = Shifted(Head(L, H))
    assert torch.equal(Tap(model, "0").read(model, x).features, x.mT)


def test_the_features_are_those_after_an_adapter(x):
    model = Mine().eval()
    tap, layer = Tap(model, "out"), randomise(attach_dpr(model, head="out", layout="B C d"))
    assert torch.equal(tap.read(model, x).features, layer(model.body(x.mT)))


def test_threads_read_their_own_features_and_the_model_never_changes(x):
    together = threading.Barrier(2, timeout=60)
    model = Mine(restore=lambda y: (together.wait(), y)[1]).eval()
    tap, before = Tap(model, "out", normalises=False), [repr(vars(m)) for m in model.modules()]
    with ThreadPoolExecutor(2) as pool:
        readings = list(pool.map(lambda x: tap.read(model, x), [x, -x]))
    torch.testing.assert_close([r.features for r in readings], [model.body(x.mT), model.body(-x.mT)])
    assert [repr(vars(m)) for m in model.modules()] == before


def test_it_compiles_to_one_graph_and_reads_a_compiled_model(x):
    model = build("built_in-DPRNet").model.eval()
    tap = pickle.loads(pickle.dumps(Tap(model)))
    expected = tap.read(model, x)[:3]
    read = torch.compile(lambda x: tap.read(model, x)[:3], fullgraph=TRACES_COPIES, backend="eager")
    torch.testing.assert_close(read(x), expected)
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    torch.testing.assert_close(Tap(wrapped).read(wrapped, x)[:3], expected)


def test_it_compiles_around_a_graph_break(x):
    model = Mine(arrange=lambda h: (torch._dynamo.graph_break(), h)[1]).eval()
    tap = Tap(model, "out", normalises=False)
    torch.compile(model, backend="eager")(x)
    read = torch.compile(lambda x: tap.read(model, x).features, backend="eager")
    for given in x, -x:
        torch.testing.assert_close(read(given), model.body(given.mT))
