"""Every experiment at toy size, and the DPR paper's baselines and counts."""

import os
import sys
from importlib.machinery import PathFinder

import pytest
import torch
from torch import nn

from benchmarks.datasets import TOY
from benchmarks.papers.catalogue import EXPERIMENTS
from benchmarks.papers.dpr_paper import claims as dpr_claims
from benchmarks.papers.dpr_paper import experiments, training
from benchmarks.papers.dpr_paper.costs import count_costs
from benchmarks.papers.dpr_paper.hosts import BASELINES, HOSTS, TSLIB, Shape, build_host
from benchmarks.papers.dpr_paper.moe import BALANCE_WEIGHT, MoE
from benchmarks.papers.pcr_paper import claims as pcr_claims
from benchmarks.papers.plan import Run, Setup, Variant, queue
from benchmarks.papers.results import Results
from benchmarks.papers.worker import work
from dpr import DPR, DPRNet, PatchTST
from dpr.adapter import attach_dpr
from dpr.training import loop


def need(model):
    if model in TSLIB and not os.environ.get("TSLIB_DIR"):
        pytest.skip("TSLIB_DIR names no checkout of Time-Series-Library")
    in_basicts = model in BASELINES and model not in TSLIB
    if in_basicts and not PathFinder.find_spec("basicts", [*sys.path, f"{sys.prefix}/hosts"]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("basicts is missing: `make test` installs it")


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)  # more only wait for each other, at these sizes


# Each variant once, for one epoch of a tiny series.
TOYS = {
    Variant(run.model, run.options).but(epochs=1).on(TOY): experiment
    for run, experiment in queue(list(EXPERIMENTS.values())).items()
}


@pytest.mark.parametrize("model", dict.fromkeys(run.model for run in TOYS))
def test_every_experiment_at_toy_size(model, tmp_path):
    need(model)
    runs = {run: experiment for run, experiment in TOYS.items() if run.model == model}
    assert work(runs, tmp_path, tmp_path) == []
    results = Results(tmp_path)
    assert set(results) == set(runs)
    for run, record in results.items():
        if runs[run].perform is training.train:
            assert min(record[name] for name in ("validation_mse", "test_mae", "macs", "parameters")) > 0
            assert record["epochs"] == 1
            assert bool(record["modulation"]) == (run.options.get("dpr") is not False)
        elif runs[run].name == "speed":
            assert any(name.endswith("_ms") for name in record)
        else:
            assert min(record[name] for name in ("validation_mse", "test_mae")) > 0


def test_every_claim_is_settled_by_the_standard_part():
    standard = queue(list(EXPERIMENTS.values()))
    claims = [*dpr_claims.CLAIMS, *pcr_claims.CLAIMS]
    runs = [run for claim in claims for pair in claim.pairs for run in pair if isinstance(run, Run)]
    assert all(Variant(run.model, run.options).on(run.data, run.horizon, 2) in standard for run in runs)


