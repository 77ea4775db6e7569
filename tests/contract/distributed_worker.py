"""One rank of `test_distributed.py`. Its arguments are those of `main`."""

import datetime
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from tests.dpr_calls import BACKWARD_TOLERANCE, FORWARD_TOLERANCE, Layer, assert_all_close, make_call

SIZES = ((2, 5, 6), (2,), 5, 3)


def two_layers(backend, device):
    return torch.nn.Sequential(*(Layer(make_call(*SIZES, seed=i, device=device), backend) for i in range(2)))


def change_in_one_step(model, share, x):
    """How one step on `share` changes the output for `x`, which shows every gradient."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    with torch.no_grad():
        before = model(x)
    model(share).square().mean().backward()
    optimiser.step()
    with torch.no_grad():
        return model(x) - before


def fsdp1(model, device):
    policy = ModuleWrapPolicy({Layer})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=next(model.parameters()).device)


def fsdp2(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)  # frees the weights until backward
    return model


def main(rank, ranks, store, backend, device):
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl",
        store=dist.FileStore(store, ranks),
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(seconds=120),
    )
    x = make_call(*SIZES, device=device)["x"].detach()
    expected = change_in_one_step(two_layers("reference", device), x, x)
    for name, wrap in {
        "DDP": lambda model, _: DistributedDataParallel(model),
        "FSDP1": fsdp1,
        "FSDP2": fsdp2,
    }.items():
        actual = change_in_one_step(wrap(two_layers(backend, device), device), x.chunk(ranks)[rank], x)
        assert_all_close([actual], [expected], BACKWARD_TOLERANCE)
        print(name)
    model, mesh = two_layers(backend, device), init_device_mesh(device, (ranks,))
    expected = model(x)
    y = distribute_module(model, mesh)(distribute_tensor(x, mesh, [Shard(0)]))
    assert_all_close([y.full_tensor()], [expected], FORWARD_TOLERANCE)
    print("DTensor")
    dist.destroy_process_group()
    # DTensor keeps the group alive, and gloo's threads abort if they free a tensor while Python exits.
    time.sleep(0.5)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
