"""Many cases in one run, and the few figures that sum them up."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dpr.bench import compare, ridge, sweep_cases
from dpr.bench.cases import Case, dtype_name, half_dtype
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


def _refusal(choose: Callable[..., str], case: Any, device: torch.device, backend: str) -> str | None:
    try:
        choose(**case.arguments(device), backend=backend)
    except RuntimeError as refusal:
        return str(refusal)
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
    peak_ms = 1e3 * 2 * z.numel() * case.context / ceiling.rate
    seconds = median_seconds(products, z.device, _SECONDS / 4)
    lost_ms = [max(0, 1e3 * taken - peak_ms) for taken in seconds.values()]
    fused, gains = result.rows[0], {}
    for backward, name in zip((False, True), PASSES, strict=True):
        count = case.products(backward)
        pytorch_ms = fused.speed_up[name] * fused.milliseconds[name]
        # Noise could otherwise leave less time than the products take at the peak.
        ideal_ms = max(pytorch_ms - sum(lost_ms[:count]), count * peak_ms)
        gains[name] = ideal_ms / fused.milliseconds[name]
    return gains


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


class _Sweep(NamedTuple):
    cases: list[Any]
    batch_field: str  # of a case
    choose_backend: Callable[..., str]
    measure: Callable[..., Result]


def _sweep_of(op: str, seed: int, count: int, device: torch.device) -> _Sweep:
    if op == "ridge":
        measure = functools.partial(ridge.measure, seconds=_SECONDS)
        return _Sweep(sweep_cases.ridge_cases(seed, count), "problems", ridge_backend_for, measure)
    half = dtype_name(half_dtype(device) if device.type == "cuda" else torch.bfloat16)
    return _Sweep(sweep_cases.dpr_cases(seed, count, half), "sequences", backend_for, _measure_dpr)


def sweep(
    op: str, seed: int, count: int, device: torch.device, names: Sequence[str], compiled: bool
) -> Iterator[Result]:
    """On a CPU, a third of the cases run on one thread. A back end skips those that are past its limits."""
    cases, batch_field, choose_backend, measure = _sweep_of(op, seed, count, device)
    smallest = [dataclasses.replace(case, **{batch_field: 1}) for case in cases]
    refusals = {name: [_refusal(choose_backend, case, device, name) for case in smallest] for name in names}
    for reasons in refusals.values():
        if all(reasons):
            raise RuntimeError(reasons[0])
    for i, one_thread in enumerate(sweep_cases.Draws(f"threads {seed}", count).one_in(3)):
        if able := [name for name in names if not refusals[name][i]]:
            with _threads(1 if one_thread and device.type == "cpu" else torch.get_num_threads()):
                yield measure(cases[i], device, able, compiled)


def _figures(taken: list[tuple[Result, Row]]) -> dict[str, dict[str, float]]:
    """Sum up one back end's rows. A figure that no case bears on is left out."""
    every, fp32, fp32_many_tokens = [], [], []
    probes: dict[str, list[dict[str, float]]] = {_AT_PEAK: [], _SCALING: []}
    for result, row in taken:
        every.append(row.speed_up)
        if isinstance(result.case, Case) and result.case.dtype == "float32":
            fp32.append(row.speed_up)
            if result.case.tokens >= _FEW_TOKENS:
                fp32_many_tokens.append(row.speed_up)
        if row is result.rows[0]:  # only the first back end is probed
            for name, gains in result.probes.items():
                probes[name].append(gains)

    mean, large = statistics.geometric_mean, f"{_SCALING}, from {_LARGE_BYTES >> 20} MB"
    figures: list[tuple[str, Callable[[list[float]], float], list[dict[str, float]]]] = [
        ("geometric mean", mean, every),
        ("geometric mean, fp32", mean, fp32),
        (f"geometric mean, fp32, {_AT_PEAK}", mean, probes[_AT_PEAK]),
        (f"worst fp32 case of {_FEW_TOKENS} tokens or more", min, fp32_many_tokens),
        ("worst case", min, every),
        (f"{large}: geometric mean", mean, probes[_SCALING]),
        (f"{large}: worst", min, probes[_SCALING]),
    ]
    return {
        name: {"gain": combine([gain for by_pass in cases for gain in by_pass.values()]), "cases": len(cases)}
        for name, combine, cases in figures
        if cases
    }


def summarise(results: Sequence[Result]) -> dict[str, dict[str, dict[str, float]]]:
    """For each back end, speed-ups over both passes of the cases that it took."""
    taken: dict[str, list[tuple[Result, Row]]] = {}
    for result in results:
        for row in result.rows:
            if row.fused:
                taken.setdefault(row.contender, []).append((result, row))
    return {label: _figures(rows) for label, rows in taken.items()}
