"""Layers after a model's blocks, example inputs, and the places where a convolution would be wrong."""

import copy
import pickle

import pytest
import torch
from torch import nn

from dpr import attach_dpr, detach_dpr
from tests.hosts.net import Net, P
from tests.hosts.zoo import B, C, D, H, L, by_hand, randomise, window


class Patches(nn.Module):
    """Keeps its channels apart, and flattens each one's patches inside its head."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Linear(L // 4, D), nn.BatchNorm2d(C)
        self.head = nn.Sequential(nn.Flatten(2), nn.Dropout(), nn.Linear(4 * D, H))

    def forward(self, x):
        return {"forecast": self.head(self.norm(self.embed(x.mT.unflatten(-1, (4, -1))))).mT}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(D, D), nn.Linear(D, D)

    def forward(self, steps):
        return self.head(self.embed(steps))

    def rollout(self, steps, seen):
        for _ in range(3):
            steps = torch.cat([steps, self.head(self.embed(steps)[:, seen])[:, -1:]], 1)
        return steps


def encoder(batch_first=True):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(D, 2, 6, 0.0, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).eval()


def test_each_block_gets_a_layer_of_its_own_width(x):
    model = Net(nn.Sequential(nn.Linear(D, 6), nn.Linear(6, 4)))
    plain, layers = copy.deepcopy(model), attach_dpr(model, after="head.*")
    assert [layer.d_model for layer in layers] == [6, 4]
    assert torch.equal(model(x), plain(x))
    expected = plain.embed(x)
    for block, layer in zip(plain.head, randomise(layers), strict=True):
        expected = by_hand(layer)(block(expected))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for runs in model, compiled, pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(runs(x), expected)
    with pytest.warns(match="no DPR weights"):
        model.load_state_dict(plain.state_dict())
    assert torch.equal(model(x), plain(x))
    assert detach_dpr(model) is layers


def test_the_end_of_a_name_is_enough():
    assert len(attach_dpr(encoder(), after="linear2")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after": "block.*"}, r"no such submodule. Its lists of modules: 'layers\.\*'"),
        ({"after": "layers"}, r"pass 'layers\.\*'"),
        ({"after": "layers.*", "head": "layers.0"}, "not both"),
        ({"after": "layers.*", "d_model": [D]}, "1 sizes for 2 modules"),
        ({"after": "layers.*", "mask": "pad"}, "mask is 'pad', but 'layers.0' takes only 'src', "),
        ({"after": "layers.*", "mask": True}, "mask is True"),
        ({"head": "layers.0", "mask": "src_mask"}, "of the blocks in after"),
        ({"after": "dropout1"}, "pass d_model or example_inputs"),
        ({"after": "layers.*", "example_inputs": [1]}, "example_inputs is a list"),
        ({"head": "layers.0.self_attn.out_proj", "example_inputs": torch.ones(B, P, D)}, "no tensor passed"),
        ({"after": "layers.*", "layout": "B C L d", "example_inputs": torch.ones(B, P, D)}, "does not fit"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(options, message):
    model = encoder()
    before = pickle.dumps(model)
    with pytest.raises((TypeError, ValueError), match=message):
        attach_dpr(model, **options)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("batch_first", [True, False])
def test_layers_in_pytorchs_encoder_do_not_see_its_padding(batch_first):
    model, x = encoder(batch_first), torch.randn(B, 9, D)
    if not batch_first:
        with pytest.raises(ValueError, match="convolve across windows"):
            attach_dpr(model, after="layers.*")
    randomise(attach_dpr(model, after="layers.*", layout=None if batch_first else "L B d"))
    swap = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    with torch.no_grad():
        padded = swap(model(swap(x), src_key_padding_mask=torch.arange(9) >= torch.tensor([[9], [4]])))
        torch.testing.assert_close(padded[1:, :4], swap(model(swap(x[1:, :4]))), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("place", [{"head": "layers.1.linear2"}, {"after": "norm1", "mask": False}], ids=str)
@pytest.mark.parametrize("padding", [None, torch.arange(9) >= torch.tensor([[9], [4]])])
def test_the_encoders_fast_path_does_not_skip_a_layer_inside_it(place, padding):
    model, x = encoder(), torch.randn(B, 9, D)
    randomise(attach_dpr(model, **place))
    with torch.no_grad():
        inferred = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(inferred, model.train()(x, src_key_padding_mask=padding), atol=1e-4, rtol=1e-4)
    detach_dpr(model)
    assert model.use_nested_tensor
    assert all(layer.activation_relu_or_gelu for layer in model.layers)


def test_example_inputs_show_what_enters_the_likely_heads_and_give_the_width():
    model, x = Patches(), window()
    with pytest.raises(ValueError, match="Pass example_inputs"):
        attach_dpr(model)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    shapes = r"'head' gets \[2, 5, 4, 8\], perhaps layout='B C L d'; 'head.2' gets \[2, 5, 32\], perhaps"
    for inputs in x, (x,), {"x": x}:
        with pytest.raises(ValueError, match=f"Likely heads: {shapes} layout='B C d'"):
            attach_dpr(model, example_inputs=inputs)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(module.training for module in model.modules())
    assert attach_dpr(model, head="head", example_inputs=x).d_model == D


def test_the_default_layout_may_not_mix_channels():
    model, x = Patches().eval(), window()
    with pytest.raises(ValueError, match=r"5 tokens at 'head\.2' look like the model's channels"):
        attach_dpr(model, head="head.2", example_inputs=x)
    asked = copy.deepcopy(model)
    randomise(attach_dpr(asked, head="head.2", layout="B L d"))
    attach_dpr(model, head="head.2")
    compiled = [torch.compile(model, backend="eager", dynamic=dynamic) for dynamic in (False, True)]
    for runs in model, model, *compiled:
        with pytest.raises(ValueError, match="look like the model's channels"):
            runs(x=x)
    with pytest.raises(ValueError, match="look like the model's channels"):
        torch.export.export(model, (x,))
    model.load_state_dict(asked.state_dict())  # weights that were trained so still give their numbers
    assert torch.equal(model(x)["forecast"], asked(x)["forecast"])


def test_a_causal_layer_refuses_a_rollout_that_hides_the_history():
    model, start = Decoder(), torch.randn(B, 1, D)
    randomise(attach_dpr(model, head="head", causal=True))
    steps = model.rollout(start, slice(None))
    torch.testing.assert_close(model(steps[:, :-1]), steps[:, 1:], atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="one step at a time"):
        model.rollout(start, slice(-1, None))
    assert torch.equal(model(start), model(start))


def test_the_check_of_the_default_layout_leaves_an_exported_length_dynamic():
    model, x = Decoder(), torch.randn(B, 20, D)
    randomise(attach_dpr(model, head="head"))
    exported = torch.export.export(model, (x,), dynamic_shapes=[{1: torch.export.Dim("length", min=7)}])
    torch.testing.assert_close(exported.module()(x[:, :9]), model(x[:, :9]))
