"""The choice of a call's route and back end, for either pass of either op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import is_grad_enabled

from dpr_kernels.dispatch import fast_path, self_check
from dpr_kernels.dispatch.availability import BACKENDS
from dpr_kernels.dispatch.backend_choice import first_able, load, require
from dpr_kernels.dispatch.op import Op, Tensors
from dpr_kernels.dispatch.tensor_checks import check_storages, with_memory
from dpr_kernels.dispatch.torch_compat import allows_fast_path, has_storage, needs_reference, tf32_allowed

# The routes. Not an Enum, whose members are slow to look up.
REFERENCE = "reference"  # plain PyTorch
DISPATCHER = "dispatcher"  # a kernel, through `torch.ops`, where compilers, modes and subclasses see it
FAST_PATH = "fast path"  # a kernel, called directly


@dataclass(frozen=True, slots=True)
class Plan:
    route: str
    backend: str
    kernels: Any  # the back end's module; None for the reference
    checked: Any  # what `Op.check` found
    recorded: bool  # by autograd
    warning: str | None = None  # why `auto` passed over a faster back end


def is_recorded(tensors: Tensors) -> bool:
    return is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _only_the_reference_can(inputs: Tensors, extras: Tensors) -> bool:
    # Only a DTensor has placements, and it knows how to shard only PyTorch's own ops.
    if needs_reference((*inputs, *extras)) or inputs[0].is_meta or hasattr(inputs[0], "placements"):
        return True
    # A backward pass that is itself differentiated, or whose gradients come batched.
    return bool(extras) and (is_grad_enabled() or not all(t is None or has_storage(t) for t in extras))


def _choose(op: Op, inputs: Tensors, options: Any, backend: str, extras: Tensors, route: str) -> Plan:
    checked = op.check(inputs, options, extras)
    if backend != "auto" and backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but should be 'auto' or one of {BACKENDS}")
    warning = None
    if backend == "reference" or _only_the_reference_can(inputs, extras):
        backend = "reference"
    elif backend != "auto":
        require(op.package, backend, inputs[0], checked.sizes, op.reference_only(inputs))
    elif op.reference_only(inputs):
        backend = "reference"
    else:
        check = self_check.for_call(op, checked, inputs, options, extras)
        backend, warning = first_able(op.package, inputs[0], checked.sizes, check)
    if backend == "reference":
        return Plan(REFERENCE, backend, None, checked, is_recorded(inputs), warning)
    return Plan(route, backend, load(op.package, backend), checked, is_recorded(inputs), warning)


def _admit(op: Op, inputs: Tensors, options: Any, backend: str, extras: Tensors, route: str) -> Plan:
    checked = op.check(inputs, options, extras)
    require(op.package, backend, inputs[0], checked.sizes, op.reference_only(inputs))
    return Plan(route, backend, load(op.package, backend), checked, is_recorded((*inputs, *extras)))


def plan_call(
    op: Op,
    inputs: Tensors,
    options: Any,
    backend: str,
    extras: Tensors = (),
    eager: bool = False,
    make: Callable[..., Plan] = _choose,
) -> Plan:
    """Check a call, which is a backward pass if it has `extras`, and say how it is to run.

    `eager` says that the caller has just found the fast path allowed.
    """
    tensors, key = (*inputs, *extras), None
    if eager or allows_fast_path(tensors):
        # On a GPU, the gradients wanted and TF32 choose among kernels, each of which has its own self-check.
        grad_enabled, on_gpu = is_grad_enabled(), getattr(inputs[0], "is_cuda", False)
        if signature := fast_path.signature(tensors, grad_enabled or on_gpu):
            key = make, op, op.plan_key(options), backend, signature, grad_enabled, on_gpu and tf32_allowed()
            try:
                if plan := fast_path.plan_cache.get(key):
                    return plan
            except TypeError:  # a list for an option, which the checks refuse by name
                key = None
    plan = make(op, inputs, options, backend, extras, FAST_PATH if key else DISPATCHER)
    check_storages(op.names(inputs, options), with_memory(tensors))
    if key and not self_check.must_wait(inputs[0].device):
        fast_path.remember(key, plan)
    return plan


def plan_launch(op: Op, inputs: Tensors, options: Any, backend: str, extras: Tensors = ()) -> Plan:
    """Check a call that has come through the dispatcher, for the kernels that it names."""
    return plan_call(op, inputs, options, backend, extras, make=_admit)
