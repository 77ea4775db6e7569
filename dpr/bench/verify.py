"""Checks an implementation's output and every gradient against the fp64 reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dpr.bench.cases import trainable
from dpr_kernels import fused_dpr

# Relative L2 error of (the output, each gradient).
TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.float16: (2e-3, 1e-2), torch.bfloat16: (1e-2, 5e-2)}
_CHUNK_ELEMENTS = 1 << 22  # the reference takes whole sequences in chunks, to bound its memory
_CLEAR_LEAD = 0.9  # where a pattern's weight is over this share of another's, rounding may swap their ranks


class WrongAnswerError(RuntimeError):
    pass


def results(op: Callable[..., Tensor], arguments: dict[str, Any], dy: Tensor | None) -> dict[str, Tensor]:
    y, inputs = op(**arguments), trainable(arguments)
    gradients = torch.autograd.grad(y, list(inputs.values()), _incoming(y) if dy is None else dy.to(y))
    return {"y": y.detach()} | {f"grad {name}": g for name, g in zip(inputs, gradients, strict=True)}


def _incoming(y: Tensor) -> Tensor:
    # A squared loss: under random gradients tau's would be a sum that cancels, with no stable relative error.
    return y.detach() / 16


def as_double(value: Any) -> Any:
    if isinstance(value, list):
        return [as_double(tensor) for tensor in value]
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def relative_error(value: Tensor, expected: Tensor) -> float:
    """The absolute error where `expected` is all zeros, as the solver's gradients are at a vertex."""
    return float((value - expected).norm() / (expected.norm() or 1))


def _exact_chunk(arguments: dict[str, Any]) -> dict[str, Tensor]:
    """A token that `top_k` could route either way is not `counted`: its y and its dy are taken as zero."""
    arguments = {name: as_double(value) for name, value in arguments.items()} | {"backend": "reference"}
    k, counted = arguments.get("top_k"), torch.ones_like(arguments["x"][..., :1], dtype=torch.bool)
    if k and k < len(arguments["basis"]):
        dense: dict[str, Any] = arguments | {"top_k": None, "return_routing": True}
        weights = fused_dpr(**dense)[1].sort(descending=True).values
        counted = weights[..., k, None] <= _CLEAR_LEAD * weights[..., k - 1, None]
    return {"counted": counted} | results(lambda **call: fused_dpr(**call) * counted, arguments, None)


def exact_results(arguments: dict[str, Any]) -> dict[str, Tensor]:
    x, batched = arguments["x"], {"x", "mask", "state"} & set(arguments)
    size = max(1, _CHUNK_ELEMENTS // x[0].numel())
    chunks = [
        _exact_chunk(arguments | {name: arguments[name][start : start + size] for name in batched})
        for start in range(0, len(x), size)
    ]
    pieces = {name: [chunk[name] for chunk in chunks] for name in chunks[0]}
    per_token = ("counted", "y", "grad x")
    return {name: torch.cat(p) if name in per_token else torch.stack(p).sum(0) for name, p in pieces.items()}


def errors(
    op: Callable[..., Tensor], arguments: dict[str, Any], exact: dict[str, Tensor] | None = None
) -> dict[str, float]:
    """The relative L2 error of y and of each gradient."""
    exact = exact or exact_results(arguments)
    counted = exact.get("counted", True)
    actual = results(lambda **call: op(**call) * counted, arguments, _incoming(exact["y"]))
    found = {name: relative_error(value, exact[name]) for name, value in actual.items()}
    with torch.no_grad():  # which may be other code
        return found | {"y without gradients": relative_error(op(**arguments) * counted, exact["y"])}


def judge(label: str, found: dict[str, float], tolerances: tuple[float, float]) -> float:
    """Return the worst error, or raise if the output's or a gradient's is past its tolerance."""
    output_tolerance, gradient_tolerance = tolerances
    for name, error in found.items():
        tolerance = gradient_tolerance if name.startswith("grad") else output_tolerance
        if not error <= tolerance:
            raise WrongAnswerError(f"{label} is wrong: {name} is off by {error:.1e}, past {tolerance:.0e}")
    return max(found.values())


def verify(label: str, op: Callable[..., Tensor], arguments: dict[str, Any], dtype: torch.dtype) -> float:
    return judge(label, errors(op, arguments), TOLERANCES[dtype])
