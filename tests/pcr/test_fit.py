import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpr import PCR, DLinear, DPRNet, ITransformer, PatchTST
from dpr.pcr import ROUTINGS, UncorrectedWarning, galaxy_dataset
from dpr.pcr.batches import Rows
from dpr.pcr.moments import collect_moments
from dpr.training.windows import Windows
from tests.pcr.problems import H, L, fitted, mse, planted, same, silent_backbone, snapshot

NOISE = 0.01  # the MSE that is left once a planted problem is solved
TRANSFORMER = {"d_model": 8, "num_layers": 1, "num_heads": 2, "hidden": 8}
BACKBONES = {
    "dlinear": lambda: DLinear(L, H, 6),
    "dprnet": lambda: DPRNet(L, H, 6, d_model=8, patch_length=4, stride=4),
    "patchtst": lambda: PatchTST(L, H, 6, patch_length=4, stride=4, **TRANSFORMER),
    "itransformer": lambda: ITransformer(L, H, 6, **TRANSFORMER),
}


def with_gaps(batches, share):
    generator = torch.Generator().manual_seed(0)
    return [(x, y.where(torch.rand(y.shape, generator=generator) > share, torch.nan)) for x, y in batches]


@pytest.mark.parametrize("name", BACKBONES)
def test_the_backbone_stays_frozen_and_the_report_is_true(name):
    torch.manual_seed(0)
    backbone = BACKBONES[name]().train()
    before = snapshot(backbone)
    pcr = fitted(backbone).train()
    report, validation = pcr.report, planted(seed=1)

    assert mse(pcr, validation) == pytest.approx(report["validation_mse"], rel=1e-4)
    assert mse(pcr.backbone, validation) == pytest.approx(report["frozen_validation_mse"], rel=1e-5)
    assert report["validation_mse"] == min(each["validation_mse"] for each in report["rounds"])
    assert report["validation_mse"] < 0.9 * report["frozen_validation_mse"]
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    assert same(before, backbone)
    assert same(before, pcr.backbone)
    assert all(module.training for module in backbone.modules())
    assert all(p.requires_grad and p.grad is None for p in backbone.parameters())
    assert not any(p.requires_grad for p in pcr.parameters())


@pytest.mark.parametrize("routing", ROUTINGS)
def test_only_routings_that_know_the_channel_reach_the_noise(routing):
    pcr = fitted(routing=routing)
    error = mse(pcr, planted(seed=2))
    assert error < 2 * NOISE if routing in ("persistent", "grouped", "identity-input") else error > 10 * NOISE
    assert mse(pcr, planted(seed=1)) == pytest.approx(pcr.report["validation_mse"], rel=1e-3)
    assert pcr.weights.min() >= 0
    torch.testing.assert_close(pcr.weights.sum(1), torch.ones(6))
    mixture = pcr.correction.mixture(planted()[0][0].mT)
    assert (mixture > 0).sum(-1).max() <= (1 if routing in ("global", "grouped") else 2)
    if routing == "random":
        assert set(pcr.weights.unique().tolist()) == {0, 0.5}


@pytest.mark.parametrize("k", [1, 2])
def test_a_gate_learns_what_no_linear_map_can(k):
    def folded(seed):  # |x| is x or -x, by the sign of x
        return [(x, x[:, :1].abs().expand(-1, H, -1)) for x, _ in planted(1000, seed=seed)]

    torch.manual_seed(0)
    pcr = PCR(silent_backbone(), experts=2, rank=1, k=k, routing="input")
    assert pcr.fit(folded(0), folded(1), rounds=2)["validation_mse"] < 0.5


def test_global_routing_is_the_reduced_rank_regression():
    batches = planted(channels=1, noise=1.0)
    x, y = (torch.cat(parts)[..., 0].double() for parts in zip(*batches, strict=True))
    best = x @ torch.linalg.lstsq(x, y).solution
    least = (y.square().sum() - torch.linalg.svdvals(best)[:2].square().sum()) / y.numel()
    report = PCR(silent_backbone(), experts=2, rank=1, routing="global").fit(batches, batches)
    assert report["validation_mse"] == pytest.approx(least.item(), rel=1e-3)


