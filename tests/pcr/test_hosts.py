import json

import pytest
import torch
from torch import nn

import tests.hosts.conftest  # noqa: F401  (it puts the host libraries on the path)
from dpr import PCR
from tests.hosts import zoo
from tests.pcr.problems import H, L, mse, planted


class Custom(nn.Module):
    """Takes a second argument, and has a head of its own naming."""

    def __init__(self):
        super().__init__()
        self.body, self.last = nn.Linear(L, 20), nn.Linear(20, H)

    def forward(self, x, shift=0.0):
        return self.last(self.body(x.mT)).mT + shift


def test_a_users_model_exports_with_a_dynamic_batch():
    torch.manual_seed(0)
    pcr, x = PCR(Custom(), head="last", layout="B C d"), planted(seed=3)[0][0]
    pcr.fit(planted(), planted(seed=1), rounds=1)
    program = torch.export.export(pcr, (x,), dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    assert pcr.alpha > 0
    torch.testing.assert_close(program.module()(x[:3]), pcr(x[:3]))


def test_a_users_model_is_called_with_its_own_arguments():
    torch.manual_seed(0)
    model = Custom()
    pcr = PCR(model, rank=6, head=model.last, layout="B C d")
    batches = [((x, 3.0), y + 3) for x, y in planted()]
    pcr.fit(batches, batches, rounds=1)
    restored = PCR(model, **json.loads(json.dumps(pcr.options)))
    restored.load_state_dict(pcr.state_dict())
    assert mse(lambda x: restored(x, shift=1.0) - 1, planted(seed=1)) < 0.1 * mse(model, planted(seed=1))


def test_a_loaded_pcr_keeps_the_normalisation_that_its_fit_measured():
    torch.manual_seed(0)
    pcr = PCR(Custom(), head="last", routing="global")
    pcr.fit(planted(40), planted(40), rounds=1)
    restored, calls, x = PCR(Custom(), **pcr.options), [], planted(1)[0][0]
    restored.load_state_dict(pcr.state_dict())
    restored.backbone.body.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(restored(x), pcr(x))
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_backbone_may_keep_tensors_that_have_a_gradient():
    model, x = Custom(), planted(1)[0][0]
    nn.utils.weight_norm(model.body)
    model.latest = model(x)
    assert torch.equal(PCR(model, head="last")(x), model.latest)


@pytest.mark.parametrize("host", ["basicts-PatchTST", "basicts-iTransformer"])
def test_a_third_party_model_is_corrected(host):
    case = zoo.build(host)
    pcr, targets = PCR(case.model), torch.randn(zoo.B, zoo.H, zoo.C)
    batches = [({"inputs": case.args[0], **case.kwargs}, targets)]
    report = pcr.fit(batches, batches, rounds=1)
    assert (case(pcr) - targets).square().mean() == pytest.approx(report["validation_mse"], abs=1e-5)
    assert report["validation_mse"] < 0.5 * report["frozen_validation_mse"]
