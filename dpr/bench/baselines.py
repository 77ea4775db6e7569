"""The op as a PyTorch user would write it, in the paper's form and in the form that compiles best."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Convolutions = Callable[[Tensor, list[Tensor], list[Tensor], bool], Tensor]


def _padding(width: int, causal: bool) -> tuple[int, int]:
    left = width - 1 if causal else (width - 1) // 2
    return left, width - 1 - left


def _conv1d(x: Tensor, weights: list[Tensor], biases: list[Tensor], causal: bool) -> Tensor:
    channels_first = x.transpose(1, 2)
    branches = []
    for weight, bias in zip(weights, biases, strict=True):
        left, right = _padding(weight.shape[-1], causal)
        if left == right:
            branches.append(F.conv1d(channels_first, weight, bias, padding=left, groups=len(weight)))
        else:
            branches.append(F.conv1d(F.pad(channels_first, (left, right)), weight, bias, groups=len(weight)))
    return torch.cat(branches, 1).transpose(1, 2)


def _shifted_sums(x: Tensor, weights: list[Tensor], biases: list[Tensor], causal: bool) -> Tensor:
    branches = []
    for weight, z in zip(weights, biases, strict=True):
        padded = F.pad(x, (0, 0, *_padding(weight.shape[-1], causal)))
        for tap, column in enumerate(weight[:, 0].T.contiguous()):
            z = z + padded[:, tap : tap + x.shape[1]] * column
        branches.append(z)
    return torch.cat(branches, -1)


def _dpr(convolutions: Convolutions, a: dict[str, Any]) -> Tensor:
    x = a["x"]
    z = convolutions(x, a["conv_weights"], a["conv_biases"], a["causal"])
    context = F.gelu(F.linear(z, a["proj_weight"], a["proj_bias"]))
    cosines = F.linear(F.normalize(context, dim=-1), F.normalize(a["centroids"], dim=-1))
    return x * (1 + a["gamma"] * ((a["tau"] * cosines).softmax(-1) @ a["basis"]))


def conv1d_form(**arguments: Any) -> Tensor:
    return _dpr(_conv1d, arguments)


def shifted_sums_form(**arguments: Any) -> Tensor:
    return _dpr(_shifted_sums, arguments)


def in_float32(form: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, **arguments: form(x=x.float(), **arguments).to(x.dtype)


FORMS = {"Conv1d": conv1d_form, "shifted sums": shifted_sums_form}
