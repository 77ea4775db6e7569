"""What keeps a correction from doing harm, or from being lost."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export

from dpr import PCR, DLinear, DPRNet, ITransformer, PatchTST
from tests.pcr.problems import H, L, fitted, mse, planted, same, silent_backbone, snapshot

X = planted(seed=3)[0][0]
SMALL = {"d_model": 8, "num_layers": 1, "num_heads": 2, "hidden": 8}
PATCHES = {"patch_length": 4, "stride": 4}
BUILT_IN = {DLinear: {}, DPRNet: {"d_model": 8, **PATCHES}, ITransformer: SMALL, PatchTST: SMALL | PATCHES}


def drifting(later):
    """One batch of validation windows, in whose second half the targets are multiplied by `later`."""
    x, y = map(torch.cat, zip(*planted(seed=1), strict=True))
    return [(x, torch.cat([y[:100], later * y[100:]]))]


@pytest.mark.parametrize("joint", [False, True])
def test_a_correction_that_fails_on_rows_it_was_not_tuned_on_is_not_applied(joint):
    pcr = PCR(silent_backbone(), rank=2)
    report = pcr.fit(planted(), drifting(-0.3), rounds=2, joint=joint, epochs=2, learning_rate=0.01)
    assert min(each["validation_mse"] for each in report["rounds"]) < 0.9 * report["frozen_validation_mse"]
    assert report["held_out_mse"] > report["frozen_validation_mse"] == report["validation_mse"]
    assert (report["alpha"], report["joint"]) == (0, False)
    assert not pcr(X).any()


def test_the_held_out_error_is_each_halfs_at_the_other_halfs_strength():
    pcr, ((x, y),) = PCR(silent_backbone(), rank=2), drifting(0.6)
    report, errors = pcr.fit(planted(), [(x, y)], rounds=1, per_series=False), []
    change = pcr(x) / pcr.alpha
    for tuning, judging in ((slice(100), slice(100, None)), (slice(100, None), slice(100))):
        alpha = ((change * y)[tuning].sum() / change[tuning].square().sum()).clamp(0, 1)
        errors.append((y - alpha * change)[judging].square().mean().item())
    assert report["held_out_mse"] == pytest.approx(sum(errors) / 2, rel=1e-3)
    assert pcr.alpha == pytest.approx(0.8, abs=0.03)


class TakesGaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(L, H)

    def forward(self, x):
        scale = x.square().nanmean(1, keepdim=True).sqrt().nan_to_num(1)
        return self.head((x / scale).nan_to_num().mT).mT * scale


@pytest.mark.parametrize("layout", ["B C d", "B L d"])
def test_a_gap_in_the_inputs_is_taken_where_the_backbone_takes_it(layout):
    torch.manual_seed(0)
    batches = planted()
    batches[0][0][0, :3], batches[0][0][1, :, 2] = torch.nan, torch.nan
    pcr = PCR(TakesGaps(), rank=2, head="head", layout=layout)
    report = pcr.fit(batches, batches, rounds=1)
    assert pcr(batches[0][0]).isfinite().all()
    assert mse(pcr, batches) == pytest.approx(report["validation_mse"], rel=1e-3)
    assert report["validation_mse"] < 0.6 * report["frozen_validation_mse"]
    assert not report["by_position"]


def precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


@pytest.mark.parametrize("setting", ["medium", "high", "tf32"])
def test_the_fit_multiplies_in_full_precision_and_restores_the_setting(setting):
    backbone, seen, default = silent_backbone(), set(), precisions()
    backbone.register_forward_hook(
        lambda *_: seen.add((*precisions(), torch.backends.cuda.matmul.allow_tf32))
    )
    try:
        if setting == "tf32":
            torch.backends.cuda.matmul.fp32_precision = setting
        else:
            torch.set_float32_matmul_precision(setting)
        before = precisions()
        fitted(backbone)
        assert seen == {("ieee", "ieee", False)}
        assert precisions() == before
        assert setting == "tf32" or torch.get_float32_matmul_precision() == setting
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = default


class Recurrent(nn.Module):
    """Refuses what cuDNN refuses."""

    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(L, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, H)

    def forward(self, x):
        if torch.is_grad_enabled() and self.head.weight.requires_grad and not self.rnn.training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        hidden = self.rnn(x.mT)[0]
        assert torch.equal(hidden, self.rnn(x.mT)[0]), "dropout is on"
        return self.head(hidden).mT


def test_the_joint_fit_trains_an_rnn_as_cudnn_requires():
    torch.manual_seed(0)
    pcr = fitted(Recurrent(), {"joint": True, "epochs": 2, "learning_rate": 3e-3}, head="head")
    assert pcr.report["joint"]
    assert (pcr.backbone.rnn.training, pcr.backbone.rnn.dropout) == (False, 0.5)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_it_exports_with_a_dynamic_batch(kind):
    torch.manual_seed(0)
    pcr = fitted(kind(L, H, 6, **BUILT_IN[kind]), {"rounds": 1}, routing="random")
    program = export(pcr, (X,), dynamic_shapes=(({0: Dim("batch")},),))
    assert pcr.alpha > 0
    torch.testing.assert_close(program.module()(X[:3]), pcr(X[:3]))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_onnx_keeps_the_batch_dynamic():
    pcr = fitted().eval()
    program = torch.onnx.export(pcr, (X,), dynamic_shapes=(({0: Dim("batch")},),), verbose=False)
    torch.testing.assert_close(program(X[:3])[0], pcr(X[:3]))


def dlinear(seed):
    torch.manual_seed(seed)
    model = DLinear(L, H, 6)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1)
    return model


@pytest.mark.parametrize("routing", ["persistent", "identity-input"])
def test_the_correction_saves_alone_and_loads_only_on_its_backbone(routing, tmp_path):
    pcr, path = fitted(dlinear(0), routing=routing), tmp_path / "pcr.safetensors"
    pcr.save_correction(path)
    assert same(snapshot(pcr), PCR.load_correction(dlinear(0), path))
    assert b"backbone." not in path.read_bytes()
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        assert PCR.load_correction(dlinear(0).to(dtype), path).alpha == pcr.alpha
    with pytest.raises(ValueError, match="a backbone with other weights"):
        PCR.load_correction(dlinear(1), path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole file"):
        PCR.load_correction(dlinear(0), path)


def test_a_file_with_a_flipped_bit_is_refused(tmp_path):
    pcr, path = fitted(), tmp_path / "pcr.safetensors"
    pcr.save_correction(path)
    whole, backbone = path.read_bytes(), silent_backbone()
    for position in range(0, len(whole), 7):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            PCR.load_correction(backbone, path)


def test_a_correction_is_not_loaded_on_other_batch_statistics(tmp_path):
    torch.manual_seed(0)
    backbone, path = PatchTST(L, H, 6, **BUILT_IN[PatchTST]), tmp_path / "pcr.safetensors"
    fitted(backbone, {"rounds": 1}, routing="global").save_correction(path)
    assert PCR.load_correction(backbone, path).alpha > 0
    backbone.train()(X)
    with pytest.raises(ValueError, match="other buffers"):
        PCR.load_correction(backbone, path)


def test_a_correction_that_needs_its_own_backbone_is_not_saved_alone(tmp_path):
    pcr = fitted(dlinear(0), {"joint": True, "epochs": 2, "learning_rate": 3e-3}, rank=1)
    with pytest.raises(ValueError, match="changed the backbone too"):
        pcr.save_correction(tmp_path / "pcr.safetensors")
