"""Where the layer goes in each known host, built from its real library."""

import copy
import io

import pytest
import torch

from dpr import attach_dpr, detach_dpr
from dpr.hosts.registry import HOSTS
from tests.hosts import zoo
from tests.hosts.zoo import (
    ADAPTED,
    AUTOREGRESSIVE,
    CHRONOS,
    LINEAR,
    PLACES,
    D,
    build,
    by_hand,
    each,
    library,
    randomise,
)


def test_every_row_of_the_table_is_tested():
    assert len(HOSTS) == len(PLACES) + len(LINEAR)


@each(ADAPTED)
def test_attaching_changes_no_bit(host, options):
    case = build(host, **options)
    plain = copy.deepcopy(case.model)
    attach_dpr(case.model)
    for training in (True, False):
        assert torch.equal(case(case.model.train(training)), case(plain.train(training)))
    with torch.no_grad():
        assert torch.equal(case(), case(plain))
    if "TimesNet" not in host:  # whose FFT takes no bf16 on a CPU
        with torch.autocast("cpu"):
            assert torch.equal(case(), case(plain))


@each(ADAPTED)
def test_matches_the_reference_applied_by_hand(host, options):
    case, (heads, apply, kernel_sizes) = build(host, **options), PLACES[host]
    plain = copy.deepcopy(case.model.eval())
    before, layer = case(plain), randomise(attach_dpr(case.model))
    assert (layer.d_model, layer.kernel_sizes) == (D, kernel_sizes)
    for head in heads:
        plain.get_submodule(head).register_forward_pre_hook(lambda _, x: apply(by_hand(layer), x[0]))
    after = case()
    torch.testing.assert_close(after, case(plain), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(after, before, atol=1e-4)

    assert set(case.model.state_dict()) == {*plain.state_dict(), *layer.state_dict(prefix="dpr.")}
    file = io.BytesIO()
    with torch.no_grad():
        case()  # some hosts keep a statistic, which cannot be copied while it has a gradient
    torch.save(case.model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    detach_dpr(case.model)
    assert torch.equal(case(), before)
    assert torch.equal(case(loaded), after)


@pytest.mark.parametrize("host", PLACES)
def test_the_adapter_alone_learns(host):
    case = build(host)
    teacher = copy.deepcopy(case.model.eval().requires_grad_(False))
    randomise(attach_dpr(teacher))
    target, layer = case(teacher).detach(), attach_dpr(case.model)
    optimiser, losses = torch.optim.Adam(layer.parameters(), 0.05), []
    for _ in range(5):
        optimiser.zero_grad()
        loss = (case() - target).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.99 * losses[0]
    assert [name for name, p in layer.named_parameters() if not p.grad.any()] == []


@pytest.mark.parametrize("host", ["basicts-PatchTST", "neuralforecast-PatchTST", "transformers-PatchTST"])
def test_compiles_to_one_graph(host):
    case = build(host)
    randomise(attach_dpr(case.model.eval()))
    torch.testing.assert_close(case(torch.compile(case.model, fullgraph=True, backend="eager")), case())


@pytest.mark.parametrize("host", AUTOREGRESSIVE)
@pytest.mark.parametrize(
    "place", [{}, {"head": "parameter_projection", "causal": True}, {"after": "decoder.layers.*"}], ids=str
)
def test_an_autoregressive_host_sees_no_future_and_generates_as_it_trains(host, place):
    model, _, inputs = build(host, attention_type="full", num_parallel_samples=1)
    with pytest.raises(ValueError, match="one step at a time in generate"):
        attach_dpr(model, head="parameter_projection", d_model=D)
    randomise(attach_dpr(model.eval(), **place))
    steps = []
    with model.parameter_projection.register_forward_hook(lambda _, __, params: steps.append(params[1])):
        sample = model.generate(**{key: x for key, x in inputs.items() if key != "future_values"}).sequences
    taught = model(**inputs | {"future_values": sample[:, 0]}).params[1]
    torch.testing.assert_close(torch.cat(steps, 1), taught, atol=1e-4, rtol=1e-4)


def test_a_causal_layer_is_refused_where_generation_uses_a_cache():
    package = library("transformers")
    model = package.GPT2LMHeadModel(package.GPT2Config(vocab_size=4, n_embd=D, n_layer=1, n_head=1))
    for place in {"head": "lm_head"}, {"after": "h.*"}:
        with pytest.raises(ValueError, match="one step without its history"):
            attach_dpr(model, causal=True, **place)
    attach_dpr(model, head="lm_head", causal=True, kernel_sizes=(1,))


@pytest.mark.parametrize("host", CHRONOS)
@pytest.mark.parametrize("after", ["encoder.block.*", "encoder", "encoder.block.*.layer.0"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_layers_inside_chronos_do_not_see_its_padding(host, after, attention):
    model, (context,), _ = build(host, attn_implementation=attention)
    short, padded = context[:, 12:], context.clone()
    padded[:, :12] = torch.nan
    before = model.eval()(padded).quantile_preds
    with pytest.raises(ValueError, match="not told which tokens are padding"):
        attach_dpr(model, after="encoder.final_layer_norm", d_model=D, kernel_sizes=(3,))
    layers = attach_dpr(model, after=after)
    assert torch.equal(model(padded).quantile_preds, before)
    assert randomise(layers)[0].kernel_sizes == (3, 7)
    assert not torch.allclose(model(padded).quantile_preds, before, atol=1e-2)
    torch.testing.assert_close(
        model(padded).quantile_preds, model(short).quantile_preds, atol=1e-3, rtol=1e-3
    )


def test_a_named_head_of_chronos_takes_the_weights_that_were_saved_for_it():
    assert attach_dpr(build("chronos-Bolt").model, head="output_patch_embedding").kernel_sizes == (3, 7)


def test_ttms_flattened_head_is_refused_in_the_default_layout():
    case = build("tsfm-TinyTimeMixer")
    with pytest.raises(ValueError, match="look like the model's channels"):
        attach_dpr(case.model, head="head.base_forecast_block", example_inputs=case.kwargs)


def test_a_checkout_is_recognised_under_any_name():
    path = zoo.checkout("models.PatchTST").__file__
    scope = {"__name__": "renamed"}
    with open(path) as file:
        exec(compile(file.read(), path, "exec"), scope)
    assert attach_dpr(torch.nn.DataParallel(scope["Model"](zoo.tslib_options()))).kernel_sizes == (1,)
    for other in build("tslib-Transformer"), build("tslib-PatchTST", task_name="imputation"):
        with pytest.raises(ValueError, match="not a known forecaster"):
            attach_dpr(other.model)
