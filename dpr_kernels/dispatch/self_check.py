"""Before `auto` first uses a GPU kernel on a card, compares it with the reference on small fixed inputs.

A configuration is everything that can choose other compiled code: the op's sizes and options, and each
tensor's dtype, layout and alignment, and whether it wants a gradient.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpr_kernels.dispatch.availability import installation_digest
from dpr_kernels.dispatch.backend_choice import load
from dpr_kernels.dispatch.fast_path import PLAIN_TYPES
from dpr_kernels.dispatch.op import Op, Sample, Tensors
from dpr_kernels.dispatch.tensor_checks import PACK, layout_of
from dpr_kernels.dispatch.torch_compat import tf32_allowed, without_compiled_autograd

# Relative L2 error of an output, and of a gradient: a few times what right kernels show.
TOLERANCES = {
    torch.float64: (1e-9, 1e-7),
    torch.float32: (2e-5, 2e-4),
    torch.float16: (4e-3, 2e-2),
    torch.bfloat16: (3e-2, 1e-1),
}
_PASSED = "passed"
_THREAD = "dpr-kernels self-check"


class Operand(NamedTuple):
    dtype: torch.dtype
    layout: str = "contiguous"
    aligned: bool = True
    wanted: bool = False


class Configuration(NamedTuple):
    sizes: tuple
    options: Any
    coarsest: torch.dtype
    tf32: bool
    inputs: tuple[Operand | None, ...]
    incoming: tuple[Operand | None, ...]  # empty where there is no backward pass


_verdicts: dict[tuple, str] = {}


def must_wait(device: torch.device) -> bool:
    """A graph capture allows no synchronisation, and would record the check."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_running() -> bool:
    """A sample cannot fill a GPU, so a kernel that loops over tiles should then get few programs."""
    return threading.current_thread().name == _THREAD


def _operand(tensor: Tensor | None, trains: bool = False) -> Operand | None:
    if tensor is None:
        return None
    wanted = trains and tensor.requires_grad
    if tensor.ndim > 3 and not tensor.is_contiguous():
        tensor = tensor.detach().flatten(0, -3)  # as a kernel gets it, which may be as a copy
    address = tensor.data_ptr() if type(tensor) in PLAIN_TYPES else tensor.storage_offset() * tensor.itemsize
    return Operand(tensor.dtype, layout_of(tensor), bool(address % 16 == 0), wanted)


def for_call(
    op: Op, checked: Any, inputs: Tensors, options: Any, extras: Tensors
) -> Callable[[str], str | None]:
    """A function that says why a back end is not to be trusted with calls like this one."""

    def failure(backend: str) -> str | None:
        operands = tuple(_operand(t, bool(extras) or torch.is_grad_enabled()) for t in inputs)
        incoming = tuple(map(_operand, extras[1:]))
        if not extras and any(operand and operand.wanted for operand in operands):
            # The usual backward pass. Any other is a configuration of its own, and is checked when it comes.
            incoming = (Operand(inputs[0].dtype), *[None] * (op.max_outputs - 1))
        precision = op.coarsest_dtype(inputs, options), tf32_allowed()
        configuration = Configuration(*op.configuration(checked, options), *precision, operands, incoming)
        key = op, backend, inputs[0].device, configuration
        if key not in _verdicts:
            if must_wait(inputs[0].device):
                return "cannot check itself during a graph capture: make the call once beforehand"
            _verdicts[key] = _verdict(*key)
        return None if _verdicts[key] == _PASSED else _verdicts[key]

    return failure


@functools.cache
def _card_and_versions(device: torch.device) -> list[Any]:
    facts: list[Any] = [installation_digest(), torch.__version__]
    if device.type == "cuda":
        facts += [torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        facts.append(importlib.metadata.version("triton"))
    with contextlib.suppress(OSError):
        facts.append(Path("/proc/driver/nvidia/version").read_text())
    return facts


def _in_new_thread(function: Callable[[], str]) -> str:
    """A new thread is outside the caller's autocast, inference mode, hooks and tracing."""
    future: Future[str] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # An executor would take no work once the program's main thread has ended.
    threading.Thread(target=work, name=_THREAD).start()
    return future.result()


def _cache_file(backend: str, device: torch.device, *subject: object) -> Path:
    name = repr([backend, _card_and_versions(device), *subject])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dpr-kernels")
    return folder / hashlib.sha256(name.encode()).hexdigest()[:32]


def _read(path: Path) -> str | None:
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeError):
        return None
    return text[:-1] if text.endswith("\n") else None  # else it is still being written


def _write(path: Path, verdict: str) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(verdict + "\n", encoding="utf-8")
    except OSError:  # with a read-only home, each process checks for itself
        return False
    return True


def _synchronize(device: torch.device) -> None:
    """Raises if any kernel has faulted. From then on, every CUDA call in the process fails."""
    torch.get_device_module(device).synchronize(device)


