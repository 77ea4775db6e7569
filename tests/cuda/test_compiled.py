"""What nvcc made of the kernels, read back from the built module for each architecture in it."""

import functools
import importlib.util
import re
import subprocess

import pytest

from benchmarks.kernels.instructions import cuda_kernels
from tests.cuda.emulation import SHARED_KB

# The template arguments as they are mangled: x's type, then the operands'.
F16, BF16, TF32, TF32X3 = "6__half", "13__nv_bfloat16", "NS0_4Tf32E", "NS0_6Tf32x3E"
ANY_PASS = {"fp32": "f" + TF32X3, "tf32": "f" + TF32, "bf16": BF16 + "S2_", "bf16 autocast": "f" + BF16}
FORWARD = ANY_PASS | {"fp16": F16 + "S2_", "fp16 autocast": "f" + F16}
BACKWARD = ANY_PASS | {"fp16": F16 + TF32}
KERNELS = {"forward_kernel": FORWARD, "routing_kernel": BACKWARD, "context_kernel": BACKWARD}
# Bytes. With none, nothing spills; the driver keeps 1 KB for each thread in any case.
RIDGE_STACKS = {
    "search_kernelILi4E": 0,
    "search_kernelILi8E": 1024,
    "search_kernelILi23E": 3584,
    "gradient_kernel": 256,
}


class Binary:
    """The module's machine code for one architecture."""

    def __init__(self, architecture):
        dump = functools.partial(cuda_kernels.dump, architecture)
        self.architecture, self.listing = architecture, dump("-sass")
        self.usage = {
            name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
            for name, line in re.findall(r"Function (\w+):\n(.*)", dump("-res-usage"))
        }
        self.code = {
            text.split()[0]: {int(at, 16): line for at, line in re.findall(r"/\*(\w{4,5})\*/ +(.*?);", text)}
            for text in self.listing.split("Function : ")[1:]
        }

    def instructions(self, kernel, dtype):
        (code,) = (code for name, code in self.code.items() if f"{kernel}I{KERNELS[kernel][dtype]}E" in name)
        return code

    def has(self, kernel, dtype, pattern):
        return any(re.search(pattern, line) for line in self.instructions(kernel, dtype).values())


@pytest.fixture(scope="module")
def cuobjdump(need):
    return need(cuda_kernels.find_cuobjdump(), "needs cuobjdump, from Triton or the CUDA toolkit")


@pytest.fixture(scope="module")
def module(need):
    need(importlib.util.find_spec("dpr_kernels._cuda"), "the cuda back end is not built, which needs nvcc")
    return importlib.import_module("dpr_kernels._cuda")


@pytest.fixture(scope="module")
def read(cuobjdump, module):
    return functools.cache(Binary)


@pytest.fixture(params=SHARED_KB, ids="sm_{}".format)
def binary(request, need, module, read):
    """The code that such a GPU would load: the newest of its own major version that it can run."""
    usable = [
        n for n in map(int, module.architectures.split()) if request.param // 10 * 10 <= n <= request.param
    ]
    return read(max(need(usable, f"the module was not built for sm_{request.param}")))


def test_products_run_on_tensor_cores(binary):
    if binary.architecture == 75:  # its tensor cores take only fp16
        assert all(binary.has("forward_kernel", d, r"HMMA\.1688\.F32 ") for d in ("fp16", "fp16 autocast"))
        return
    tf32, f16, bf16 = r"HMMA\.1688\.F32\.TF32", r"HMMA\.16816\.F32 ", r"HMMA\.16816\.F32\.BF16"
    for dtype in FORWARD:
        assert binary.has(
            "forward_kernel", dtype, bf16 if "bf16" in dtype else f16 if "fp16" in dtype else tf32
        )
    for dtype in BACKWARD:
        backward = bf16 if "bf16" in dtype else tf32
        assert binary.has("routing_kernel", dtype, tf32)
        assert binary.has("routing_kernel", dtype, backward)
        # dx's product takes its weights from global memory, and the weights' takes all from shared memory.
        loops = ["\n".join(loop) for loop in hot_loops(binary.instructions("context_kernel", dtype))]
        assert {"LDG" in loop for loop in loops if re.search(backward, loop)} == {True, False}