@pytest.mark.parametrize("offset", [0, 100])  # on the features' own axes, and on their principal ones
def test_the_moments_give_the_normal_equations_of_the_windows(offset):
    torch.manual_seed(0)
    z, scale, y = (
        torch.randn(600, 3, 5).double() + offset,
        torch.rand(600, 3).double(),
        torch.randn(600, 3, 4),
    )
    down, up, y = torch.randn(3, 2, 5).double(), torch.randn(3, 2, 4).double(), y.double()
    moments = collect_moments(
        [Rows(*parts, None) for parts in zip(*(t.split(250) for t in (z, scale, y)), strict=True)], None
    )
    assert torch.equal(moments.basis, torch.eye(5).double()) == (offset == 0)
    gram, rhs = moments.normal_equations(down @ moments.basis, up, ridge=0.5)
    maps = down.mT @ up
    outputs = torch.einsum("bc,bcf,efh->cebh", scale, z, maps).flatten(2)
    torch.testing.assert_close(gram, outputs @ outputs.mT + 0.5 * 600 * maps.flatten(1) @ maps.flatten(1).T)
    torch.testing.assert_close(rhs, torch.einsum("cen,cn->ce", outputs, y.transpose(0, 1).flatten(1)))


def test_galaxy_gap_is_closed():
    series = torch.from_numpy(galaxy_dataset.generate(1, 32, 4000))
    training, validation = Windows(series[:3000], 96, 96), Windows(series[3000:], 96, 96)
    batches = list(training.sample(64, 1024)), list(validation.sample(64, 128))
    shared = PCR(silent_backbone(96, 96), routing="global", rank=24)
    shared.fit(*batches, rounds=2)
    backbone = silent_backbone(96, 96)
    weight = shared.alpha * shared.correction.up[0].T @ shared.correction.down[0]
    backbone.head.trend_weight.data = backbone.head.remainder_weight.data = weight
    report, exact = PCR(backbone).fit(*batches, rounds=3), galaxy_dataset.exact_errors(1)
    gain = report["frozen_validation_mse"] - report["validation_mse"]
    assert gain > 0.45 * (exact["shared_mse"] - exact["specific_mse"])


@pytest.mark.parametrize(("factor", "alpha"), [(0.5, 0.5), (-1, 0)])
def test_alpha_is_chosen_on_validation(factor, alpha):
    pcr = PCR(silent_backbone(), rank=2)
    validation = [(x, factor * y) for x, y in planted(seed=1)]
    report = pcr.fit(planted(), validation, rounds=1)
    assert pcr.alpha == pytest.approx(alpha, abs=0.02)
    if alpha == 0:
        assert report["validation_mse"] == report["frozen_validation_mse"]
        assert not pcr(validation[0][0]).any()


@pytest.mark.parametrize(
    ("routing", "joint"), [("identity-input", False), ("persistent", True), ("input", True)]
)
def test_no_fit_is_worse_on_validation_than_the_frozen_model(routing, joint):
    pcr, opposite = (
        PCR(silent_backbone(), experts=2, rank=2, routing=routing),
        [(x, -y) for x, y in planted(30)],
    )
    pcr.fit(planted(30), opposite, rounds=1, joint=joint, epochs=2, learning_rate=0.01)
    assert mse(pcr, opposite) <= mse(silent_backbone(), opposite)


@pytest.mark.parametrize("routing", ["persistent", "identity-input"])
def test_missing_targets_are_masked_and_do_not_shrink_the_correction(routing):
    training, validation = with_gaps(planted(1000), 0.4), with_gaps(planted(seed=1), 0.4)
    for _, y in training[::2]:
        y[..., 0] = torch.nan
    pcr = PCR(silent_backbone(), experts=2, rank=2, routing=routing)
    report = pcr.fit(training, validation, rounds=2)
    assert mse(pcr, validation) == pytest.approx(report["validation_mse"], rel=1e-3)
    assert mse(pcr.backbone, validation) == pytest.approx(report["frozen_validation_mse"], rel=1e-5)
    assert mse(pcr, planted(seed=2)) < 2 * NOISE


