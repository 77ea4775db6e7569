"""Compiles the back end's launches for a GPU that is not there. Run as a module, without the interpreter.

Reads a JSON list of calls, and prints what their kernels were compiled to, and the instruction counts.
The launcher and Triton's
own binder run as they do on a GPU; only the driver is replaced, and the launch itself left out.
"""

import functools
import json
import re
import sys

import torch

from benchmarks.kernels.instructions.triton_kernels import compiling_for, counts, cuobjdump
from dpr_kernels.dpr.operands import Options, Params, Sizes
from dpr_kernels.dpr.triton import backward, forward
from dpr_kernels.ridge import triton as ridge
from dpr_kernels.ridge.operands import Problems

KERNELS = ["forward_kernel", "routing_kernel", "correlation_kernel", "dx_kernel"]


@functools.cache
def describe(kernel):
    usage = cuobjdump(kernel, "--dump-resource-usage")
    ptx, ttgir = kernel.asm["ptx"], kernel.asm["ttgir"]
    return {
        "hash": kernel.hash,
        "floats": [kind for kind in kernel.src.signature.values() if kind in ("fp32", "fp64")],
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted(set(re.findall(r"mma\S*\.f32\.(bf16|f16|tf32)", ptx))),
        "instructions": sorted(set(re.findall(r"\s(mma|wgmma|tcgen05)\.", ptx))),
        "precisions": sorted(set(re.findall(r"inputPrecision = (\w+)", kernel.asm["ttir"]))),
        "dots": kernel.asm["ttir"].count("tt.dot "),
        "dots_from_zero": len(re.findall(r"tt\.dot \S+ \S+ %cst", kernel.asm["ttir"])),
        "wgmma_warps": sorted(set(re.findall(r"versionMajor = 3.*warpsPerCTA = \[(.*?)\]", ttgir))),
        "registers_in_flight": len(re.findall(r"isAsync = true} : tensor<.*\n(?!.*pendings = 0)", ttgir)),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32|cp\.async\.c[ag].*, 0x10,", ptx)),
        "short_loads": len(re.findall(r"ld\.global\S*\.b16", ptx)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
    }


def described(launches):
    return {name: describe(launch.binary) for name, launch in launches.items()}


def compile_ridge(arch, experts, k, count=862, dtype="float64", per_problem=True, only=None):
    gram = torch.empty(count, experts, experts, dtype=getattr(torch, dtype))
    rhs, each = gram.new_empty(count, experts), gram.new_empty(count) if per_problem else None
    problems = Problems(gram, rhs, each, 0.5, k)
    with compiling_for(arch, only) as launches:
        ridge.forward(problems, rhs)
        ridge.backward(problems, rhs, rhs, [gram, rhs, each])
    return described(launches)


def compile_call(
    arch,
    shape=(4, 12, 256),
    widths=(3, 7),
    context=64,
    patterns=8,
    dtype="bfloat16",
    param_dtype="float32",
    tf32=False,
    layout="contiguous",
    biases=True,
    routing=False,
    masked=False,
    top_k=None,
    autocast=None,
    wanted=None,
    only=None,
):
    """`wanted` indexes x and the flat parameters, and `only` names kernels."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    (sequences, length, d), dtype = shape, getattr(torch, dtype)

    def param(*size):
        return torch.empty(size, dtype=getattr(torch, param_dtype))

    y = torch.empty(shape, dtype=dtype)
    x = {
        "contiguous": y,
        "sliced": y.new_empty(sequences, length, 2 * d)[..., :d],
        "transposed": y.new_empty(sequences, d, length).mT,
    }[layout]
    preact = torch.empty(sequences * length, context)
    pi = torch.empty(sequences * length, patterns) if routing else None
    params = Params(
        [param(d, 1, width) for width in widths],
        [param(d) for _ in widths] if biases else [],
        param(context, len(widths) * d),
        param(context) if biases else None,
        param(patterns, context),
        param(patterns, d),
        param(1),
        param(1),
    )
    dx, *grads = [t if wanted is None or i in wanted else None for i, t in enumerate((y, *params.flat()))]
    sizes = Sizes(length, d, context, patterns, tuple(widths))
    options = Options(len(widths), False, top_k, routing, 0, autocast and getattr(torch, autocast))
    mask = torch.empty(sequences, length, dtype=torch.bool) if masked else None
    with compiling_for(arch, only or KERNELS) as launches:
        forward(x, mask, params.flat(), sizes, options, y, pi, preact)
        backward(x, mask, params.flat(), sizes, options, preact, x, pi, dx, grads)
    return described(launches)


if __name__ == "__main__":
    calls = json.load(sys.stdin)
    compiled = [(compile_ridge if "experts" in call else compile_call)(**call) for call in calls]
    json.dump([*compiled, counts()], sys.stdout)
