"""An adapted model that transformers trains, saves and loads."""

import copy

import numpy as np
import pytest
import torch

from dpr import attach_dpr, detach_dpr
from dpr.adapter import load_pretrained
from tests.hosts.zoo import (
    H,
    build,
    library,
    randomise,
)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("place", [{}, {"after": "encoder.block.*"}], ids=str)
def test_a_half_precision_host_saves_and_loads_its_layers_in_fp32(dtype, place, tmp_path):
    case = build("chronos-Bolt")
    layer = randomise(attach_dpr(case.model.eval().to(dtype), **place))
    case.model.save_pretrained(tmp_path)
    for options in {}, {"dtype": dtype}:
        loaded = load_pretrained(type(case.model), tmp_path, use_kernels=False, **options)
        assert loaded.dtype == dtype
        torch.testing.assert_close(loaded.dpr.state_dict(), layer.state_dict(), atol=0, rtol=0)


def test_transformers_trains_resumes_saves_and_reloads(tmp_path):
    transformers, case = library("transformers"), build("transformers-PatchTST")
    kind, resumed = type(case.model), copy.deepcopy(case.model)
    data = [{"past_values": x, "future_values": x[:H]} for x in case.kwargs["past_values"]]
    options = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=1, learning_rate=0.1, report_to="none"
    )
    for model, checkpoint in (case.model, None), (resumed, str(tmp_path / "checkpoint-1")):
        attach_dpr(model, num_patterns=np.int64(3), kernel_sizes=(3,), causal=True)
        transformers.Trainer(model, options, train_dataset=data).train(checkpoint)
    assert case.model.dpr.gamma != 0
    torch.testing.assert_close(case(resumed.eval()), case(case.model.eval()), atol=1e-4, rtol=1e-4)

    with pytest.raises(ValueError, match="has DPR: load it with load_pretrained"):
        kind.from_pretrained(tmp_path / "checkpoint-2", use_kernels=False)
    case.model.save_pretrained(tmp_path / "shards", max_shard_size=2000)
    loaded = load_pretrained(kind, tmp_path / "shards", use_kernels=False)
    assert torch.equal(case(loaded), case())
    detach_dpr(loaded)
    loaded.save_pretrained(tmp_path / "bare")
    assert type(loaded) is kind
    assert torch.equal(case(kind.from_pretrained(tmp_path / "bare", use_kernels=False)), case(loaded))


@pytest.mark.parametrize("name", ["PatchTST", "Informer"])
def test_transformers_loads_a_subclass_that_attaches(name, tmp_path, nan_filled):
    case = build(f"transformers-{name}")

    class Adapted(type(case.model)):
        def __init__(self, config):
            super().__init__(config)
            attach_dpr(self)

    case.model.eval().save_pretrained(tmp_path)
    model = Adapted.from_pretrained(tmp_path, use_kernels=False)
    assert torch.equal(case(model), case())
    randomise(model.dpr)
    model.save_pretrained(tmp_path)
    for kind in Adapted, type(case.model):
        assert torch.equal(case(load_pretrained(kind, tmp_path, use_kernels=False)), case(model))
