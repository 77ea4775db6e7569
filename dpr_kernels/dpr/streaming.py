"""A causal call on one chunk of a sequence. The state is the inputs that the widest convolution still needs.

It is put in front of x, where the kernels read it as history: rows that are convolved but are not tokens.
Padding on either side of a chunk is not part of the sequence.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpr_kernels.dispatch.tensor_checks import check_tensor, wrong_shape
from dpr_kernels.dpr.autocast import without_autocast
from dpr_kernels.dpr.checks import check_flag, check_tokens


class Chunk(NamedTuple):
    rows: Tensor  # the state, and then x
    mask: Tensor | None  # of those rows
    history: int  # how many rows are the state's
    moved: Tensor | None  # [..., 1]: how many padded tokens went from the front of x to its back


def with_state(
    x: Tensor,
    mask: Tensor | None,
    state: Tensor | None,
    conv_weights: Sequence[Any],
    causal: Any,
    return_state: Any,
) -> Chunk:
    """Put the state directly before each sequence's first real token."""
    check_flag("return_state", return_state)
    if not causal:
        raise ValueError("causal is False, but should be True with a state: a token would need later chunks")
    check_tokens(x, mask)
    # A weight of the wrong kind is refused by name later.
    widths = [weight.size(-1) for weight in conv_weights if isinstance(weight, Tensor) and weight.ndim]
    history, (*batch, length, channels) = int(max([1, *widths])) - 1, x.shape
    expected = (*batch, history, channels)
    if state is not None and check_tensor("state", state, (x.dtype,), x.device) != expected:
        raise wrong_shape("state", state.shape, f"[..., max(k_i) - 1, d] = {list(expected)}")
    if not history:
        return Chunk(x, mask, 0, None)

    moved = None
    is_one_token = type(length) is int and length <= 1  # a graph's length is not an int, and may be any
    if state is None:
        state = x.new_zeros(expected)  # which is how the convolutions read padding, so none has to move
    elif mask is not None and not is_one_token:
        moved = (mask.cumsum(-1) == 0).sum(-1, keepdim=True)
        order = _rotation(moved, length)
        x, mask = _take_rows(x, order), mask.gather(-1, order)
    if x.dtype is torch.float32:
        rows = torch.cat([state, x], -2)
    else:
        with without_autocast(x):  # on a CPU, its `cat` refuses the other half type
            rows = torch.cat([state, x], -2)
    return Chunk(rows, None if mask is None else F.pad(mask, (history, 0), value=True), history, moved)


def in_given_order(outputs: Sequence[Tensor], chunk: Chunk) -> Sequence[Tensor]:
    """Move the padding back to where the caller had it."""
    if chunk.moved is None:
        return outputs
    length = outputs[0].shape[-2]
    order = _rotation(length - chunk.moved, length)
    return [_take_rows(output, order) for output in outputs]


def next_state(chunk: Chunk) -> Tensor:
    """The rows that end with each sequence's last real token."""
    rows, mask, history, _ = chunk
    if mask is not None:
        end = (mask.flip(-1).cumsum(-1) > 0).sum(-1, keepdim=True)
        latest = end + torch.arange(-history, 0, device=rows.device)
        return _take_rows(rows, latest).masked_fill(~mask.gather(-1, latest)[..., None], 0)
    start = rows.shape[-2] - history
    state = rows.narrow(-2, start, history)
    # A view would keep a long chunk alive, or alias a saved tensor. For a token or two without gradients
    # it does neither, and the copy would be a tenth of the call.
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not 0 < start <= history:
        return state.clone(memory_format=torch.contiguous_format)
    return state


def _rotation(first: Tensor, length: int) -> Tensor:
    """The positions of each sequence, starting from its `first` and wrapping round."""
    positions = first + torch.arange(length, device=first.device)
    return positions.where(positions < length, positions - length)


def _take_rows(tensor: Tensor, positions: Tensor) -> Tensor:
    return tensor.gather(-2, positions[..., None].expand(*positions.shape, tensor.shape[-1]))
