"""A causal call on one chunk of a sequence. The state is the inputs that the widest convolution still needs.

It is put in front of x, where the kernels read it as history: rows that are convolved but are not tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpr_kernels.dispatch.tensor_checks import check_tensor, wrong_shape
from dpr_kernels.dpr.checks import check_flag, check_tokens
from dpr_kernels.dpr.reference import without_autocast


def with_state(
    x: Tensor,
    mask: Tensor | None,
    state: Tensor | None,
    conv_weights: Sequence[Any],
    causal: Any,
    return_state: Any,
) -> tuple[Tensor, Tensor | None, int]:
    """Return x and the mask with the state's rows in front, and how many those are."""
    check_flag("return_state", return_state)
    if not causal:
        raise ValueError("causal is False, but should be True with a state: a token would need later chunks")
    check_tokens(x, mask)
    # A weight of the wrong kind is refused by name later.
    widths = [weight.size(-1) for weight in conv_weights if isinstance(weight, Tensor) and weight.ndim]
    history, (*batch, _, channels) = int(max([1, *widths])) - 1, x.shape
    expected = (*batch, history, channels)
    if state is None:
        state = x.new_zeros(expected)
    elif check_tensor("state", state, (x.dtype,), x.device) != expected:
        raise wrong_shape("state", state.shape, f"[..., max(k_i) - 1, d] = {list(expected)}")
    if not history:
        return x, mask, 0
    if x.dtype is torch.float32:
        rows = torch.cat([state, x], -2)
    else:
        with without_autocast(x):  # on a CPU, its `cat` refuses the other half type
            rows = torch.cat([state, x], -2)
    return rows, None if mask is None else F.pad(mask, (history, 0), value=True), history


def next_state(rows: Tensor, mask: Tensor | None, history: int) -> Tensor:
    """The end of `rows`: a copy wherever a view would keep a long chunk alive or alias a saved tensor."""
    start = rows.shape[-2] - history
    state = rows.narrow(-2, start, history)
    # For a token or two the copy would be a tenth of the call.
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not 0 < start <= history:
        state = state.clone(memory_format=torch.contiguous_format)
    return state if mask is None else state.masked_fill_(~mask[..., start:, None], 0)
