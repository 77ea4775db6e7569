"""Adjustments to Triton's interpreter, for the tests alone."""

import dataclasses

import numpy as np
import torch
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
    return handle.data


def _truncated(values):
    return (values.view(np.int32) & -(1 << 13)).view(np.float32)


def _split(values):
    """The nearest TF32 number, and what a tensor core reads of the remainder."""
    big = _truncated((values.view(np.int32) + (1 << 12)).view(np.float32))
    return big, _truncated(values - big)


def round_as_a_gpu(monkeypatch):
    """Give casts to bf16, and the operands of products, the digits that they have on a GPU."""
    cast = interpreter_builder.cast_impl

    def cast_impl(source, target):
        if source.dtype.is_fp32() and target.scalar.is_bf16():
            bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
            return TensorHandle(bits.numpy(), target.scalar)
        if source.dtype.is_bf16() and target.scalar.is_fp32():
            return TensorHandle(_widened(source), target.scalar)
        return cast(source, target)

    def create_dot(a, b, total, precision, _):
        a, b = _widened(a), _widened(b)
        if precision.name == "TF32x3":
            (a, a_rest), (b, b_rest) = _split(a), _split(b)
            product = a_rest @ b + a @ b_rest + a @ b
        else:
            product = _truncated(a) @ _truncated(b)
        return TensorHandle(product + total.data, total.dtype.scalar)

    monkeypatch.setattr(interpreter_builder, "cast_impl", cast_impl)
    monkeypatch.setattr(interpreter_builder, "create_dot", create_dot)
