"""Repeated calls on the CPU, forward and backward, leave nothing behind."""

import ctypes
import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from dpr_kernels import fused_dpr, sparse_ridge_solve
from tests import dpr_calls
from tests.backends import kernels  # noqa: F401
from tests.ridge import problems

LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")

OPS = {
    "fused_dpr": (fused_dpr, dpr_calls.make_call((2, 3, 8), (3,), 4, 2)),
    "sparse_ridge_solve": (sparse_ridge_solve, problems.make_call((2,), 4, 2)),
}


def counters(tensors):
    """Each in units of the least that a leak can add to it: a block has 32 bytes or more."""
    gc.collect()
    LIBC.mallinfo2.restype = type("Info", (ctypes.Structure,), {"_fields_": [("all", ctypes.c_size_t * 10)]})
    _, _, _, _, mapped, _, _, on_the_heap, _, _ = LIBC.mallinfo2().all
    return {
        "C blocks": (mapped + on_the_heap) / 32,
        "Python blocks": sys.getallocatedblocks(),
        "references": sum(map(sys.getrefcount, [*tensors, None, True, False])),
        "references from C++": sum(tensor._use_count() for tensor in tensors),
    }


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("calls", [1000, pytest.param(100_000, marks=pytest.mark.huge)])
@pytest.mark.parametrize("name", OPS)
def test_nothing_grows(kernels, name, calls):  # noqa: F811
    op, call = OPS[name]
    tensors = list(dpr_calls.named_tensors(call).values())

    def repeat(times):
        for _ in range(times):
            output = op(**call, backend=kernels.name)
            torch.autograd.grad(output, tensors, output.detach())

    repeat(200)  # fills the caches and free lists
    before, resident = counters(tensors), resident_bytes()
    repeat(calls)
    growth = {counter: value - before[counter] for counter, value in counters(tensors).items()}
    assert max(growth.values()) < 500, growth
    assert resident_bytes() - resident < 2**20