def _raise_if_faulted(backend: str, device: torch.device, fault_file: Path) -> None:
    try:
        _synchronize(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if _write(fault_file, f"faulted on this card ({cause}); delete {fault_file} to try it again"):
            advice = "Restart the program: backend='auto' will then skip that back end."
        else:
            advice = (
                f"This could not be recorded in {fault_file.parent}, so restart the program with "
                "XDG_CACHE_HOME set to a writable folder, or with backend='reference'."
            )
        problem = f"The back end {backend!r} faulted in its self-check ({cause})"
        raise RuntimeError(f"{problem}, and this process can no longer use {device}. {advice}") from error


def _verdict(op: Op, backend: str, device: torch.device, configuration: Configuration) -> str:
    # A fault costs the user a restart, so it rules out the whole back end and not one configuration.
    fault_file = _cache_file(backend, device)
    verdict_file = _cache_file(backend, device, op.name, configuration)
    fault = _read(fault_file)
    if not fault and (verdict := _read(verdict_file)):
        return verdict

    _synchronize(device)  # an earlier fault surfaces here, where no kernel of ours is blamed for it
    if fault:
        return fault
    try:
        verdict = _in_new_thread(functools.partial(_compare, op, backend, device, configuration))
    except torch.OutOfMemoryError:
        raise  # the kernel is not to blame, and the caller may know what to do
    except Exception as error:  # a compiler can raise anything; the next process tries again
        _raise_if_faulted(backend, device, fault_file)
        return f"failed to compile or run ({type(error).__name__}: {str(error)[-300:]})"
    _write(verdict_file, verdict)
    return verdict


def _laid_out(values: Tensor, operand: Operand | None, device: torch.device) -> Any:
    if operand is None:
        return None
    *rows, width = values.shape or (1,)
    step = 2 if operand.layout == "strided" else 1
    room = width + PACK if operand.layout == "packed" else step * width  # for each row
    start = 0 if operand.aligned else 1
    memory = torch.zeros(start + math.prod(rows) * room, dtype=operand.dtype, device=device)
    return memory[start:].view(*rows, room)[..., : step * width : step].view(values.shape).copy_(values)


def _results(
    op: Op, backend: str, device: torch.device, configuration: Configuration, sample: Sample
) -> Iterator[tuple[str, bool, Tensor, Tensor]]:
    """Each result's name, whether it is a gradient, and its value from the kernels and from the reference."""
    options, operands = configuration.options, configuration.inputs
    inputs = [_laid_out(t, operand, device) for t, operand in zip(sample.inputs, operands, strict=True)]
    wanted = [bool(operand and operand.wanted) for operand in operands]
    exact = [
        t if t is None or not t.is_floating_point() else t.detach().double().requires_grad_(want)
        for t, want in zip(inputs, wanted, strict=True)
    ]
    counted = True if sample.counted is None else sample.counted.to(device)[..., None]

    kernels, expected = load(op.package, backend), op.reference(exact, options)
    results = op.forward(kernels, op.check(inputs, options, ()), inputs, options, any(wanted))
    for i, (actual, value) in enumerate(zip(results, expected, strict=False)):
        yield f"output {i}", False, actual * counted, value * counted
    if not any(wanted):
        return

    # A squared loss, tilted along the last axis: under a random gradient a sum such as tau's would cancel.
    # It shrinks with that axis, so that such a sum stays within fp16's range.
    tilted = [
        y.detach() * counted * torch.linspace(0.2, 0.4, y.shape[-1], device=device) / y.shape[-1] ** 0.5
        for y in expected
    ]
    incoming = [
        _laid_out(dy, operand, device) for dy, operand in zip(tilted, configuration.incoming, strict=False)
    ]
    extras = (results[-1], *incoming, *[None] * (op.max_outputs - len(incoming)))
    actuals = op.backward(kernels, op.check(inputs, options, extras), inputs, options, extras, wanted)
    loss: Any = sum((y * dy).sum() for y, dy in zip(expected, incoming, strict=True) if dy is not None)
    if loss.requires_grad:
        loss.backward()
    for name, gradient, leaf in zip(op.names(inputs, options), actuals, exact, strict=False):
        if gradient is not None:
            exact_gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            yield f"the gradient of {name}", True, gradient, exact_gradient


def _compare(op: Op, backend: str, device: torch.device, configuration: Configuration) -> str:
    # Autograd's own thread for the GPU may be the one that waits for this check.
    with torch.autograd.set_multithreading_enabled(False), without_compiled_autograd():
        present = [operand is not None for operand in configuration.inputs]
        for sample in op.samples(configuration.sizes, configuration.options, present):
            largest = 0.0
            for name, is_gradient, actual, expected in _results(op, backend, device, configuration, sample):
                size = float(expected.detach().norm())
                largest = max(largest, size)
                # A gradient that vanishes has no relative error, so it is measured against the other results.
                scale = size if size > 1e-6 else largest
                error = float((actual - expected.detach()).norm()) / (scale or 1)
                if not error <= TOLERANCES[configuration.coarsest][is_gradient]:
                    return f"gave a wrong result on this card ({name} is off by {error:.1e})"
    return _PASSED