@pytest.mark.parametrize("kernel", KERNELS)
def test_memory_moves_128_bits_at_a_time(binary, kernel):
    staging = r"LDG\.E\.128\.SYS" if binary.architecture == 75 else r"LDGSTS\.E\.BYPASS\S*\.128"
    for dtype in KERNELS[kernel]:
        assert binary.has(kernel, dtype, r"LDG\.E\.128" if kernel == "routing_kernel" else staging)
        assert binary.has(kernel, dtype, r"STG\.E\.128")


def hot_loops(code):
    """Each loop that multiplies, as its instructions less those of the loops inside it."""
    jumps = ((re.search(r"\bBRA\b.*0x(\w+)", line), at) for at, line in code.items())
    # A jump back from past the last EXIT is the return from a rare path, not a loop.
    end = max(at for at, line in code.items() if "EXIT" in line)
    spans = [range(int(jump[1], 16), at + 1, 16) for jump, at in jumps if jump and at < end]
    unclaimed = dict(code)
    loops = [[unclaimed.pop(at) for at in span if at in unclaimed] for span in sorted(spans, key=len)]
    return [loop for loop in loops if any(re.search("HMMA|FFMA", line) for line in loop)]


@pytest.mark.parametrize("kernel", KERNELS)
def test_hot_loops_do_not_spill(binary, kernel):
    for dtype in KERNELS[kernel]:
        loops = hot_loops(binary.instructions(kernel, dtype))
        assert len(loops) >= 2
        assert [line for loop in loops for line in loop if re.search(r"\b(LDL|STL)\b", line)] == []


def test_instructions_a_token(need, module, read):
    need("90" in module.architectures.split(), "the module was not built for sm_90")
    counts = cuda_kernels.counts(read(90).listing)
    # A count under the lower bound has lost a loop.
    assert 200 < counts["CUDA forward"] <= 243
    assert 150 < counts["CUDA routing"] <= 205


def test_resources(binary):
    assert len(binary.usage) == sum(map(len, KERNELS.values())) + 2 + len(RIDGE_STACKS)
    for name, usage in binary.usage.items():
        # All shared memory is dynamic, and test_emulated.py holds that to the smallest GPU's. From sm_90
        # this figure counts the 1 KB that the system reserves on top of a block's own.
        assert usage["SHARED"] <= (1024 if binary.architecture >= 90 else 0), name
        assert usage["STACK"] <= 64 or "ridge" in name, name


def test_the_solver_keeps_to_registers_and_little_stack(binary):
    for kernel, most in RIDGE_STACKS.items():
        (name,) = (name for name in binary.usage if kernel in name)
        assert binary.usage[name]["STACK"] <= most, kernel
        assert binary.usage[name]["REG"] <= 128, kernel  # two of the largest blocks share a multiprocessor
        assert any("DFMA" in line for line in binary.code[name].values()), kernel


def test_no_atomics(binary):
    lines = [line for code in binary.code.values() for line in code.values()]
    assert lines
    assert [line for line in lines if re.search(r"\b(ATOM[GS]?|REDG?)\.", line)] == []


def test_there_is_ptx_for_later_gpus(cuobjdump, module):
    listing = subprocess.check_output([cuobjdump, "-lptx", module.__file__], text=True)
    (ptx,) = set(re.findall(r"sm_(\d+)", listing))
    assert ptx in module.architectures.split()
    assert int(ptx) >= 80 or module.architectures == ptx  # sm_75's would leave the tensor cores idle


def test_the_module_needs_neither_torch_nor_a_cuda_runtime(module):
    libraries = subprocess.check_output(["ldd", module.__file__], text=True)
    assert "libc.so" in libraries
    assert not re.search(r"^\s*lib(cuda|torch|c10)", libraries, re.MULTILINE)
