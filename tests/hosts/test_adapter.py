"""Where `attach_dpr` puts the layer in a model of the user's own, and what it refuses."""

import copy
import pickle

import pytest
import torch
from torch import nn

from dpr import DPRNet, attach_dpr, detach_dpr
from tests.hosts.net import Net, P
from tests.hosts.zoo import B, C, D, H, L, build, by_hand, randomise


@pytest.mark.parametrize(
    ("layout", "arrange"),
    [
        (None, lambda h: h),
        ("B C L d", lambda h: torch.cat([h, h], -1)[..., :D]),
        ("BNDP", lambda h: h.mT),
        ("... d L", lambda h: h.mT.contiguous()),
        ("L (B C) d", lambda h: h.flatten(0, 1).transpose(0, 1).contiguous()),
        ("B d L C", lambda h: h.permute(0, 3, 2, 1)),
        ("B C (L d)", lambda h: h.flatten(2)),
        ("B (d L) C", lambda h: h.mT.flatten(2).mT),
    ],
)
def test_each_layout_gets_the_right_axes_and_keeps_its_strides(x, layout, arrange):
    model = Net(nn.Identity(), arrange)
    before = model(x)
    layer = attach_dpr(model, head="head", layout=layout, d_model=D)
    assert torch.equal(model(x), before)
    assert model(x).stride() == before.stride()
    randomise(layer)
    outputs = model(x), arrange(by_hand(layer)(model.embed(x)))
    torch.testing.assert_close(*outputs)
    weights, dy = [*model.embed.parameters(), *layer.parameters()], torch.randn(before.shape)
    torch.testing.assert_close(*[torch.autograd.grad(y, weights, dy) for y in outputs], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("layout", "rows"), [("B d", B), ("(B C) d", B * C)])
def test_windows_never_mix(layout, rows):
    model, x = Net(), torch.randn(rows, D)
    randomise(attach_dpr(model, head="head", layout=layout, kernel_sizes=(3,)))
    torch.testing.assert_close(model(x)[:1], model(x[:1]))


def test_an_expanded_input_and_a_call_by_keyword(x):
    model = Net(arrange=lambda h: h[:, :1].expand_as(h))
    layer = randomise(attach_dpr(model, head=model.head))
    expected = nn.functional.linear(layer(model.arrange(model.embed(x))), *model.head.parameters())
    torch.testing.assert_close(model(x), expected)
    assert torch.equal(model.head(input=x), model.head(x))


def test_a_decorated_head_takes_its_input_by_keyword(x):
    class Masked(nn.Linear):
        @torch.enable_grad()
        def forward(self, hidden, mask=1):
            return super().forward(hidden) * mask

    model = Net(Masked(D, 2))
    randomise(attach_dpr(model, head="head"))
    call = torch.compile(lambda x: model.head(mask=2, hidden=x), fullgraph=True, backend="eager")
    assert torch.equal(call(x), 2 * model.head(x))


def test_a_lazy_head_is_refused_until_it_has_run(x):
    model = Net(nn.LazyLinear(2))
    with pytest.raises(ValueError, match="call the model once"):
        attach_dpr(model, head="head", d_model=D)
    before = model(x)
    randomise(attach_dpr(model, head="head"))
    assert not torch.allclose(model(x), before)


def test_the_layer_takes_the_heads_width_device_and_dtype():
    model = Net(nn.Sequential(nn.Dropout(), nn.Conv1d(6, 2, 1))).to("meta", torch.float64)
    layer = attach_dpr(model, head="head", layout="B d L")
    assert layer is model.dpr
    assert (layer.d_model, layer.gamma.device.type, layer.gamma.dtype) == (6, "meta", torch.float64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"Net is not a known forecaster.*Likely heads: 'head' \(Linear in_features=8"),
        ({"head": "tail"}, "no such submodule. Likely heads: 'head'"),
        ({"head": 3}, "head is 3"),
        ({"head": "head", "layout": "B L"}, "should name d"),
        ({"head": "head", "layout": "B (L d"}, "should name d"),
        ({"head": "head", "layout": "(B L) d"}, "may join only"),
        ({"head": "head", "layout": "B C (L d)"}, "pass d_model"),
        ({"head": "head", "num_patterns": 0}, "num_patterns"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(options, message):
    model = Net()
    before = pickle.dumps(model)
    with pytest.raises((TypeError, ValueError), match=message):
        attach_dpr(model, **options)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "spare"}, "never called head 'spare'"),
        ({"head": "head", "layout": "B L d"}, "does not fit layout 'B L d'"),
        ({"head": "head", "layout": "B C d L", "d_model": D}, "with d = 8"),
    ],
)
def test_a_wrong_place_fails_at_the_first_call(x, options, message):
    model = Net()
    attach_dpr(model, **options)
    with pytest.raises((RuntimeError, ValueError), match=message):
        model(x)


