"""An adapted model that is compiled, exported, traced or recomputed."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dpr import attach_dpr, detach_dpr
from tests.hosts.net import Net
from tests.hosts.zoo import randomise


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


@pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated, and warns of each shape that is checked
def test_a_saved_graph_is_right_for_another_batch_size(x):
    model = Net(arrange=lambda h: h.permute(2, 0, 1, 3).contiguous())  # strides that hold the batch size
    randomise(attach_dpr(model, head="head", layout="L B C d"))
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()
    more = torch.cat([x, -x])
    for graph in exported, torch.jit.trace(model, x, check_trace=False):
        torch.testing.assert_close(graph(more), model(more))
    with pytest.raises(torch.jit.frontend.NotSupportedError):  # rather than a script without the adapter
        torch.jit.script(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_head_gives_the_same_gradients(x, reentrant):
    model = Net()
    layer = randomise(attach_dpr(model, head="head"))
    expected = torch.autograd.grad(model(x).sum(), list(layer.parameters()))
    checkpoint(model.head, model.embed(x), use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close([p.grad for p in layer.parameters()], list(expected))
