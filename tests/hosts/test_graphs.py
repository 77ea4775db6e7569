"""An adapted model that is compiled, exported, traced or recomputed."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dpr import attach_dpr, detach_dpr
from tests.hosts.net import Net
from tests.hosts.zoo import randomise
from tests.jit import needs_jit_trace


def test_a_graph_compiled_earlier_is_not_reused(x):
    model = Net()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    before = compiled(x)
    layer = randomise(attach_dpr(compiled, head="head"))
    after = compiled(x)
    assert not torch.allclose(after, before)
    torch.testing.assert_close(after, model(x))
    gradients = [torch.autograd.grad(y.sum(), list(layer.parameters())) for y in (after, model(x))]
    torch.testing.assert_close(*gradients)
    detach_dpr(compiled)
    assert torch.equal(compiled(x), before)


@pytest.fixture
def time_first():
    """The strides of what enters its head hold the batch size."""
    model = Net(arrange=lambda h: h.permute(2, 0, 1, 3).contiguous())
    randomise(attach_dpr(model, head="head", layout="L B C d"))
    return model


def test_an_exported_graph_is_right_for_another_batch_size(x, time_first):
    exported = torch.export.export(time_first, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    more = torch.cat([x, -x])
    torch.testing.assert_close(exported.module()(more), time_first(more))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # for each shape that the layout checks
@needs_jit_trace
def test_a_trace_is_right_for_another_batch_size_and_a_script_is_refused(x, time_first):
    traced, more = torch.jit.trace(time_first, x, check_trace=False), torch.cat([x, -x])
    torch.testing.assert_close(traced(more), time_first(more))
    with pytest.raises(torch.jit.frontend.NotSupportedError):  # rather than a script without the adapter
        torch.jit.script(time_first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_head_gives_the_same_gradients(x, reentrant):
    model = Net()
    layer = randomise(attach_dpr(model, head="head"))
    expected = torch.autograd.grad(model(x).sum(), list(layer.parameters()))
    checkpoint(model.head, model.embed(x), use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close([p.grad for p in layer.parameters()], list(expected))
