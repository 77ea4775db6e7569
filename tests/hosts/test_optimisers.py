"""Optimisers that know nothing of the adapter."""

import copy
import gc
import pickle
from collections import OrderedDict
from weakref import WeakSet

import pytest
import torch
from torch.optim import optimizer

from dpr import attach_dpr, detach_dpr
from dpr.hosts import optimiser_hook
from tests.hosts.net import Net


def test_an_optimiser_that_would_never_train_the_layer_raises(x):
    def step(optimiser):
        model(x).sum().backward()
        optimiser.step()

    model = Net()
    early = torch.optim.SGD(model.parameters(), 0.01)
    step(early)
    attach_dpr(model, head="head")
    step(torch.optim.SGD(Net().parameters()))
    with pytest.raises(RuntimeError, match="make the optimiser after attach_dpr"):
        step(early)
    its_own = torch.optim.SGD(model.dpr.parameters(), 0.01)
    step(early)
    step(its_own)
    assert model.dpr.gamma != 0
    del its_own
    step(torch.optim.SGD(model.head.parameters()))  # a trained layer may be left alone

    detach_dpr(model)
    layer = attach_dpr(model, head="head")
    with pytest.raises(RuntimeError, match="make the optimiser after attach_dpr"):
        step(early)
    layer.requires_grad_(False)
    step(early)


def train(model, optimiser, x, step=None):
    """Through a closure, as Lightning does, and under a scheduler, which counts the groups."""

    def closure():
        optimiser.zero_grad()
        model(x).square().mean().backward()

    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: 1 / (1 + done))
    for _ in range(3):
        step(closure) if step else optimiser.step(closure)
        schedule.step()
    return model.state_dict()


def in_two_groups(model, decay):
    rest = [p for name, p in model.named_parameters() if not name.startswith("dpr.")]
    return [{"params": rest}, {"params": model.dpr.parameters(), "weight_decay": decay}]


@pytest.mark.parametrize(
    ("kind", "options"), [("Adam", {}), ("Adam", {"fused": True}), ("SGD", {"momentum": 0.9}), ("AdamW", {})]
)
def test_coupled_decay_spares_the_layer_and_nothing_else(x, kind, options):
    def made(parameters):
        return getattr(torch.optim, kind)(parameters, lr=0.01, weight_decay=0.1, **options)

    model = Net()
    attach_dpr(model, head="head")
    spared, decayed, *copies = (copy.deepcopy(model) for _ in range(3))
    spared, decayed = (
        train(m, made(in_two_groups(m, decay)), x) for m, decay in ((spared, 0), (decayed, 0.1))
    )
    assert not torch.equal(spared["dpr.basis"], decayed["dpr.basis"])
    for each in *copies, pickle.loads(pickle.dumps(model)), model:
        optimiser = made(each.parameters())
        expected = decayed if kind == "AdamW" else spared
        torch.testing.assert_close(train(each, optimiser, x), expected, atol=0, rtol=0)
        assert [group["weight_decay"] for group in optimiser.state_dict()["param_groups"]] == [0.1]


def test_a_compiled_step_is_checked_and_spares_the_layer_too(x):
    def compiled(optimiser):
        step = torch.compile(lambda: optimiser.step(), backend="eager")
        return lambda closure: (closure(), step())

    model = Net()
    early = torch.optim.SGD(model.parameters())
    attach_dpr(model, head="head")
    with pytest.raises(RuntimeError, match="make the optimiser after attach_dpr"):
        train(model, early, x, compiled(early))
    twin = copy.deepcopy(model)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    expected = train(twin, torch.optim.SGD(in_two_groups(twin, 0), 0.1, weight_decay=0.1), x)
    torch.testing.assert_close(train(model, optimiser, x, compiled(optimiser)), expected)


@pytest.fixture
def global_hooks(monkeypatch):
    """PyTorch's hooks on all optimisers, as in a process where no other test has left an adapter."""
    monkeypatch.setattr(optimizer, "_global_optimizer_pre_hooks", hooks := OrderedDict())
    monkeypatch.setattr(optimiser_hook, "_LAYERS", WeakSet())
    monkeypatch.setattr(optimiser_hook, "_handle", None)
    return hooks


def adapted():
    attach_dpr(model := Net(), head="head")
    return model


def test_the_one_hook_goes_with_the_last_adapter(global_hooks):
    for _ in range(2):
        first, second = adapted(), adapted()
        twin = copy.deepcopy(first)
        for model in first, second, twin:
            assert len(global_hooks) == 1
            detach_dpr(model)
        assert not global_hooks


def test_the_hook_goes_with_a_model_that_is_dropped(global_hooks):
    model = adapted()
    assert global_hooks
    del model
    gc.collect()
    assert not global_hooks


def test_a_model_that_is_collected_during_a_step_does_not_break_it(global_hooks):
    def drop_the_model(*_):
        models.clear()
        gc.collect()

    models = [adapted()]
    optimizer.register_optimizer_step_pre_hook(drop_the_model)
    optimizer.register_optimizer_step_pre_hook(lambda *_: models.append("the next hook ran"))
    torch.optim.SGD(Net().parameters()).step()
    assert models == ["the next hook ran"]


@pytest.mark.parametrize(
    "lose", [lambda m: delattr(m, "dpr"), lambda m: setattr(m, "dpr", torch.nn.Identity())]
)
def test_a_model_that_lost_its_layer_troubles_no_optimiser(global_hooks, x, lose):
    model, other = adapted(), Net()
    lose(model)
    before = other.head.weight.clone()
    train(other, torch.optim.SGD(other.parameters(), 0.1, weight_decay=0.1), x)
    assert not torch.equal(other.head.weight, before)
    torch.optim.SGD(model.parameters()).step()
    detach_dpr(model)
    assert not global_hooks


def test_ordinary_use_does_not_scan_the_heap(x, monkeypatch):
    monkeypatch.delattr(gc, "get_objects")
    model, other = adapted(), Net()
    for each in other, model:
        train(each, torch.optim.SGD(each.parameters(), 0.1), x)
    assert detach_dpr(model).gamma != 0
