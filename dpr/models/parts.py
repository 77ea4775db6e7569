"""Parts that the built-in forecasters share. The axis letters are explained in `dpr.models`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from dpr.common.checks import check_counts

WINDOW_EPS = 1e-6  # added to a window's variance


def check_window(x: Tensor, lookback: int, channels: int | None = None) -> None:
    """Raise unless x is [B, lookback, channels], with any number of channels if `channels` is None."""
    if x.dim() != 3 or x.shape[1] != lookback or channels not in (None, x.shape[2]):
        expected = f"[B, lookback, num_channels] = [B, {lookback}, {channels or 'any'}]"
        raise ValueError(f"x has shape {list(x.shape)}, but should have shape {expected}")


def normalise(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return [B, C, L] with mean 0 and deviation 1 along L, and the mean and deviation that it had."""
    mean = x.mean(-1, keepdim=True)
    centred = x - mean
    std = (centred.square().mean(-1, keepdim=True) + WINDOW_EPS).sqrt()
    return centred / std, mean, std


def register_constant(module: nn.Module, name: str, make: Callable[[], Tensor]) -> None:
    """A buffer that is not saved. Loading makes it again, as a model built on the meta device has none."""
    module.register_buffer(name, make(), persistent=False)
    module.register_load_state_dict_post_hook(partial(_refill, name, make))


def refill_constants(module: nn.Module) -> None:
    """Make the module's own constants again, as `reset_parameters` must after `to_empty`."""
    for hook in module._load_state_dict_post_hooks.values():
        if isinstance(hook, partial) and hook.func is _refill:
            hook(module, None)


def _refill(name: str, make: Callable[[], Tensor], module: nn.Module, _: object) -> None:
    if module.get_buffer(name).is_meta:
        setattr(module, name, make().to(next(module.parameters())))
    else:
        module.get_buffer(name).copy_(make())


class RevIN(nn.Module):
    """Reversible instance normalisation (Kim et al., 2022) of [B, C, L], along L."""

    def __init__(self, num_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_channels, 1))
        self.bias = nn.Parameter(torch.empty(num_channels, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the normalised windows, and the statistics that `restore` needs."""
        series, mean, std = normalise(x)
        return series * self.weight + self.bias, (mean, std)

    def add_channels(self, count: int) -> None:
        """New channels start from the mean of the present ones' weights."""
        for name, old in list(self.named_parameters()):
            grown = torch.cat([old, old.mean(0).expand(count, -1)]).detach()
            setattr(self, name, nn.Parameter(grown, old.requires_grad))

    def restore(self, y: Tensor, statistics: tuple[Tensor, Tensor]) -> Tensor:
        mean, std = statistics
        return (y - self.bias) * (std / (self.weight + WINDOW_EPS**2)) + mean


class PatchEmbedding(nn.Module):
    """[B, C, L] -> [B, C, P, d]: overlapping patches, projected, plus a sinusoidal or learned position."""

    position: Tensor

    def __init__(
        self, lookback: int, patch_length: int, stride: int, d_model: int, learned: bool = False
    ) -> None:
        super().__init__()
        check_counts(patch_length=patch_length, stride=stride, d_model=d_model)
        if stride > patch_length:
            raise ValueError(f"stride is {stride}, but should be at most patch_length = {patch_length}")
        self.patch_length, self.stride = patch_length, stride
        # Repeating the last value for one stride puts the newest steps in a patch, whatever L is.
        self.padding = max(stride, patch_length - lookback)
        self.num_patches = (lookback + self.padding - patch_length) // stride + 1
        self.project = nn.Linear(patch_length, d_model)
        if learned:
            self.position = nn.Parameter(torch.empty(self.num_patches, d_model))
            self.reset_parameters()
        else:
            register_constant(self, "position", partial(_sinusoids, self.num_patches, d_model))

    def reset_parameters(self) -> None:
        if isinstance(self.position, nn.Parameter):
            nn.init.uniform_(self.position, -0.02, 0.02)
        refill_constants(self)

    def forward(self, x: Tensor) -> Tensor:
        padded = torch.cat([x, x[..., -1:].expand(-1, -1, self.padding)], -1)
        patches = padded.unfold(-1, self.patch_length, self.stride).contiguous()
        return self.project(patches) + self.position


def _sinusoids(positions: int, d_model: int) -> Tensor:
    angles = torch.arange(positions)[:, None] * 10_000 ** -(torch.arange(0, d_model, 2) / d_model)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :d_model]