def test_batches_with_and_without_gaps_are_scored_alike():
    torch.manual_seed(0)
    validation = with_gaps(planted(seed=1, noise=1.0), 0.4)[:1] + planted(seed=2)
    pcr = PCR(BACKBONES["patchtst"](), experts=3, rank=6)
    report = pcr.fit(planted(), validation, rounds=2)
    assert report["kept_features"] < 2 * 3 * 6  # so whole batches go through moments
    assert mse(pcr, validation) == pytest.approx(report["validation_mse"], rel=1e-4)


def test_a_channel_that_had_no_target_is_not_corrected():
    batches = [(x, y.where(torch.arange(6) > 0, torch.nan)) for x, y in planted()]
    pcr = PCR(silent_backbone(), experts=2, rank=2)
    pcr.fit(batches, batches, channels=list("abcdef"), rounds=1)
    with pytest.warns(UncorrectedWarning, match="series 'x' could not be validated"):
        pcr.add_channels(batches, list("xbcdey"))
    forecast = pcr.select(list("axby"))(batches[0][0][..., :4])
    assert forecast.any(0).any(0).tolist() == [False, False, True, True]


def test_a_wide_head_is_cut_to_the_directions_that_vary():
    lift = torch.randn(300, L, generator=torch.Generator().manual_seed(0))
    training, validation = ([(lift @ x, y) for x, y in planted(seed=seed)] for seed in (0, 1))
    pcr = PCR(silent_backbone(300), rank=2)
    report = pcr.fit(training, validation, max_features=16, rounds=2)
    assert (report["head_features"], report["kept_features"]) == (300, 16)
    assert mse(pcr, validation) < 2 * NOISE


@pytest.mark.parametrize(("factor", "offset"), [(1e-6, 0), (1e6, 0), (1, 1000)])
def test_the_units_of_the_data_do_not_matter(factor, offset):
    def moved(seed):
        for x, y in planted(seed=seed):
            yield factor * torch.cat([x, torch.zeros_like(x[:, :1])], 1) + offset, factor * y

    report = PCR(silent_backbone(L + 1), rank=2).fit(list(moved(0)), list(moved(1)), rounds=3)
    assert report["validation_mse"] < 2 * NOISE * factor**2


AWKWARD = {
    "one channel": lambda: planted(channels=1),
    "one window": lambda: planted(1),
    "constant channels": lambda: [(x * (torch.arange(6) > 1) + torch.eye(6)[0], y) for x, y in planted(20)],
    "pure tones": lambda: [
        tuple((torch.arange(180.0)[:, None] * torch.rand(6)).sin().unfold(0, L + H, 1).mT.split(L, 1))
    ],
    "all zero": lambda: [(0 * x, 0 * y) for x, y in planted(20)],
    "perfect backbone": lambda: [(x, 0 * y) for x, y in planted(20)],
    "a channel with no target": lambda: [
        (x, y.where(torch.arange(6) > 0, torch.nan)) for x, y in planted(20)
    ],
}


@pytest.mark.parametrize("routing", ["persistent", "grouped", "identity-input"])
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_is_fitted(case, routing):
    torch.manual_seed(0)
    batches = AWKWARD[case]()
    pcr = PCR(silent_backbone(), routing=routing)  # its rank is above both L and H
    report = pcr.fit(batches, batches, rounds=2)
    assert all(tensor.isfinite().all() for tensor in pcr.state_dict().values())
    assert mse(pcr, batches) == pytest.approx(report["validation_mse"], rel=1e-3, abs=1e-6)
    if report["frozen_validation_mse"]:
        assert report["validation_mse"] < report["frozen_validation_mse"]
    else:
        assert pcr.alpha == 0


@pytest.mark.parametrize("routing", ["persistent", "input"])
def test_a_seed_fixes_the_fit_whatever_the_callers_modes(routing):
    data = TensorDataset(*(torch.cat(parts) for parts in zip(*planted(), strict=True)))
    loader = DataLoader(data, 100, shuffle=True)
    first, second, third = (PCR(silent_backbone(), rank=2, routing=routing) for _ in range(3))
    random_state = torch.get_rng_state()
    first.fit(loader, loader, rounds=1)
    assert torch.equal(random_state, torch.get_rng_state())
    torch.manual_seed(5)
    with torch.inference_mode(), torch.autocast("cpu"):
        second.fit(loader, loader, rounds=1)
    third.fit(loader, loader, rounds=1, seed=1)
    assert same(snapshot(first), second)
    assert not same(snapshot(first), third)


