"""Runs both ops through Triton's real compiler and launcher, over the stand-in for libcuda.

Prints, for each launch, what the back end asked for and what reached the driver. Run it as a module, without
the interpreter.
"""

import ctypes
import json
import re
import struct
import sys

import torch

from dpr_kernels import fused_dpr, sparse_ridge_solve
from dpr_kernels.runtime import triton as runtime
from tests.dpr_calls import make_call
from tests.triton_backend.stub_driver import STREAM, pretend_to_have_an_h100

SCRATCH_POINTERS = 2  # which Triton appends to every kernel's arguments


class Launch(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_uint64),
        ("launches", ctypes.c_uint64),
        ("grid", ctypes.c_uint64 * 3),
        ("threads", ctypes.c_uint64),
        ("shared_bytes", ctypes.c_uint64),
        ("stream", ctypes.c_uint64),
        ("arguments", ctypes.c_uint64 * 128),
    )


def as_words(values):
    """The bits that a kernel should get. Tuples are flattened, and None is not passed."""
    for value in values:
        if isinstance(value, tuple):
            yield from as_words(value)
        elif isinstance(value, torch.Tensor):
            yield value.data_ptr()
        elif isinstance(value, float):
            yield int.from_bytes(struct.pack("d", value), sys.byteorder)
        elif value is not None:
            yield value


def record_launches(records):
    last = Launch.in_dll(ctypes.CDLL("libcuda.so.1"), "last_launch")
    launch = runtime.Launcher.__call__

    def recording(launcher, kernel, programs, options, *arguments):
        passed = [
            value for value, param in zip(arguments, kernel.params, strict=True) if not param.is_constexpr
        ]
        words = [*as_words(passed), *[0] * SCRATCH_POINTERS]
        cached = kernel.__name__ in launcher._binaries
        last.count, last.launches = len(words), 0
        launch(launcher, kernel, programs, options, *arguments)

        binary = launcher._binaries[kernel.__name__]
        parameters = re.search(r"\.entry \w+\((.*?)\)", binary.asm["ptx"], re.DOTALL)[1]
        widths = map(int, re.findall(r"\.param \.[a-z](\d+)", parameters))
        asked = {
            "launches": 1,
            "grid": [programs, 1, 1],
            "threads": 32 * options.warps,
            "shared_bytes": binary.metadata.shared,
            "stream": STREAM,
            "arguments": words,
        }
        received = {name: getattr(last, name) for name in asked}
        received["grid"] = list(last.grid)
        received["arguments"] = [
            word % (1 << bits) for word, bits in zip(last.arguments, widths, strict=False)
        ]
        records.append({"kernel": kernel.__name__, "cached": cached, "asked": asked, "received": received})

    runtime.Launcher.__call__ = recording


def main():
    records = []
    pretend_to_have_an_h100()
    record_launches(records)
    # Triton would compile a size of 1 into the kernel, and the second call would then reuse it wrongly.
    for batch, length in ((1, 1), (70, 5)):
        call = make_call((batch, length, 16), (2,), 16, 3, torch.bfloat16, masked=True, return_routing=True)
        outputs = fused_dpr(**call, backend="triton")
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

        gram = torch.eye(2, dtype=torch.float64).repeat(batch, 1, 1).requires_grad_()
        w = sparse_ridge_solve(gram, gram.detach().sum(-1), 1, ridge=0.1 * batch, backend="triton")
        w.backward(torch.ones_like(w))
    json.dump(records, sys.stdout)


if __name__ == "__main__":
    main()
