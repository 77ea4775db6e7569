"""An adapted model under DataParallel and DDP."""

import copy
import datetime
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dpr import attach_dpr, detach_dpr
from tests.hosts.net import Net
from tests.hosts.zoo import randomise

# Kept for good. Gloo's destructor joins its threads under the GIL, which one that just worked may need.
GROUPS = []


def test_each_replica_of_data_parallel_uses_its_own_layer(x, monkeypatch):
    def broadcast(tensors, devices, detach=False):  # the one step of `replicate` that needs GPUs
        return [[tensor * (1 + device) for tensor in tensors] for device in devices]

    monkeypatch.setitem(nn.parallel.replicate.__globals__, "_broadcast_coalesced_reshape", broadcast)
    model = Net()
    randomise(attach_dpr(nn.DataParallel(model), head="head"))
    doubled, before = copy.deepcopy(model), model(x)
    doubled.load_state_dict({key: 2 * value for key, value in model.state_dict().items()})
    first, second = nn.parallel.replicate(model, [0, 1])
    assert torch.equal(second(x), doubled(x))
    assert torch.equal(first(x), before)
    assert torch.equal(model(x), before)
    second(x).sum().backward()
    assert model.dpr.basis.grad.any()


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_ddp_keeps_the_ranks_layers_equal(x, wrapped_first, monkeypatch):
    store, models = dist.HashStore(), [Net(), Net()]

    def rank(index):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = datetime.timedelta(seconds=60)
        group = dist.ProcessGroup(store, index, 2)
        GROUPS.append(group)
        gloo = dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(gloo)
        group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, index, 2, options))
        model = models[index]
        del model.spare
        if not wrapped_first:
            attach_dpr(model, head="head", gamma=1.0)
        wrapper = nn.parallel.DistributedDataParallel(model, process_group=group)
        if wrapped_first:
            attach_dpr(wrapper, head="head", gamma=1.0)
        wrapper(x[index : index + 1]).square().mean().backward()
        return wrapper

    with ThreadPoolExecutor(2) as pool:
        wrappers = list(pool.map(rank, range(2)))
    whole = copy.deepcopy(models[0])
    expected = torch.autograd.grad(whole(x).square().mean(), list(whole.parameters()))
    for model in models:
        torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))
    if wrapped_first:
        monkeypatch.setattr(dist, "all_reduce", None)  # a detached layer waits for no other rank
        detach_dpr(wrappers[0])(x).sum().backward()
        monkeypatch.setattr(dist, "is_initialized", lambda: True)  # as where a process is one rank
        with pytest.raises(ValueError, match="pass that wrapper"):
            attach_dpr(wrappers[0].module, head="head")