@pytest.mark.parametrize("wrap", [lambda x: (x,), lambda x: [x], lambda x: {"x": x}])
def test_inputs_may_be_arguments_or_keywords(wrap):
    pcr = PCR(silent_backbone(), experts=3, rank=2)
    training = [(wrap(x), y) for x, y in planted()]
    assert (
        pcr.fit(training, lambda: iter(planted(seed=1)), channels=list("abcdef"), rounds=2) == fitted().report
    )


def test_the_backbone_sees_each_batch_once():
    backbone, calls = silent_backbone(), []
    backbone.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    fitted(backbone)
    assert sum(calls) == 200 + 200 + 3  # and one window in three orders of its channels


@pytest.mark.parametrize("routing", ["persistent", "input"])
def test_the_joint_fit_trains_a_copy(routing):
    torch.manual_seed(0)
    backbone = BACKBONES["patchtst"]()
    before = snapshot(backbone)
    pcr = fitted(backbone, {"joint": True, "epochs": 3, "learning_rate": 1e-3}, rank=1, routing=routing)
    report = pcr.report
    assert report["joint"]
    assert report["validation_mse"] < min(each["validation_mse"] for each in report["rounds"][:2])
    assert mse(pcr.train(), planted(seed=1)) == pytest.approx(report["validation_mse"], rel=1e-4)
    assert same(before, backbone)
    assert not torch.equal(pcr.backbone.head.weight, backbone.head.weight)
    assert not pcr(planted()[0][0]).requires_grad


def test_a_joint_fit_that_does_harm_is_dropped():
    pcr = fitted(fit={"joint": True, "learning_rate": 3.0})
    assert mse(pcr, planted(seed=1)) == pytest.approx(pcr.report["validation_mse"], rel=1e-3)
    assert not pcr.report["joint"]
    assert len(pcr.report["rounds"]) == 2 + 3
    assert same(snapshot(silent_backbone()), pcr.backbone)


class Drained:
    def __init__(self, batches):
        self.batches = iter(batches)

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"training": iter(planted())}, TypeError, "training is an iterator"),
        ({"training": Drained(planted()), "max_features": 4}, ValueError, "training gave no windows"),
        ({"validation": []}, ValueError, "validation gave no windows"),
        ({"training": [x for x, _ in planted()]}, TypeError, r"\(inputs, targets\)"),
        ({"training": [(x, y[:, 1:]) for x, y in planted()]}, ValueError, "targets have shape"),
        ({"validation": planted(channels=5)}, ValueError, "5 channels, not 6"),
        ({"channels": ["a"]}, ValueError, "6 channels, not 1"),
        ({"channels": list("abcdea")}, ValueError, "'a' more than once"),
        ({"channels": "abcdef"}, TypeError, "list of names"),
        ({"training": with_gaps(planted(), 1)}, ValueError, "every training target is missing"),
        ({"validation": with_gaps(planted(), 1)}, ValueError, "every validation target is missing"),
        ({"training": [(x * torch.nan, y) for x, y in planted()]}, ValueError, "not finite"),
        ({"validation": [(x, y / 0) for x, y in planted()]}, ValueError, "infinite target"),
        ({"training": [(x * 1e25, y) for x, y in planted()]}, ValueError, "overflow"),
        ({"rounds": 0}, ValueError, "rounds"),
    ],
)
def test_bad_input_is_named_and_leaves_the_last_fit(change, error, cause):
    pcr = fitted(routing="global")
    before = snapshot(pcr)
    with pytest.raises(error, match=cause):
        pcr.fit(**{"training": planted(), "validation": planted()} | change)
    assert same(before, pcr)


@pytest.mark.parametrize(
    "options",
    [{"k": 5}, {"k": 0}, {"rank": 0}, {"experts": 65}, {"routing": "x"}, {"k": 32, "experts": 64}],
    ids=str,
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PCR(silent_backbone(), **options)


def test_a_backbone_must_be_a_module():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        PCR(nn.functional.relu)
