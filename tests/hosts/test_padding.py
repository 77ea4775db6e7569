"""A layer after a block of the user's own either gets the padding mask, or refuses a padded batch."""

import json
import pickle

import pytest
import torch
from torch import nn

from dpr import attach_dpr, detach_dpr
from dpr.adapter import _restore
from tests.hosts.zoo import B, D, library, randomise

LENGTH, SHORT = 9, 4
REAL = torch.arange(LENGTH) < torch.tensor([[LENGTH], [SHORT]])
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


def additive(real):
    return torch.zeros(real.shape).masked_fill(~real, -torch.inf)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(D, D)

    def forward(self, h, mask=None):
        return self.linear(h)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Linear(D, D), Block()

    def forward(self, x, mask=None, lengths=None):
        return self.block(self.embed(x), mask)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(B, LENGTH, D)


MASKS = {
    "bool": ("mask", REAL),
    "inverted": ("~mask", ~REAL),
    "integer": ("mask", REAL.long()),
    "float": ("mask", REAL.float()),
    "inverted float": ("~mask", (~REAL).float()),
    "additive": ("mask", additive(REAL)),
    "one query": ("mask", REAL[:, None]),
    "causal": ("mask", REAL[:, None, None] & CAUSAL),
    "causal and additive": ("mask", additive(REAL[:, None, None] & CAUSAL)),
}


@pytest.mark.parametrize(("name", "mask"), MASKS.values(), ids=MASKS)
def test_a_padded_batch_is_refused_until_the_mask_is_named(x, name, mask):
    model = Stack()
    attach_dpr(model, after="block")
    with pytest.raises(ValueError, match=r"Block got 'mask'.* attach with mask='mask' if it is true at real"):
        model(x, mask)
    detach_dpr(model)
    model(x, mask)
    randomise(attach_dpr(model, after="block", mask=name))
    torch.testing.assert_close(model(x, mask)[1:, :SHORT], model(x[1:, :SHORT]))
    torch.testing.assert_close(model(x, mask)[:1], model(x[:1]))


def test_a_mask_covers_each_channel_of_its_own_row_and_must_fit():
    model, x = Stack(), torch.randn(B, B, LENGTH, D)
    randomise(attach_dpr(model, after="block", mask="mask", layout="B C L d"))
    torch.testing.assert_close(model(x, REAL)[1:, :, :SHORT], model(x[1:, :, :SHORT]))
    with pytest.raises(ValueError, match=r"'mask' has shape \[2, 9, 1\], but the tokens have \[2, 2, 9\]"):
        model(x, REAL[..., None])


@pytest.mark.parametrize(
    ("after", "inputs", "message"),
    [
        ("linear", {"mask": REAL}, "Block got 'mask'"),
        ("embed", {"lengths": REAL.sum(1)}, "Stack got 'lengths'"),
    ],
)
def test_padding_that_only_an_outer_module_knows_of_is_refused(x, after, inputs, message):
    model = Stack()
    attach_dpr(model, after=after)
    for runs in model, pickle.loads(pickle.dumps(model)), torch.compile(model, backend="eager"):
        with pytest.raises(ValueError, match=f"{message}.* after naming a module that gets the mask"):
            runs(x, **inputs)


@pytest.mark.parametrize(
    ("options", "mask"),
    [
        ({}, torch.ones_like(REAL)),
        ({}, CAUSAL),
        ({}, additive(CAUSAL).expand(B, 1, -1, -1)),
        ({"mask": False}, REAL),
        ({"kernel_sizes": (1,)}, REAL),
    ],
)
def test_a_mask_that_does_not_concern_the_layer_is_let_through(x, options, mask):
    model = Stack()
    randomise(attach_dpr(model, after="block", **options))
    assert torch.equal(model(x, mask), model(x))


def test_a_compiled_model_is_checked_and_masked_alike(x):
    checked, masked, mask = Stack(), Stack(), additive(REAL)
    randomise(attach_dpr(checked, after="block"))
    torch.testing.assert_close(torch.compile(checked, backend="eager")(x, CAUSAL), checked(x))
    randomise(attach_dpr(masked, after="block", mask="mask"))
    compiled = torch.compile(masked, fullgraph=True, backend="eager")
    for graph in compiled, torch.export.export(masked, (x, mask)).module():
        torch.testing.assert_close(graph(x, mask), masked(x, mask))


@pytest.mark.parametrize("mask", ["mask", False])
def test_a_saved_model_is_attached_with_the_mask_that_it_was_trained_with(x, mask):
    model, loaded = Stack(), Stack()
    randomise(attach_dpr(model, after="block", mask=mask))
    arguments = json.loads(model.state_dict()._metadata[""]["dpr"])
    if not mask:
        del arguments["mask"]  # as in a file of release 0.2.0
    _restore(loaded, arguments)
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded(x, REAL), model(x, REAL))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_berts_layers_are_given_its_mask(x, attention):
    transformers = library("transformers")
    sizes = {"hidden_size": D, "intermediate_size": D, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=4, attn_implementation=attention, **sizes)
    model = transformers.BertModel(config).eval()
    attach_dpr(model, after="encoder.layer.*")
    with pytest.raises(ValueError, match="BertLayer got 'attention_mask'"):
        model(inputs_embeds=x, attention_mask=REAL)
    detach_dpr(model)
    randomise(attach_dpr(model, after="encoder.layer.*", mask="attention_mask"))
    padded = model(inputs_embeds=x, attention_mask=REAL).last_hidden_state
    alone = model(inputs_embeds=x[1:, :SHORT]).last_hidden_state
    torch.testing.assert_close(padded[1:, :SHORT], alone, atol=1e-4, rtol=1e-4)
