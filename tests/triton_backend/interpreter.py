"""Adjustments to Triton's interpreter, for the tests alone."""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder


def skip_idle_work():
    """Leave out two chores that change no result and take half of the interpreter's time."""
    # It repeats all integer arithmetic in 64 bits, for an assertion that it never makes.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    # It patches triton.language anew whenever one jit function calls another. The first time is enough.
    patch_and_call = InterpretedFunction.__call__

    def call(self, *args, **kwargs):
        known = self.rewritten_fn.get(self.fn)
        return known(*args, **kwargs) if known else patch_and_call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call


def _widened(handle):
    if handle.dtype.is_bf16():  # which the interpreter keeps as 16-bit integers
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _truncated(values):
    return (values.view(np.int32) & -(1 << 13)).view(np.float32)


def _split(values):
    """The nearest TF32 number, and what a tensor core reads of the remainder."""
    big = _truncated((values.view(np.int32) + (1 << 12)).view(np.float32))
    return big, _truncated(values - big)


def _as_bf16(values):
    return TensorHandle(torch.tensor(values).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def round_as_a_gpu(monkeypatch):
    """Give bf16's casts and arithmetic, and the operands of products, the digits that they have on a GPU."""
    cast = interpreter_builder.cast_impl

    def cast_impl(source, target):
        if source.dtype.is_floating() and target.scalar.is_bf16():
            return _as_bf16(_widened(source))
        if source.dtype.is_bf16():
            return cast(TensorHandle(_widened(source), tl.float32), target)
        return cast(source, target)

    def with_bf16(name, formula):
        others = getattr(interpreter_builder, name)

        def operation(*handles):
            if not handles[0].dtype.is_bf16():
                return others(*handles)
            return _as_bf16(formula(*(_widened(handle).astype(np.float64) for handle in handles)))

        monkeypatch.setattr(interpreter_builder, name, operation)

    with_bf16("create_fmul", np.multiply)
    with_bf16("create_fma", lambda a, b, c: a * b + c)
    monkeypatch.setattr("dpr_kernels.dpr.triton.limits.MULTIPLIES_BF16", True)

    def create_dot(a, b, total, precision, _):
        a, b = _widened(a), _widened(b)
        if precision.name == "TF32x3":
            (a, a_rest), (b, b_rest) = _split(a), _split(b)
            product = a_rest @ b + a @ b_rest + a @ b
        else:
            product = _truncated(a) @ _truncated(b)
        return TensorHandle(product + total.data, total.dtype.scalar)

    monkeypatch.setattr(interpreter_builder, "cast_impl", cast_impl)
    monkeypatch.setattr(
        interpreter_builder, "create_fp_to_fp", lambda source, target, _: cast_impl(source, target)
    )
    monkeypatch.setattr(interpreter_builder, "create_dot", create_dot)
