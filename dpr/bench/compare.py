"""One case, measured: each contender is checked, and then all are timed in turns."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dpr.bench.baselines import FORMS, conv1d_form, in_float32
from dpr.bench.cases import Case, leaves, trainable
from dpr.bench.timing import back_to_back_seconds, median_seconds
from dpr.bench.verify import TOLERANCES, errors, exact_results, judge
from dpr_kernels import backend_for, backends, cpu_peak_flops, fused_dpr

Op = Callable[..., Tensor]
PASSES = ("forward", "forward + backward")
_COPY_BYTES = 512 << 20


@dataclass(frozen=True)
class Ceiling:
    """What bounds the op: multiply-adds on a CPU, memory on a GPU."""

    name: str
    unit: str  # "FLOP/s" or "B/s"
    rate: float


@dataclass(frozen=True)
class Row:
    contender: str
    fused: bool
    milliseconds: dict[str, float]  # by pass
    speed_up: dict[str, float]  # over the best of PyTorch's forms
    ceiling_share: dict[str, float] | None
    saved_for_backward: float  # besides the inputs, as a multiple of the first
    error: float  # the worst among the output and the gradients
    back_to_back_milliseconds: dict[str, float] | None = None  # by pass, on a GPU


@dataclass(frozen=True)
class Result:
    case: Any  # a dataclass of the op's, which prints as a title
    ceiling: Ceiling | None
    rows: list[Row]  # the fused ones first
    threads: int = field(default_factory=torch.get_num_threads)
    probes: dict[str, dict[str, float]] = field(default_factory=dict)  # a sweep's further ratios, by pass


def measure_ceiling(device: torch.device) -> Ceiling | None:
    if device.type == "cuda":
        source, target = torch.empty((2, _COPY_BYTES), dtype=torch.uint8, device=device)
        seconds = median_seconds({"copy": lambda: target.copy_(source)}, device, 0.2)["copy"]
        return Ceiling("copy bandwidth", "B/s", 2 * _COPY_BYTES / seconds)
    return Ceiling("FMA peak", "FLOP/s", cpu_peak_flops()) if backends()["cpu"] else None


def autocast(dtype: torch.dtype, device: torch.device) -> contextlib.AbstractContextManager:
    # No cache of cast weights: they may change between calls.
    return torch.autocast(device.type, dtype, enabled=dtype is not torch.float32, cache_enabled=False)


def _autocasting(op: Callable, dtype: torch.dtype, device: torch.device) -> Op:
    return op if dtype is torch.float32 else autocast(dtype, device)(op)  # type: ignore[operator]


def forget_compiled() -> None:
    torch.compiler.reset()  # past eight shapes, a function would silently run uncompiled
    # Inductor writes these two into its code, but its disk cache does not always tell them apart.
    threads, instruction_set = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    torch.compiler.config.cache_key_tag = f"{threads} {instruction_set}"


def _multiplies_natively(dtype: torch.dtype, device: torch.device) -> bool:
    """Without instructions for a half type, PyTorch's products take several times as long as in fp32."""
    if device.type != "cpu" or dtype is torch.float32:
        return True
    kind = "bf16" if dtype is torch.bfloat16 else "fp16"
    found = any(kind in name and present for name, present in torch.cpu.get_capabilities().items())
    return found and torch.backends.cpu.get_cpu_capability() != "AVX2"


def contenders(
    arguments: dict[str, Any], names: Sequence[str], compiled: bool, dtype: torch.dtype
) -> dict[str, Op]:
    """`fused_dpr` on each named back end, then PyTorch's forms. Each compiles when it is first called."""
    device = arguments["x"].device
    ops = {}
    for backend in names:
        chosen = _autocasting(backend_for, dtype, device)(**arguments, backend=backend)
        ops[f"fused_dpr ({chosen})"] = _autocasting(
            functools.partial(fused_dpr, backend=backend), dtype, device
        )

    def baseline(form: Op, compile_it: bool = False) -> Op:
        native = _multiplies_natively(dtype, device)
        op = form if native else in_float32(form)
        if compile_it:
            op = torch.compile(fullgraph=True, dynamic=False)(op)
        return _autocasting(op, dtype, device) if native else op

    ops["eager, Conv1d"] = baseline(conv1d_form)
    if compiled:
        forget_compiled()
        ops |= {f"compiled, {name}": baseline(form, compile_it=True) for name, form in FORMS.items()}
    else:
        ops["eager, shifted sums"] = baseline(FORMS["shifted sums"])
    return ops


