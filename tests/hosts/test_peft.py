"""An adapted model that peft trains, saves and loads."""

import copy

import pytest
import torch

from dpr import attach_dpr, detach_dpr
from tests.hosts.zoo import (
    D,
    build,
    library,
)


def with_lora(model, **options):
    peft = library("peft")
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ["fc1"]} | options))


def train_briefly(case, model):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        case(model).square().mean().backward()
        optimiser.step()


@pytest.mark.parametrize("peft_first", [True, False])
@pytest.mark.parametrize(
    ("place", "options"),
    [
        ({}, {}),
        ({}, {"modules_to_save": ["dpr"]}),
        ({}, {"modules_to_save": ["head"]}),
        ({"after": "mixers.*"}, {}),
        ({"after": "fc1"}, {}),
        (
            {"head": "head.base_forecast_block", "layout": "B C (L d)", "d_model": D},
            {"target_modules": ["base_forecast_block"]},
        ),
    ],
    ids=str,
)
def test_peft_trains_saves_loads_and_merges_the_layer(peft_first, place, options, tmp_path):
    case, peft = build("transformers-PatchTSMixer"), library("peft")
    base, before = copy.deepcopy(case.model.eval()), case()
    if peft_first:
        layer = attach_dpr(model := with_lora(case.model, **options), **place)
    else:
        layer, model = attach_dpr(case.model, **place), with_lora(case.model, **options)
    train_briefly(case, model.eval())
    assert all(p.any() for name, p in layer.named_parameters() if name.endswith("gamma"))
    trained = case(model)
    with model.disable_adapter():
        assert torch.equal(case(model), before)

    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="call attach_dpr on the base model first"):
        attach_dpr(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), **place)
    attach_dpr(base, **place)
    assert torch.equal(case(peft.PeftModel.from_pretrained(base, tmp_path)), trained)
    merged = model.merge_and_unload()
    torch.testing.assert_close(case(merged.forward), trained, atol=1e-3, rtol=1e-3)
    assert detach_dpr(merged) is layer


def test_lora_weights_without_dpr_load_onto_a_model_with_it(tmp_path):
    case, peft = build("transformers-PatchTSMixer"), library("peft")
    model = with_lora(copy.deepcopy(case.model), init_lora_weights=False).eval()
    bare = attach_dpr(model).state_dict(prefix="base_model.model.dpr.")
    model.load_state_dict({key: x for key, x in model.state_dict().items() if ".dpr." not in key} | bare)
    detach_dpr(model)
    model.save_pretrained(tmp_path)
    attach_dpr(case.model)
    loaded = peft.PeftModel.from_pretrained(case.model, tmp_path, is_trainable=True).eval()
    assert torch.equal(case(loaded), case(model))
    with pytest.raises(RuntimeError, match="call attach_dpr on the model that peft returns"):
        train_briefly(case, loaded)


def test_peft_on_any_other_model_keeps_the_layer_or_names_the_cure(tmp_path):
    case, lora = build("built_in-ITransformer"), {"target_modules": ["head"]}
    models = [copy.deepcopy(case.model.eval()) for _ in range(3)]
    for model in models:
        attach_dpr(model)
    with pytest.raises(RuntimeError, match="put 'dpr' in the modules_to_save"):
        train_briefly(case, with_lora(models[0], **lora))
    listed, late = with_lora(models[1], modules_to_save=["dpr"], **lora), with_lora(case.model, **lora)
    attach_dpr(late)
    for model in listed, late:
        train_briefly(case, model)
        assert model.dpr.gamma != 0
        model.save_pretrained(tmp_path)
        loaded = library("peft").PeftModel.from_pretrained(copy.deepcopy(models[2]), tmp_path)
        assert torch.equal(case(loaded), case(model))
