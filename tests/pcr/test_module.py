import copy
import io
import json

import pytest
import safetensors.torch
import torch

from dpr import PCR, PatchTST, attach_dpr
from dpr.pcr import ROUTINGS
from tests.hosts.zoo import TRACES_COPIES
from tests.pcr.problems import H, L, fitted, mse, planted, same, silent_backbone, snapshot

X = planted(seed=3)[0][0]


def patchtst():
    torch.manual_seed(0)
    return PatchTST(L, H, 6, d_model=8, num_layers=1, num_heads=2, hidden=8, patch_length=4, stride=4).eval()


def test_a_fresh_pcr_is_its_backbone():
    pcr = PCR(patchtst())
    assert torch.equal(pcr(X), patchtst()(X))
    with pytest.raises(RuntimeError, match="call fit"):
        pcr.select(["a"])


def test_the_forecast_is_the_papers_formula():
    backbone, seen = patchtst(), []
    pcr = fitted(backbone)
    pcr.correction.alpha.fill_(0.3)  # nothing is cached
    backbone.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    frozen, parts = backbone(X), pcr.correction
    mixed = torch.einsum("ce,erh,erf,bcf->bhc", pcr.weights, parts.up, parts.down, seen[0])
    deviation = X.std(1, correction=0, keepdim=True)
    torch.testing.assert_close(pcr(X), frozen + 0.3 * deviation * mixed, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("change", ["hook", "adapter", "normalises"])
def test_a_built_in_model_that_was_changed_is_corrected_as_it_was_fitted(change):
    backbone = patchtst()
    if change == "hook":
        backbone.register_forward_hook(lambda _, __, forecast: 3 * forecast)
    if change == "adapter":
        for parameter in attach_dpr(backbone).parameters():
            parameter.data.normal_()
    pcr = PCR(backbone, routing="global", normalises=False if change == "normalises" else None)
    batches = [(3 * x, y) for x, y in planted(40)]
    report = pcr.fit(batches, batches, rounds=1)
    assert mse(pcr, batches) == pytest.approx(report["validation_mse"], rel=1e-3)


@pytest.mark.parametrize("routing", ["persistent", "global", "identity-input"])
def test_the_state_and_the_names_survive(routing):
    pcr = fitted(patchtst(), {"channels": ["é", 'a,"b', "", "\n", "0", "ab"]}, routing=routing)
    fresh = PCR(patchtst(), **json.loads(json.dumps(pcr.options)))
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(pcr.state_dict())))
    file = io.BytesIO()
    torch.save(pcr, file)
    file.seek(0)
    for other in (fresh, copy.deepcopy(pcr), torch.load(file, weights_only=False)):
        assert torch.equal(other(X), pcr(X))
        assert (other.channels, other.report) == (pcr.channels, pcr.report)
    torch.testing.assert_close(fresh.to(torch.float64)(X.double()).float(), pcr(X), atol=1e-4, rtol=1e-4)
    assert fresh.channels == pcr.channels


@pytest.mark.parametrize("options", [{"k": 1}, {"normalises": True}], ids=str)
def test_a_state_of_other_options_is_refused_whole(options):
    pcr = fitted(fit={"rounds": 1}, routing="random", **options)
    before = snapshot(pcr)
    with pytest.raises(ValueError, match="the state is of a PCR with"):
        pcr.load_state_dict(fitted(fit={"rounds": 1}, routing="random").state_dict())
    assert same(before, pcr)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_backbone_keeps_its_dtype(dtype):
    pcr, batches = PCR(silent_backbone().to(dtype)), [(x.to(dtype), y) for x, y in planted()]
    pcr.fit(batches, batches, rounds=2)
    assert pcr(batches[0][0]).dtype == dtype
    assert mse(pcr, batches) < 0.02


def test_it_compiles():
    pcr = fitted(patchtst())
    compiled = torch.compile(pcr, backend="aot_eager", fullgraph=TRACES_COPIES)
    torch.testing.assert_close(compiled(X), pcr(X))
    assert compiled.channels == pcr.channels


@pytest.mark.parametrize("routing", ["persistent", "identity-input"])
def test_select_follows_the_names(routing):
    pcr = fitted(routing=routing)
    torch.testing.assert_close(pcr.select(["d", "a"])(X[..., [3, 0]]), pcr(X)[..., [3, 0]])
    with pytest.raises(ValueError, match="no weights for channel 'z'"):
        pcr.select(["a", "z"])
    with pytest.raises(ValueError, match="1 channels, but this PCR has weights for 6"):
        pcr(X[..., :1])


@pytest.mark.parametrize("routing", ROUTINGS)
def test_add_channels_changes_nothing_else(routing):
    pcr = fitted(routing=routing)
    before, forecast, batches = snapshot(pcr.correction), pcr(X), planted(channels=3, seed=4)
    batches[0][1][::2] = torch.nan
    pcr.add_channels(batches, ["x", "y", "b"])
    assert pcr.channels == (*"abcdef", "x", "y")
    for name, tensor in snapshot(pcr.correction).items():
        assert torch.equal(
            tensor[:6] if name in ("alpha", "validated", "weights", "offsets") else tensor, before[name]
        )
    assert torch.equal(pcr.select(list("abcdef"))(X), forecast)
    if routing in ("persistent", "grouped"):
        assert mse(pcr.select(["x", "y"]), planted(channels=2, seed=5)) < 0.02
    torch.testing.assert_close(pcr.weights.sum(1), torch.ones(8))


def test_a_known_channel_under_a_new_name_gets_the_same_weights():
    held_out = planted(100, seed=1)  # the last third
    pcr = fitted(patchtst()).add_channels(planted() + held_out, list("uvwxyz"))
    torch.testing.assert_close(pcr.weights[6:], pcr.weights[:6], atol=1e-3, rtol=0)