def test_a_head_replaced_later_does_not_lose_the_adapter_in_silence(x):
    model = Net()
    attach_dpr(model, head="head")
    model.head = nn.Linear(D, 1)
    with pytest.raises(RuntimeError, match="'head' was replaced"):
        model(x)
    detach_dpr(model)
    assert model(x).shape == (B, C, P, 1)


def test_attaching_twice_is_refused_and_detaching_leaves_no_trace():
    model = build("built_in-PatchTST").model
    before = repr(model), [(type(m), set(vars(m))) for m in model.modules()]
    layer = attach_dpr(model)
    for again in model, nn.DataParallel(model), DPRNet(L, H, C, d_model=D):
        with pytest.raises(ValueError, match="already has DPR"):
            attach_dpr(again)
    assert detach_dpr(nn.DataParallel(model)) is layer
    assert (repr(model), [(type(m), set(vars(m))) for m in model.modules()]) == before
    assert model._forward_hooks == model._forward_pre_hooks == model._load_state_dict_pre_hooks == {}
    with pytest.raises(ValueError, match="no attached DPR"):
        detach_dpr(model)


def test_an_initialiser_knows_the_head_and_leaves_the_layer_alone(x):
    def initialise(module):
        if type(module) is nn.Linear:
            nn.init.eye_(module.weight)

    plain = Net()
    model = copy.deepcopy(plain)
    layer = attach_dpr(model, head="head")
    assert torch.equal(model.apply(initialise)(x), plain.apply(initialise)(x))
    randomise(layer)
    assert not torch.allclose(model(x), plain(x))


def test_a_known_host_is_found_in_subclasses_and_wrappers():
    case = build("built_in-ITransformer")
    case.model.__class__ = type("Mine", (type(case.model),), {})
    model = nn.Sequential(nn.DataParallel(case.model), nn.Identity())
    layer = attach_dpr(model)
    assert layer is case.model.dpr
    assert [key for key in model.state_dict() if "gamma" in key] == ["0.module.dpr.gamma"]
    detach_dpr(model)
    model.append(build("built_in-PatchTST").model)
    with pytest.raises(ValueError, match=r"holds 2 known forecasters.*'2\.head'"):
        attach_dpr(model)
    assert attach_dpr(model, head="0.head").kernel_sizes == (1,)


def test_a_sequential_does_not_call_the_layer_as_a_step(x):
    model = nn.Sequential(nn.Linear(D, D), nn.Linear(D, D))
    first, last = model
    layer = randomise(attach_dpr(model, head=model[-1]))
    expected = nn.functional.linear(layer(first(x)), last.weight, last.bias)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for runs in model, model[:], pickle.loads(pickle.dumps(model)), compiled:
        assert torch.equal(runs(x), expected)
    assert (len(model), model[-1]) == (2, last)
    assert "dpr.gamma" in model.state_dict()
    detach_dpr(model)
    assert type(model) is nn.Sequential


def test_nor_does_a_module_list(x):
    class Steps(nn.ModuleList):
        def forward(self, x):
            return [step(x) for step in (*self, *self[1:])]

    model = Steps([nn.Linear(D, 2), nn.Linear(D, 3)])
    before = model(x)
    attach_dpr(model, head="*")
    torch.testing.assert_close(model(x), before, atol=0, rtol=0)
