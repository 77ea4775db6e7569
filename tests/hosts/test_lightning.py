"""Lightning's checkpoints of an adapted module."""

import pytest
import torch

from dpr import attach_dpr
from dpr.adapter import load_lightning
from tests.hosts.net import Net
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


@pytest.fixture
def module():
    class Module(library("pytorch_lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    attach_dpr(module := Module(), head="net.head")
    return module


def test_a_checkpoint_of_averaged_weights_loads_with_its_adapter(module, x, tmp_path):
    lightning, kind = library("pytorch_lightning"), type(module)
    averaging = lightning.callbacks.WeightAveraging()
    trainer = lightning.Trainer(
        max_epochs=3, accelerator="cpu", callbacks=[averaging], enable_checkpointing=False, **QUIET
    )
    trainer.fit(module, torch.utils.data.DataLoader(x))  # which leaves the averages in the module
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert module.dpr.gamma != 0
    for strict in True, False:
        loaded = load_lightning(kind, tmp_path / "last.ckpt", strict=strict)
        assert torch.equal(loaded.net(x), module.net(x))


def test_weights_that_have_lost_their_metadata_are_not_dropped(module, tmp_path):
    version = library("pytorch_lightning").__version__
    torch.save(
        {"state_dict": dict(module.state_dict()), "pytorch-lightning_version": version}, tmp_path / "a"
    )
    with pytest.raises(ValueError, match="call attach_dpr in the module's __init__"):
        load_lightning(type(module), tmp_path / "a", strict=False)
