"""Many cases in one run, and the few figures that sum them up."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dpr.bench import compare, ridge, sweep_cases
from dpr.bench.cases import Case, half_dtype
from dpr.bench.compare import PASSES, Ceiling, Result, Row
from dpr.bench.timing import median_seconds
from dpr_kernels import backend_for, fused_dpr, ridge_backend_for

_SECONDS = 1.0  # for each pass of a case
_LARGE_BYTES = 16 << 20
_FEW_TOKENS = 64
_AT_PEAK, _SCALING = "were PyTorch's projection at the FMA peak", "all threads against one"


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _refusal(choose: Callable[..., str], one: Any, device: torch.device, backend: str) -> RuntimeError | None:
    try:
        choose(**one.arguments(device), backend=backend)
    except RuntimeError as refusal:
        return refusal
    return None


def _at_peak(case: Case, result: Result, ceiling: Ceiling) -> dict[str, float]:
    """The speed-up that no better BLAS could take away."""
    z = torch.randn(case.tokens, len(case.kernels) * case.channels)
    weight, h = torch.randn(case.context, z.shape[1]), torch.randn(len(z), case.context)
    dz, dweight = torch.empty_like(z), torch.empty_like(weight)
    products = {
        "h": lambda: torch.mm(z, weight.T, out=h),
        "dz": lambda: torch.mm(h, weight, out=dz),
        "dweight": lambda: torch.mm(h.T, z, out=dweight),
    }
    least = 2 * z.numel() * case.context / ceiling.rate
    lost = [1e3 * max(0, t - least) for t in median_seconds(products, z.device, _SECONDS / 4).values()]
    row = result.rows[0]
    return {
        # Noise apart, what is left cannot be less than the products at the peak.
        name: max(row.speed_up[name] * row.milliseconds[name] - sum(lost[:count]), 1e3 * count * least)
        / row.milliseconds[name]
        for name, count in zip(PASSES, (1, 2 if case.frozen else 3), strict=True)
    }


def _scaling(arguments: dict[str, Any], backend: str) -> dict[str, float]:
    gains = {}
    for backward, name in zip((False, True), PASSES, strict=True):
        call = compare.timed_call(functools.partial(fused_dpr, backend=backend), arguments, backward)
        with torch.set_grad_enabled(backward):
            times = median_seconds({"one": _threads(1)(call), "all": call}, torch.device("cpu"), _SECONDS)
        gains[name] = times["one"] / times["all"]
    return gains


def _measure_dpr(case: Case, device: torch.device, names: Sequence[str], compiled: bool) -> Result:
    ceiling = compare.measure_ceiling(device)
    result = compare.measure(case, device, ceiling, names, compiled, _SECONDS)
    if device.type == "cpu" and ceiling and case.dtype == "float32":
        result.probes[_AT_PEAK] = _at_peak(case, result, ceiling)
    if device.type == "cpu" and case.bytes >= _LARGE_BYTES and torch.get_num_threads() > 1:
        result.probes[_SCALING] = _scaling(case.arguments(device), names[0])
    return result


def _parts(op: str, seed: int, count: int, device: torch.device) -> tuple[list[Any], str, Callable, Callable]:
    """An op's cases, the name of their batch size, its choice of back end, and how to measure a case."""
    if op == "ridge":
        measure = functools.partial(ridge.measure, seconds=_SECONDS)
        return sweep_cases.ridge_cases(seed, count), "problems", ridge_backend_for, measure
    half = str(half_dtype(device) if device.type == "cuda" else torch.bfloat16).removeprefix("torch.")
    return sweep_cases.dpr_cases(seed, count, half), "sequences", backend_for, _measure_dpr


def sweep(
    op: str, seed: int, count: int, device: torch.device, names: Sequence[str], compiled: bool
) -> Iterator[Result]:
    """A third of the cases run on one thread. A back end sits out those that are past its limits."""
    cases, batch_axis, choose, measure = _parts(op, seed, count, device)
    ones = [dataclasses.replace(case, **{batch_axis: 1}) for case in cases]
    refusals = {name: [_refusal(choose, one, device, name) for one in ones] for name in names}
    for reasons in refusals.values():
        if all(reasons):
            raise reasons[0]  # type: ignore[misc]
    for i, alone in enumerate(sweep_cases.Draws(f"threads {seed}", count).one_in(3)):
        if willing := [name for name in names if not refusals[name][i]]:
            with _threads(1 if alone and device.type == "cpu" else torch.get_num_threads()):
                yield measure(cases[i], device, willing, compiled)


def _figures(taken: list[tuple[Result, Row]]) -> dict[str, dict[str, float]]:
    every = [row.speed_up for _, row in taken]
    single = [(r.case, row) for r, row in taken if isinstance(r.case, Case) and r.case.dtype == "float32"]
    at_peak, scaling = (
        [r.probes[name] for r, row in taken if name in r.probes and row is r.rows[0]]
        for name in (_AT_PEAK, _SCALING)
    )
    mean, large = statistics.geometric_mean, f"{_SCALING}, from {_LARGE_BYTES >> 20} MB"
    figures: list[tuple[str, Callable[[list[float]], float], list[dict[str, float]]]] = [
        ("geometric mean", mean, every),
        ("geometric mean, fp32", mean, [row.speed_up for _, row in single]),
        (f"geometric mean, fp32, {_AT_PEAK}", mean, at_peak),
        (
            f"worst fp32 case of {_FEW_TOKENS} tokens or more",
            min,
            [row.speed_up for case, row in single if case.tokens >= _FEW_TOKENS],
        ),
        ("worst case", min, every),
        (f"{large}: geometric mean", mean, scaling),
        (f"{large}: worst", min, scaling),
    ]
    return {
        name: {"gain": combine([gain for each in gains for gain in each.values()]), "cases": len(gains)}
        for name, combine, gains in figures
        if gains
    }


def summarise(results: Sequence[Result]) -> dict[str, dict[str, dict[str, float]]]:
    """For each back end, speed-ups over both passes of the cases that it took."""
    taken: dict[str, list[tuple[Result, Row]]] = {}
    for result in results:
        for row in result.rows:
            if row.fused:
                taken.setdefault(row.contender, []).append((result, row))
    return {label: _figures(rows) for label, rows in taken.items()}
