"""Lightning's checkpoints of an adapted module."""

import pytest
import torch

from dpr import attach_dpr
from dpr.adapter import load_lightning
from tests.hosts.zoo import QUIET, build, library, randomise


@pytest.mark.parametrize("place", [{"causal": True, "kernel_sizes": (3,)}, {"after": "embed"}], ids=str)
def test_a_lightning_checkpoint_loads_with_its_adapter(place, tmp_path):
    lightning = library("pytorch_lightning")

    class Module(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.save_hyperparameters()
            self.net = build(name).model

    case, module = build("built_in-ITransformer"), Module("built_in-ITransformer")
    randomise(attach_dpr(module.net, **place))
    trainer = lightning.Trainer(**QUIET)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = load_lightning(Module, tmp_path / "last.ckpt", weights_only=True)
    assert type(loaded) is Module
    assert torch.equal(case(loaded.net.eval()), case(module.net.eval()))