def _is_fused(label: str) -> bool:
    return label.startswith(("fused_dpr", "sparse_ridge_solve"))


def checked_contenders(
    arguments: dict[str, Any], names: Sequence[str], compiled: bool, precision: torch.dtype | None = None
) -> tuple[dict[str, Op], dict[str, float]]:
    """The contenders by label, and each one's worst error. Raises if one is wrong."""
    dtype = precision or arguments["x"].dtype
    ops, exact = contenders(arguments, names, compiled, dtype), exact_results(arguments)
    worst = {}
    for label, op in ops.items():
        found = errors(op, arguments, exact)
        # PyTorch's forms need only show that they compute the same op: cuDNN rounds fp32 to TF32, and under
        # autocast their sums for the parameters' gradients can overflow.
        if not _is_fused(label) and dtype is not torch.float32:
            found = {name: found[name] for name in ("y", "grad x")}
        tolerances = TOLERANCES[dtype if _is_fused(label) else torch.bfloat16]
        worst[label] = judge(label, found, tolerances)
    return ops, worst


def timed_call(op: Op, arguments: dict[str, Any], backward: bool) -> Callable[[], object]:
    """The forward pass is inference, so call it with gradients off."""
    if not backward:
        return functools.partial(op, **arguments)
    inputs, dy = list(trainable(arguments).values()), torch.ones_like(op(**arguments))
    return lambda: torch.autograd.grad(op(**arguments), inputs, dy)


def _saved_for_backward(op: Op, arguments: dict[str, Any]) -> float:
    saved = {}

    def record(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        op(**arguments)
    inputs = list(leaves(arguments).values())
    for tensor in inputs:
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(saved.values()) / inputs[0].nbytes


def race(
    ops: dict[str, Op],
    worst: dict[str, float],
    arguments: dict[str, Any],
    device: torch.device,
    seconds: float,
    at_ceiling: dict[str, float],
) -> list[Row]:
    """Time checked contenders. `at_ceiling` is each pass's time at the hardware's limit, if that is known."""
    fused = set(filter(_is_fused, ops))

    times = {}
    back_to_back: dict[str, dict[str, float]] = {label: {} for label in ops}
    for backward, name in zip((False, True), PASSES, strict=True):
        calls = {label: timed_call(op, arguments, backward) for label, op in ops.items()}
        with torch.set_grad_enabled(backward):
            times[name] = median_seconds(calls, device, seconds)
            if device.type == "cuda":
                for label, call in calls.items():
                    back_to_back[label][name] = 1e3 * back_to_back_seconds(call, device)
    best = {name: min(t for label, t in times[name].items() if label not in fused) for name in PASSES}

    return [
        Row(
            contender=label,
            fused=label in fused,
            milliseconds={name: 1e3 * times[name][label] for name in PASSES},
            speed_up={name: best[name] / times[name][label] for name in PASSES},
            ceiling_share={name: at_ceiling[name] / times[name][label] for name in at_ceiling} or None,
            saved_for_backward=_saved_for_backward(op, arguments),
            error=worst[label],
            back_to_back_milliseconds=back_to_back[label] or None,
        )
        for label, op in ops.items()
    ]


def measure(
    case: Case,
    device: torch.device,
    ceiling: Ceiling | None,
    names: Sequence[str] = ("auto",),
    compiled: bool = True,
    seconds: float | None = None,
) -> Result:
    """The contenders share `seconds` in each pass. By default a CPU gets more, as its timings vary more."""
    if seconds is None:
        seconds = 1.0 if device.type == "cuda" else 3.0
    arguments = case.arguments(device)
    ops, worst = checked_contenders(arguments, names, compiled, case.precision)
    at_ceiling = {}
    if ceiling:
        work = case.bytes_moved if ceiling.unit == "B/s" else case.flops
        at_ceiling = {name: work(name != "forward") / ceiling.rate for name in PASSES}
    return Result(case, ceiling, race(ops, worst, arguments, device, seconds, at_ceiling))
