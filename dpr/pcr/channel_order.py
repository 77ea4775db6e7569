"""Whether a backbone knows a channel by its position, so that it must not be given them in another order."""

import copy
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dpr.common.seeding import seeded
from dpr.hosts.module_paths import unwrap
from dpr.models import DPRNet
from dpr.pcr.batches import Source, map_tensors

_TOLERANCE = 1e-3  # of the largest value: sums over the channels round differently in another order


def reorder_channels(backbone: nn.Module, positions: Sequence[int]) -> nn.Module:
    """The backbone for the channels at these positions, where one past its last is a new channel.

    Only DPRNet's own weights for each channel are known, and so can be moved. That is done to a copy.
    """
    if not isinstance(unwrap(backbone)[1], DPRNet):
        return backbone
    backbone = copy.deepcopy(backbone)
    net = unwrap(backbone)[1]
    assert isinstance(net, DPRNet)
    net.add_channels(max(max(positions) + 1 - net.num_channels, 0))
    net.num_channels = len(positions)
    for parameter in net.revin.parameters():
        parameter.data = parameter.data[list(positions)]
    return backbone


def depends_on_channel_order(source: Source) -> bool:
    """Whether reordering a batch's channels does more than reorder its forecasts and features."""
    inputs, targets, series = next(source.unread())
    if series is not None or targets.dim() == 2:
        return False
    channels = targets.shape[2]

    def reordered(order: list[int]) -> list[Tensor]:
        def probe(x: Tensor) -> Tensor:
            if not (x.is_floating_point() and x.dim() == 3 and x.shape[2] == channels):
                return x
            x = x.nan_to_num()
            return (x + torch.rand_like(x) * (x.abs().mean().item() or 1))[..., order]  # x may be all zeros

        moved = dataclasses.replace(source, backbone=reorder_channels(source.backbone, order))
        with seeded(0, source.device):
            reading = moved.run(map_tensors(inputs[:1] if isinstance(inputs, Tensor) else inputs, probe))
        back = torch.tensor(order).argsort()
        return [reading.forecast[..., back], reading.features[:, back]]

    def alike(a: Tensor, b: Tensor) -> bool:
        return bool((a - b).abs().max() <= max(_TOLERANCE, 4 * torch.finfo(a.dtype).eps) * a.abs().max())

    same = list(range(channels))
    swapped = [*reversed(same[:2]), *same[2:]]
    rotated = [*same[1:], *same[:1]]
    try:  # a swap and a rotation generate every order
        first, *others = map(reordered, (same, swapped, rotated))
    except (RuntimeError, ValueError, IndexError, AssertionError):  # the backbone refuses another order
        return True
    return not all(all(map(alike, first, other)) for other in others)
