import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from dpr import DPR, orthogonal_loss, record_routing


def trained_layer(*sizes, **options):
    """At its initial values the layer does nothing, and any mistake would pass."""
    torch.manual_seed(0)
    layer = DPR(*sizes, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, mean=0.1, std=0.5)
    return layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_fresh_layer_is_exactly_the_identity(dtype):
    x = 10 * torch.randn(2, 3, 5, 24, dtype=dtype)
    assert torch.equal(DPR(24, dtype=dtype)(x), x)


def test_a_fresh_layer_starts_to_learn():
    torch.manual_seed(0)
    layer, x = DPR(16), torch.randn(4, 6, 16)
    optimiser = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(2):  # gamma moves first, and lets the gradient through to the rest
        optimiser.zero_grad()
        layer(x).square().sum().backward()
        optimiser.step()
    assert [name for name, p in layer.named_parameters() if not p.grad.any()] == []


def test_matches_the_papers_equations():
    layer, x = trained_layer(20, 5), torch.randn(3, 9, 20)
    convs = zip(layer.conv_weights, layer.conv_biases, strict=True)
    z = torch.cat([F.conv1d(x.mT, w, b, padding="same", groups=20) for w, b in convs], 1).mT
    context = F.gelu(F.linear(z, layer.proj_weight, layer.proj_bias))
    routing = (layer.tau * F.cosine_similarity(context[..., None, :], layer.centroids, dim=-1)).softmax(-1)
    modulation = layer.gamma * (routing @ layer.basis)
    torch.testing.assert_close(layer(x, return_routing=True), (x * (1 + modulation), routing))
    torch.testing.assert_close(layer.modulation(x), modulation)


@pytest.mark.parametrize("causal", [False, True])
def test_only_a_causal_layer_ignores_later_positions(causal):
    layer, x = trained_layer(8, causal=causal), torch.randn(2, 10, 8)
    changed = torch.cat([x[:, :6], -x[:, 6:]], 1)
    assert torch.equal(layer(x)[:, :6], layer(changed)[:, :6]) == causal


def test_top_k_routes_to_k_patterns():
    _, routing = trained_layer(8, top_k=2)(torch.randn(3, 5, 8), return_routing=True)
    assert ((routing > 0).sum(-1) == 2).all()


def test_the_back_end_can_be_forced():
    x = torch.randn(2, 4, 8)
    assert DPR(8).backend_for(x) == "cpu"
    assert DPR(8, backend="reference").backend_for(x) == "reference"
    with pytest.raises(RuntimeError, match="backend 'cuda' cannot run"):
        DPR(8, backend="cuda")(x)


@pytest.mark.parametrize(
    "option",
    [
        {"d_model": 0},
        {"d_model": 8.0},
        {"num_patterns": 0},
        {"kernel_sizes": ()},
        {"kernel_sizes": 3},
        {"kernel_sizes": (3, 0)},
        {"context_dim": -1},
        {"top_k": 9},
        {"causal": "yes"},
        {"tau": None},
        {"gamma": float("nan")},
        {"backend": "fast"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))}"):
        DPR(**{"d_model": 8} | option)


def test_copies_and_state_dicts_give_the_same_output():
    layer, x = trained_layer(8), torch.randn(2, 4, 8)
    loaded = DPR(8, device="meta").to_empty(device="cpu")
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(loaded(x), layer(x))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_compiles_to_one_graph():
    layer, x = trained_layer(8), torch.randn(2, 4, 8)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_orthogonal_loss_sums_over_distinct_layers():
    orthogonal, collapsed = DPR(8, 4), DPR(8, 4)
    orthogonal.basis.data = 3 * torch.eye(4, 8)
    collapsed.basis.data.fill_(2)  # 12 off-diagonal ones, over K = 4
    assert orthogonal_loss(orthogonal).item() == 0
    assert orthogonal_loss(nn.Linear(2, 2)).item() == 0
    model = nn.Sequential(collapsed, orthogonal, collapsed, copy.deepcopy(collapsed))
    assert orthogonal_loss(model).item() == pytest.approx(6)


def test_orthogonal_loss_trains_the_basis_and_ignores_autocast():
    layer = trained_layer(16)
    with torch.autocast("cpu"):
        loss = orthogonal_loss(layer)
    assert torch.equal(loss, orthogonal_loss(layer))
    loss.backward()
    layer.basis.data -= 0.1 * layer.basis.grad
    assert orthogonal_loss(layer) < loss


def test_symbolic_tracing_keeps_the_parameters():
    model, x = nn.Sequential(trained_layer(8)), torch.randn(2, 4, 8)
    traced = torch.fx.symbolic_trace(model)
    assert torch.equal(traced(x), model(x))
    assert set(traced.parameters()) == set(model.parameters())


def test_loads_the_weights_of_the_authors_layer():
    layer, x = trained_layer(8), torch.randn(2, 4, 8)
    theirs = {"context_mlp.0.weight": layer.proj_weight, "context_mlp.0.bias": layer.proj_bias}
    theirs |= {"route_centroids": layer.centroids, "mode_table": layer.basis}
    theirs |= {"routing_scale": layer.tau, "gamma": layer.gamma}
    for i in range(2):
        theirs[f"conv_layers.{i}.weight"] = layer.conv_weights[i]
        theirs[f"conv_layers.{i}.bias"] = layer.conv_biases[i]
    model = nn.Sequential(DPR(8))
    model.load_state_dict({f"0.{name}": weight for name, weight in theirs.items()})
    assert torch.equal(model(x), layer(x))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*conv_layers\.1\.weight"):
        DPR(8, kernel_sizes=(3,)).load_state_dict(theirs)


def test_a_parametrised_weight_is_used():
    layer, x = trained_layer(8), torch.randn(2, 4, 8)
    nn.utils.parametrize.register_parametrization(layer, "gamma", nn.Threshold(9, 0))
    assert torch.equal(layer(x), x)


@pytest.mark.parametrize("compiled", [False, True])
def test_routing_is_recorded_in_call_order_and_only_inside_the_block(compiled):
    first, second, x = trained_layer(8, 3), trained_layer(8, 5), torch.randn(2, 4, 8)
    model = nn.Sequential(first, second)
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    y = run(x)
    with record_routing(model) as routing:
        assert all(torch.equal(run(x), y) for _ in range(10))  # more than Dynamo's limit of recompiles
        first.modulation(x)
        copy.deepcopy(model)(x)
    run(x)
    expected = [first(x, return_routing=True)[1], second(first(x), return_routing=True)[1]]
    torch.testing.assert_close(routing, 10 * expected)
    assert not any(weights.requires_grad for weights in routing)
    with pytest.raises(ValueError, match="no DPR layer"), record_routing(nn.Linear(2, 2)):
        pass


@pytest.mark.parametrize("name", ["proj_weight", "conv_biases.0"])
def test_a_pruned_parameter_takes_effect_before_and_after_it_is_made_permanent(name):
    torch.manual_seed(0)
    layer, x = DPR(8, gamma=20.0), torch.randn(2, 5, 8)
    torch.nn.init.normal_(layer.conv_biases[0])
    expected = copy.deepcopy(layer)
    expected.get_parameter(name).data[0] = 0
    kept = (expected.get_parameter(name) != 0).float()

    path, _, leaf = name.rpartition(".")
    prune.custom_from_mask(layer.get_submodule(path), leaf, kept)
    assert torch.equal(layer(x), expected(x))
    prune.remove(layer.get_submodule(path), leaf)  # which registers it again, last
    assert torch.equal(layer(x), expected(x))
