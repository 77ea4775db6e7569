import pytest
import torch

from dpr import DPRNet
from dpr.layer import dpr_layers


def small(lookback=24, **options):
    torch.manual_seed(0)
    return DPRNet(lookback, 5, 3, **{"d_model": 16, "gamma": 1.0} | options).eval()


@pytest.mark.parametrize(("use_dpr", "count"), [(True, 601_776), (False, 563_310)])
def test_has_the_authors_parameter_count(use_dpr, count):
    assert sum(p.numel() for p in DPRNet(96, 96, 7, use_dpr=use_dpr).parameters()) == count


@pytest.mark.parametrize("lookback", [2, 7, 8, 23, 36])
def test_every_step_of_any_lookback_is_in_a_patch(lookback):
    model = small(lookback, d_model=9)
    assert model(torch.randn(4, lookback, 3)).shape == (4, 5, 3)
    series = torch.randn(1, 3, lookback, requires_grad=True)
    model.embed(series).square().sum().backward()
    assert series.grad.all()


def test_a_forecast_depends_on_its_own_window_and_channel_only():
    x = torch.randn(4, 24, 3, requires_grad=True)
    small()(x)[1, :, 2].sum().backward()
    assert x.grad.any(1).nonzero().tolist() == [[1, 2]]


def test_a_forecast_follows_its_windows_level_and_scale():
    model, x = small(), torch.randn(4, 24, 3)
    torch.testing.assert_close(model(5 * x + 20), 5 * model(x) + 20, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(model(torch.full_like(x, 3)), torch.full((4, 5, 3), 3.0), atol=1e-2, rtol=0)


def test_the_residual_switch_adds_the_blocks_input_back():
    with_residual, without = small(residual=True).blocks[0], small(residual=False).blocks[0]
    h = torch.randn(2, 3, 4, 16)
    z = h + without.mlp(h)
    torch.testing.assert_close(without(h), without.dpr(without.norm(z)))
    torch.testing.assert_close(with_residual(h), z + without(h))


def test_leaving_dpr_out_changes_nothing_else():
    x = torch.randn(4, 24, 3)
    assert torch.equal(small(use_dpr=False)(x), small(gamma=0.0)(x))
    assert not torch.equal(small(use_dpr=False)(x), small()(x))


def test_the_kernel_and_the_reference_give_a_stack_the_same_gradients():
    x, gradients = torch.randn(4, 24, 3), {}
    for backend in ("cpu", "reference"):
        model = small(num_blocks=2, backend=backend)
        assert [layer.backend for layer in dpr_layers(model)] == [backend, backend]
        model(x).square().mean().backward()
        gradients[backend] = {name: p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(gradients["cpu"], gradients["reference"], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("shape", [(4, 3, 24), (24, 3), (4, 25, 3), (4, 24, 1)])
def test_a_wrong_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"should have shape .*\[B, 24, 3\]"):
        small()(torch.zeros(shape))


@pytest.mark.parametrize(
    "option", [{"lookback": 0}, {"num_blocks": 0}, {"dropout": 1}, {"stride": 17}], ids=str
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        small(**option)
