"""The op as a PyTorch user would write it, in the paper's form and in the form that compiles best."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Convolutions = Callable[[Tensor, list[Tensor], list[Tensor], list[tuple[int, int]]], Tensor]


def _padding(width: int, causal: bool, history: int) -> tuple[int, int]:
    """Negative where a convolution has no use for the first rows of a state."""
    left = width - 1 if causal else (width - 1) // 2
    return left - history, width - 1 - left


def _conv1d(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], paddings: list[tuple[int, int]]
) -> Tensor:
    channels_first = x.transpose(1, 2)
    branches = []
    for weight, bias, (left, right) in zip(weights, biases, paddings, strict=True):
        if left == right:
            branches.append(F.conv1d(channels_first, weight, bias, padding=left, groups=len(weight)))
        else:
            branches.append(F.conv1d(F.pad(channels_first, (left, right)), weight, bias, groups=len(weight)))
    return (torch.cat(branches, 1) if len(branches) > 1 else branches[0]).transpose(1, 2)


def _shifted_sums(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], paddings: list[tuple[int, int]]
) -> Tensor:
    branches = []
    for weight, z, padding in zip(weights, biases, paddings, strict=True):
        padded = F.pad(x, (0, 0, *padding))
        length = padded.shape[1] - weight.shape[-1] + 1
        for tap, column in enumerate(weight[:, 0].T.contiguous()):
            z = z + padded[:, tap : tap + length] * column
        branches.append(z)
    return torch.cat(branches, -1)


def _dpr(convolutions: Convolutions, call: dict[str, Any]) -> Tensor:
    x, mask, state = call["x"], call.get("mask"), call.get("state")
    rows = x if mask is None else x.masked_fill(~mask[..., None], 0)
    if state is not None:
        rows = torch.cat([state.to(x.dtype), rows], 1)
    history = rows.shape[1] - x.shape[1]
    paddings = [_padding(weight.shape[-1], call["causal"], history) for weight in call["conv_weights"]]
    z = convolutions(rows, call["conv_weights"], call["conv_biases"], paddings)
    context = F.gelu(F.linear(z, call["proj_weight"], call["proj_bias"]))
    logits = call["tau"] * F.linear(F.normalize(context, dim=-1), F.normalize(call["centroids"], dim=-1))
    if call.get("top_k"):
        logits = logits.masked_fill(logits < logits.topk(call["top_k"]).values[..., -1:], -torch.inf)
    routing = logits.softmax(-1) if mask is None else logits.softmax(-1) * mask[..., None]
    return x * (1 + call["gamma"] * (routing @ call["basis"]))


def conv1d_form(**arguments: Any) -> Tensor:
    return _dpr(_conv1d, arguments)


def shifted_sums_form(**arguments: Any) -> Tensor:
    return _dpr(_shifted_sums, arguments)


def in_float32(form: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, **arguments: form(x=x.float(), **arguments).to(x.dtype)


FORMS = {"Conv1d": conv1d_form, "shifted sums": shifted_sums_form}
