"""Training in several processes. Each takes a share of every batch, so the recipe stays the same."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from dpr.common.messages import argument

T = TypeVar("T")


@contextlib.contextmanager
def processes(device: torch.device) -> Iterator[torch.device]:
    """Join the other processes that `torchrun` started, if any, and yield this one's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or size() > 1:
        yield device
        return
    if device.type == "cuda":
        if device.index is not None:
            raise ValueError(
                f"{argument('device')} is '{device}', but under torchrun each process has its own: use 'cuda'"
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # If torch imports this later, it keeps the group as a default argument. The group's threads then
    # run on, and can abort the process as it exits.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """This process's number, before it joins the others and after it leaves them too."""
    if size() > 1:
        return dist.get_rank()
    return int(os.environ.get("RANK", 0)) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else 0


def is_leader() -> bool:
    """Whether this is the one process that writes and prints."""
    return rank() == 0


def from_leader(compute: Callable[[], T]) -> T:
    """Call `compute` in the leader alone, and give every process its result."""
    if size() == 1:
        return compute()
    box: list[Any] = [compute() if is_leader() else None]
    dist.broadcast_object_list(box)
    return box[0]


def synchronised(model: nn.Module) -> nn.Module:
    """Wrap `model` so that its gradients are averaged over the processes."""
    # A user's module may skip other layers in each step and each process, as LayerDrop does.
    return model if size() == 1 else nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def average_in_place(*tensors: torch.Tensor) -> None:
    if size() > 1:
        for tensor in tensors:
            dist.all_reduce(tensor.div_(size()))