def test_training_goes_on_after_an_interruption_and_follows_the_reference(tmp_path, monkeypatch):
    fused, reference = (variant.but(epochs=3).on(TOY) for variant in experiments.CURVES.values())
    setup, run_epoch, epochs = Setup(tmp_path, tmp_path), loop._run_epoch, []

    def interrupted(*arguments):
        epochs.append(None)
        if len(epochs) == 2:
            raise KeyboardInterrupt
        return run_epoch(*arguments)

    expected = training.train(reference, setup)
    monkeypatch.setattr(loop, "_run_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        training.train(fused, setup)
    record = training.train(fused, setup)
    assert (len(epochs), record["cpu_seconds"], expected["backend"]) == (4, None, "reference")
    assert record["curve"] == pytest.approx(expected["curve"], rel=1e-4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model", ["dprnet", *HOSTS])
def test_variants_start_from_the_same_weights_at_one_seed(model):
    need(model)

    def weights(variant, seed=1):
        named = training.build_forecaster(variant.on(TOY, seed=seed)).model.named_parameters()
        return torch.cat([p.flatten() for name, p in named if ".dpr." not in name])

    plain = experiments.bare(model)
    assert torch.equal(weights(plain), weights(Variant(model)))
    assert not torch.equal(weights(plain), weights(plain, seed=2))
    if model == "dprnet":
        assert torch.equal(weights(plain), weights(plain.but(moe=2)))


def test_each_ablation_changes_one_thing():
    def settings(variant):
        forecaster = training.build_forecaster(variant.on(TOY))
        layer = forecaster.model.blocks[0].dpr
        return layer.kernel_sizes, forecaster.recipe.orthogonal_weight, layer.gamma.item(), layer.top_k

    full, *ablated = map(settings, list(experiments.ablations("dprnet").values())[1:])
    changed = [[i for i in range(4) if variant[i] != full[i]] for variant in ablated]
    assert changed == [[0], [1], [2], [3]]


def test_the_matched_backbone_has_the_adapters_parameters_and_the_doubled_ones_more():
    need("PatchTST")
    models = [
        training.build_forecaster(one.on("ILI")).model for one in experiments.scalings("PatchTST").values()
    ]
    attach_dpr(models[1])
    plain, adapted, wide, deep, both, matched = (sum(p.numel() for p in m.parameters()) for m in models)
    assert plain < adapted <= matched < 1.05 * adapted < deep < wide < both


def test_the_search_has_nine_settings():
    need("PatchTST")
    forecasters = [training.build_forecaster(one.on(TOY)) for one in experiments.searched("PatchTST")]
    layers = [attach_dpr(one.model, **{} if one.adapter is True else one.adapter) for one in forecasters]
    settings = [(len(a.basis), b.recipe.orthogonal_weight) for a, b in zip(layers, forecasters, strict=True)]
    assert sorted(settings) == [(k, weight) for k in (4, 8, 16) for weight in (0, 1e-4, 1e-3)]


@pytest.mark.parametrize(
    "name", ["Informer", "Crossformer", "TimesNet", "PatchTST", "TimeMixer", "iTransformer"]
)
def test_a_full_size_backbone_is_basicts_default(name):
    need(name)
    ours = build_host(name, Shape(24, 6, 2), full_size=True).model
    config = getattr(sys.modules[f"basicts.models.{name}"], f"{name}Config")
    default = type(ours)(config(input_len=24, output_len=6, num_features=2))
    assert [p.shape for p in ours.parameters()] == [p.shape for p in default.parameters()]


def test_informers_decoder_gets_the_known_steps_and_then_zeros():
    need("Informer")
    host, x, seen = build_host("Informer", Shape(24, 5, 2)), torch.randn(3, 24, 2), []
    host.model.dec_embedding.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    assert host(x).shape == (3, 5, 2)
    assert torch.equal(seen[0], torch.cat([x[:, 12:], torch.zeros(3, 5, 2)], 1))


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_moe_equals_its_dense_form_with_the_balance_loss_added(top_k):
    torch.manual_seed(0)
    layer, x = MoE(6, top_k).double(), torch.randn(2, 9, 6, dtype=torch.float64)
    torch.manual_seed(1)
    y = layer(x)
    torch.manual_seed(1)
    logits = layer.gate(x) + torch.randn(18, 8, dtype=x.dtype).view(2, 9, 8) * layer.noise(x).exp().log1p()
    active = logits >= logits.sort(descending=True).values[..., top_k - 1, None]
    gates = logits.masked_fill(~active, -torch.inf).softmax(-1)
    dense = sum(gates[..., i, None] * expert(x) for i, expert in enumerate(layer.experts))
    balance = 8 * (active.double().mean((0, 1)) / top_k) @ logits.softmax(-1).mean((0, 1))
    torch.testing.assert_close(y, dense)
    torch.testing.assert_close(
        torch.autograd.grad(y.square().mean(), list(layer.parameters())),
        torch.autograd.grad(dense.square().mean() + BALANCE_WEIGHT * balance, list(layer.parameters())),
    )
    assert torch.equal(layer.eval()(x), layer(x))


class UnfusedDPR(nn.Module):
    """The layer's products, in modules for which thop has its own rules."""

    def __init__(self, d, patterns, kernel_sizes, context):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(d, d, k, padding="same", groups=d) for k in kernel_sizes)
        self.project = nn.Linear(len(kernel_sizes) * d, context)
        self.centroids = nn.Linear(context, patterns, bias=False)
        self.basis = nn.Linear(patterns, d, bias=False)

    def forward(self, x):
        context = torch.cat([conv(x.mT) for conv in self.convs], 1).mT
        return x * (1 + self.basis(self.centroids(self.project(context)).softmax(-1)))


@pytest.mark.parametrize("kernel_sizes", [(1,), (3, 7)])
def test_thops_rule_for_the_fused_layer_matches_its_count_of_the_unfused_one(kernel_sizes):
    x = torch.randn(3, 11, 20)
    fused = count_costs(nn.Sequential(DPR(20, 5, kernel_sizes, context_dim=6)), x)
    unfused = count_costs(UnfusedDPR(20, 5, kernel_sizes, 6), x)
    assert fused == (unfused.macs, unfused.parameters + 2)  # tau and gamma


def test_an_adapter_adds_its_own_count_and_hides_no_head():
    model, x = PatchTST(24, 6, 2, d_model=8, num_heads=1, num_layers=1), torch.randn(1, 24, 2)
    before = count_costs(model, x)
    layer = count_costs(nn.Sequential(attach_dpr(model)), torch.randn(2, 3, 8))
    assert count_costs(model, x) == (before.macs + layer.macs, before.parameters + layer.parameters)


def test_the_papers_parameter_counts():
    def thousands(model):
        return round(sum(p.numel() for p in model.parameters()) / 1000)

    plain = DPRNet(96, 96, 7, use_dpr=False)
    assert (thousands(DPRNet(96, 96, 7)), thousands(plain)) == (602, 563)
    assert round(thousands(plain) + thousands(MoE(256, 1)), -2) == 1100
