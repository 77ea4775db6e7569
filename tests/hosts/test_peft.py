"""An adapted model that peft trains, saves and loads."""

import copy
import json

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
    with model.disable_adapter():
        assert torch.equal(case(model), before)
    trained = case(model.requires_grad_(False))  # as it will be loaded: a frozen product may round otherwise

    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="call attach_dpr on the base model first"):
        peft.PeftModel.from_pretrained(base, tmp_path)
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
        load = library("peft").PeftModel.from_pretrained
        assert torch.equal(case(load(copy.deepcopy(models[2]), tmp_path)), case(model.requires_grad_(False)))
        with pytest.raises(ValueError, match="call attach_dpr on the base model first"):
            load(build("built_in-ITransformer").model, tmp_path)


@pytest.fixture
def saved(tmp_path):
    """A trained model, whose adapter is in `tmp_path`."""
    case = build("transformers-PatchTSMixer")
    attach_dpr(model := with_lora(case.model))
    train_briefly(case, model.eval())
    model.save_pretrained(tmp_path)
    return model.requires_grad_(False)


def test_every_loader_needs_the_layer(saved, tmp_path):
    case = build("transformers-PatchTSMixer")
    with_other_adapter = with_lora(copy.deepcopy(case.model))
    for model in copy.deepcopy(case.model), with_other_adapter:
        with pytest.raises(ValueError, match="call attach_dpr on the base model first"):
            model.load_adapter(str(tmp_path), "saved")
    attach_dpr(with_other_adapter)
    with_other_adapter.load_adapter(str(tmp_path), "saved")
    with_other_adapter.set_adapter("saved", inference_mode=True)
    torch.testing.assert_close(case(with_other_adapter), case(saved))


def test_peft_alone_refuses_the_adapter(saved, tmp_path, monkeypatch):
    peft = library("peft")
    for peft_type in set(peft.PEFT_TYPE_TO_CONFIG_MAPPING) - set(peft.PeftType):
        monkeypatch.delitem(peft.PEFT_TYPE_TO_CONFIG_MAPPING, peft_type)  # as in a program without dpr
    with pytest.raises(KeyError, match="call attach_dpr on the base model"):
        peft.PeftModel.from_pretrained(build("transformers-PatchTSMixer").model, tmp_path)


def test_an_adapter_that_was_saved_as_plain_lora_loads_and_is_not_attached_too_late(saved, tmp_path):
    file, load = tmp_path / "adapter_config.json", library("peft").PeftModel.from_pretrained
    file.write_text(json.dumps(json.loads(file.read_text()) | {"peft_type": "LORA"}))
    case = build("transformers-PatchTSMixer")
    with pytest.warns(match="unexpected adapter keys"):
        without_layer = load(copy.deepcopy(case.model), tmp_path)
    with pytest.raises(ValueError, match="call attach_dpr on the base model first"):
        attach_dpr(without_layer)
    attach_dpr(case.model)
    assert torch.equal(case(load(case.model, tmp_path)), case(saved))


def test_a_model_without_dpr_can_share_the_config(tmp_path):
    peft = library("peft")
    adapted, plain, base = (build("transformers-PatchTSMixer").model for _ in range(3))
    config = peft.LoraConfig(r=2, target_modules=["fc1"])
    attach_dpr(peft.get_peft_model(adapted, config))
    peft.get_peft_model(plain, config).save_pretrained(tmp_path)
    assert peft.PeftModel.from_pretrained(base, tmp_path).modules_to_save is None
