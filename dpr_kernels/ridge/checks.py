"""The solver's argument checks."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.tensor_checks import check_tensor, wrong_shape
from dpr_kernels.ridge.operands import MAX_EXPERTS, MAX_SEARCHED_K, MAX_SUPPORTS, count_supports

NAMES = ("gram", "rhs", "ridge", "w", "dw")
_FLOATS = (torch.float32, torch.float64)


def check_k(k: Any) -> int:
    if type(k) is not int and (isinstance(k, bool) or not isinstance(k, Integral | torch.SymInt)):
        raise TypeError(f"k is {k!r}, but should be an int")
    if k < 1:
        raise ValueError(f"k is {k}, but should be at least 1")
    return int(k)


def check_sizes(name: str, experts: int, k: int) -> None:
    """Raise if the search is too large. With k >= E there is another method."""
    if experts > MAX_EXPERTS:
        raise ValueError(f"{name} has E = {experts} experts, but should have at most {MAX_EXPERTS}")
    if k < experts and (k > MAX_SEARCHED_K or count_supports(experts, k) > MAX_SUPPORTS):
        most = sum([count_supports(experts, size) <= MAX_SUPPORTS for size in range(1, MAX_SEARCHED_K)])
        raise ValueError(
            f"k is {k}, but should be at most {most} with E = {experts}, or else at least E: an exact search "
            f"would try too many supports, as the limit is {MAX_SUPPORTS:,}"
        )


def size_refusal(gram: Tensor, k: int, max_experts: int, max_k: int) -> str | None:
    """Why a back end with these limits cannot take a call."""
    for name, size, most in (("E", gram.shape[-1], max_experts), ("k", k, max_k)):
        if size > most:
            return f"{name} is {size}, but should be at most {most}"
    return None


def check(gram: Tensor, rhs: Tensor, ridge: Tensor | None, k: int) -> torch.Size:
    """Raise unless the arguments make a valid call, and return the shape of its batch."""
    shape = check_tensor("gram", gram, _FLOATS, None)
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] == 0:
        raise wrong_shape("gram", shape, "[..., E, E] with E >= 1")
    experts, batch = int(shape[-1]), shape[:-2]
    check_sizes("gram", experts, k)
    shape = check_tensor("rhs", rhs, (gram.dtype,), gram.device)
    if not shape or shape[-1] != experts:
        raise wrong_shape("rhs", shape, f"[..., E] = [..., {experts}]")
    batch = broadcast("rhs", shape[:-1], batch)
    if ridge is not None:
        batch = broadcast("ridge", check_tensor("ridge", ridge, _FLOATS, gram.device), batch)
    return batch


def broadcast(name: str, shape: torch.Size, batch: torch.Size) -> torch.Size:
    """torch.broadcast_shapes would import SymPy, which takes a second."""
    padding = len(batch) - len(shape)
    pairs = list(zip((1,) * padding + tuple(shape), (1,) * -padding + tuple(batch), strict=True))
    if any(own != other and own != 1 and other != 1 for own, other in pairs):
        raise ValueError(f"{name} has batch axes {list(shape)}, but they should broadcast with {list(batch)}")
    return torch.Size([other if own == 1 else own for own, other in pairs])


def check_extras(gram: Tensor, batch: torch.Size, w: Tensor, dw: Tensor) -> None:
    """What a backward pass takes besides."""
    expected = (*batch, gram.shape[-1])
    for name, tensor in (("w", w), ("dw", dw)):
        if check_tensor(name, tensor, (gram.dtype,), gram.device) != expected:
            raise wrong_shape(name, tensor.shape, f"[..., E] = {list(expected)}")
