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
    return value.detach().double().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def relative_error(value: Tensor, expected: Tensor) -> float:
    """The absolute error where `expected` is all zeros, as the solver's gradients are at a vertex."""
    return float((value - expected).norm() / (expected.norm() or 1))


def exact_results(arguments: dict[str, Any]) -> dict[str, Tensor]:
    x = arguments["x"]
    exact = {name: as_double(value) for name, value in arguments.items() if name != "x"}
    chunks = [
        results(fused_dpr, {**exact, "x": as_double(piece), "backend": "reference"}, None)
        for piece in x.split(max(1, _CHUNK_ELEMENTS // x[0].numel()))
    ]
    pieces = {name: [chunk[name] for chunk in chunks] for name in chunks[0]}
    return {
        name: torch.cat(p) if name in ("y", "grad x") else torch.stack(p).sum(0) for name, p in pieces.items()
    }


def errors(
    op: Callable[..., Tensor], arguments: dict[str, Any], exact: dict[str, Tensor] | None = None
) -> dict[str, float]:
    """The relative L2 error of y and of each gradient."""
    exact = exact or exact_results(arguments)
    actual = results(op, arguments, _incoming(exact["y"]))
    found = {name: relative_error(value, exact[name]) for name, value in actual.items()}
    with torch.no_grad():  # which may be other code
        return found | {"y without gradients": relative_error(op(**arguments), exact["y"])}


def judge(label: str, found: dict[str, float], tolerances: tuple[float, float]) -> float:
    """Return the worst error, or raise if the output's or a gradient's is past its tolerance."""
    for name, error in found.items():
        tolerance = tolerances[name.startswith("grad")]
        if not error <= tolerance:
            raise WrongAnswerError(f"{label} is wrong: {name} is off by {error:.1e}, past {tolerance:.0e}")
    return max(found.values())


def verify(label: str, op: Callable[..., Tensor], arguments: dict[str, Any], dtype: torch.dtype) -> float:
    return judge(label, errors(op, arguments), TOLERANCES[dtype])
