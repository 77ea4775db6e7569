"""An adapted model's checkpoints and copies."""

import copy
import pickle

import pytest
import torch
from torch import nn

from dpr import attach_dpr, detach_dpr
from tests.hosts.net import Net
from tests.hosts.zoo import randomise


@pytest.mark.parametrize("nested", [False, True])
def test_an_old_checkpoint_loads_strictly_and_gives_its_old_outputs(x, nested):
    model = nn.Sequential(nn.DataParallel(Net())) if nested else Net()
    old, before = copy.deepcopy(model.state_dict()), model(x)
    layer = attach_dpr(model, head="0.head" if nested else "head")
    model.load_state_dict(old)
    randomise(layer)
    new, after = copy.deepcopy(model.state_dict()), model(x)
    model.load_state_dict(dict(list(old.items())[:1]), strict=False)
    assert torch.equal(model(x), after)
    with pytest.warns(match="no DPR weights"):
        model.load_state_dict(old)
    assert torch.equal(model(x), before)
    model.load_state_dict(new)
    assert torch.equal(model(x), after)
    with pytest.raises(RuntimeError, match=r"Missing key.*dpr\.basis"):
        model.load_state_dict({key: value for key, value in new.items() if "basis" not in key})
    detach_dpr(model)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*dpr\.basis"):
        model.load_state_dict(new)


@pytest.mark.parametrize("assign", [False, True])
def test_an_old_checkpoint_fills_a_model_built_without_memory(x, assign, nan_filled):
    trained, model = Net(), Net().to("meta")
    attach_dpr(model, head="head")
    (model if assign else model.to_empty(device="cpu")).load_state_dict(trained.state_dict(), assign=assign)
    assert torch.equal(model(x), trained(x))


def test_a_copy_uses_its_own_layer(x):
    model = Net()
    before = model(x)
    attach_dpr(model, head="head")
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        randomise(other.dpr)
        assert not torch.equal(other.head(x), model.head(x))
        detach_dpr(other)
        assert torch.equal(other(x), before)
    assert torch.equal(model(x), before)


def test_each_model_of_a_parent_has_its_own_layer(x):
    parent = nn.ModuleList([Net(), Net()])
    before = [model(x) for model in parent]
    layers = [attach_dpr(model, head="head") for model in parent]
    randomise(layers[0])
    restored = copy.deepcopy(parent)
    randomise(restored[0].dpr)
    restored.load_state_dict(parent.state_dict())
    assert torch.equal(restored[0](x), parent[0](x))
    assert [torch.equal(model(x), y) for model, y in zip(restored, before, strict=True)] == [False, True]
    with pytest.raises(ValueError, match="2 attached DPR layers: pass one"):
        detach_dpr(parent)
    assert [detach_dpr(model) for model in parent] == layers

    attach_dpr(parent, head="0.head")
    with pytest.raises(ValueError, match="already has DPR"):
        attach_dpr(parent[0], head="head")


@pytest.mark.parametrize(("dtype", "kept"), [(torch.float16, torch.float32), (torch.float64, torch.float64)])
def test_a_later_cast_takes_the_layer_along_but_not_below_fp32(x, dtype, kept):
    model = Net()
    layer = randomise(attach_dpr(model, head="head"))
    expected = model(x).to(dtype)
    torch.testing.assert_close(model.to(dtype)(x.to(dtype)), expected, atol=0.02, rtol=0)
    assert {p.dtype for p in layer.parameters()} == {kept}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cast_first", [True, False])
def test_the_layer_of_a_half_precision_host_trains_in_fp32(x, dtype, cast_first):
    model = Net().to(dtype if cast_first else torch.float32).requires_grad_(False)
    layer = attach_dpr(model, head="head", gamma=0.5)
    basis, optimiser = layer.basis.clone(), torch.optim.AdamW(layer.parameters(), 1e-3, weight_decay=0)
    assert model.to(dtype)(x.to(dtype)).dtype == dtype
    assert torch.equal(layer.basis, basis)
    model(x.to(dtype)).float().square().sum().backward()
    optimiser.step()
    assert layer.tau != 1
    assert all(p.isfinite().all() for p in layer.parameters())
    model.load_state_dict({key: value.to(dtype) for key, value in model.state_dict().items()}, assign=True)
    assert {p.dtype for p in layer.parameters()} == {torch.float32}


def test_a_half_type_that_is_asked_for_is_kept():
    layer = attach_dpr(Net(), head="head", dtype=torch.bfloat16)
    assert layer.to("cpu").gamma.dtype == torch.bfloat16


def test_a_parametrised_head_keeps_and_loses_the_adapter_apart_from_its_parametrisation(x):
    model = Net()
    before = model(x)
    randomise(attach_dpr(model, head="head"))
    after = model(x)
    nn.utils.parametrizations.weight_norm(model.head)
    torch.testing.assert_close(copy.deepcopy(model).apply(lambda _: None)(x), after)
    detach_dpr(model)
    torch.testing.assert_close(model(x), before)
    assert type(nn.utils.parametrize.remove_parametrizations(model.head, "weight")) is nn.Linear
