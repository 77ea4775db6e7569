"""`select` and `add_channels` on backbones that have weights for each position."""

import pytest
import torch
from torch import nn

from dpr import PCR, DPRNet, ITransformer, attach_dpr
from tests.pcr.problems import H, L, planted, same, snapshot

BATCHES = planted(40, channels=4)
X, Y = BATCHES[0]


def fit(backbone, channels=4, **options):
    pcr, batches = PCR(backbone, experts=2, rank=2, **options), [(X[..., :channels], Y[..., :channels])]
    pcr.fit(batches, batches, channels=list("abcd")[:channels], rounds=1)
    return pcr


def dprnet(channels):
    torch.manual_seed(0)
    net = DPRNet(L, H, channels, d_model=8, patch_length=4, stride=4)
    net.revin.weight.data.uniform_(0.5, 2)
    net.revin.bias.data.normal_()
    return net


class ThirdIsDoubled(nn.Module):
    """Takes any number of channels, and so never complains."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(L, H)

    def forward(self, x):
        return self.head(x.mT).mT * (1 + (torch.arange(x.shape[2]) == 2))


def test_dprnets_own_weights_follow_the_selection():
    pcr = fit(dprnet(4))
    forecast = pcr(X)
    assert (forecast - Y).square().mean() == pytest.approx(pcr.report["validation_mse"], rel=1e-3)
    for order in ([3, 2, 0, 1], [2]):
        chosen = pcr.select([pcr.channels[index] for index in order])
        torch.testing.assert_close(chosen(X[..., order]), forecast[..., order])
    assert torch.equal(pcr(X), forecast)


def test_dprnet_takes_new_channels_in_any_order():
    forecast, order = fit(dprnet(3), 3)(X[..., :3]), [3, 1]
    in_order = fit(dprnet(3), 3).add_channels(BATCHES, list("abcd"))
    shuffled = fit(dprnet(3), 3).add_channels([(X[..., order], Y[..., order])], ["d", "b"])
    torch.testing.assert_close(shuffled(X), in_order(X))
    torch.testing.assert_close(shuffled(X)[..., :3], forecast)


def test_any_other_such_backbone_keeps_its_order():
    pcr = PCR(ThirdIsDoubled(), experts=2, rank=2, head="head")
    pcr.load_state_dict(fit(ThirdIsDoubled(), 3, head="head").state_dict())
    before = snapshot(pcr)
    for names in ("cba", "c"):
        with pytest.raises(ValueError, match="by its position"):
            pcr.select(list(names))
    with pytest.raises(ValueError, match="by its position"):
        pcr.add_channels(BATCHES, list("dabc"))
    assert same(before, pcr)
    assert pcr.add_channels(BATCHES, list("abcd")).select(list("abcd")).channels == tuple("abcd")


def test_a_position_that_only_new_channels_reach_is_found():
    pcr = fit(ThirdIsDoubled(), 2, head="head")
    assert not pcr.report["by_position"]
    assert pcr.add_channels(BATCHES, list("abcd")).report["by_position"]


def test_attention_across_channels_has_no_order_but_a_convolution_has():
    torch.manual_seed(0)
    model = ITransformer(L, H, 4, d_model=8, num_layers=1, num_heads=2, hidden=8)
    assert not fit(model).report["by_position"]
    for parameter in attach_dpr(model, kernel_sizes=(3,)).parameters():
        parameter.data.normal_()
    assert fit(model).report["by_position"]
