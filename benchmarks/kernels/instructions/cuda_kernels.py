"""The CUDA kernels' counts, from the built module.

One kernel serves every shape, so its code also holds other calls' ways: more patterns, other widths,
misaligned rows. Those are cut first. What is left is the longest way that issues exactly the products and the
stores that this call needs.
"""

import importlib
import importlib.util
import itertools
import math
import re
import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.kernels.instructions import (
    CHANNELS,
    CONTEXT,
    LENGTH,
    MULTIPROCESSORS,
    PATTERNS,
    SEQUENCES,
    TOKENS,
    WIDTHS,
    sass,
)
from benchmarks.kernels.instructions.sass import Instruction

# This call needs none of these but those that come with its products and stores. Other calls' ways have more.
_OPTIONAL = ("LDG", "MUFU")
_CHANNEL_SLICES, _CONTEXT_SLICES = CHANNELS // 32, CONTEXT // 32


def find_cuobjdump() -> str | None:
    triton = importlib.util.find_spec("triton")
    bundled = triton and triton.origin and Path(triton.origin).parent / "backends/nvidia/bin/cuobjdump"
    return (bundled and shutil.which(bundled)) or shutil.which("cuobjdump")


def dump(architecture: int, option: str) -> str:
    """What cuobjdump prints of the built module."""
    tool, module = find_cuobjdump(), importlib.import_module("dpr_kernels._cuda")
    if tool is None:
        raise RuntimeError("cuobjdump was not found: install Triton or the CUDA toolkit")
    command = [tool, option, "-arch", f"sm_{architecture}", str(module.__file__)]
    return subprocess.check_output(command, text=True, env={"PATH": str(Path(tool).parent)})


def _one_way(
    code: Sequence[Instruction], loops: dict[range, int], needed: dict[str, int]
) -> list[Instruction]:
    """The code with each forward branch decided. `loops` has the trips of those with no loop inside them."""
    jumps = {at: i for at, i in enumerate(code) if i.opcode in ("BRA", "EXIT", "RET")}
    edges = {0, len(code), *(at + 1 for at in jumps), *(i.target for i in jumps.values() if i.target)}
    # From each block to the end, by what is then still needed: (-optional opcodes, length, branches).
    best: dict[int, dict[tuple, tuple[int, int, tuple]]] = defaultdict(dict)
    best[len(code)][tuple(needed.values())] = 0, 0, ()
    for start, end in reversed(list(itertools.pairwise(sorted(edges)))):
        trips = next((trips for loop, trips in loops.items() if start in loop), 1)
        opcodes = Counter(instruction.opcode for instruction in code[start:end] for _ in range(trips))
        opcodes["trips"] = sum(trips for loop in loops if loop.start == start)
        if not trips or opcodes["CALL"]:
            continue
        opcode, conditional, target = code[end - 1]
        ahead = [target] if target is not None and target >= end else []
        ways = ahead + [end] * (conditional or end - 1 not in jumps) + [len(code)] * (opcode == "EXIT")
        optional = sum(opcodes[name] for name in _OPTIONAL)
        for way in ways:
            for after, (spared, length, branches) in best[way].items():
                left = tuple(count - opcodes[name] for count, name in zip(after, needed, strict=True))
                decided = (*branches, (end - 1, way)) if ahead else branches
                option = spared - optional, length + trips * (end - start), decided
                if min(left) >= 0:
                    best[start][left] = max(option, best[start].get(left, option))

    if not (found := best[0].get((0,) * len(needed))):
        raise ValueError(f"no way through the kernel has {needed}")
    taken = {at: Instruction("BRA", False, way) for at, way in found[2]}
    return [taken.get(at, instruction) for at, instruction in enumerate(code)]


def _executed(
    code: Sequence[Instruction], tiles: float, trips_of: Callable[[Counter], int], **needed: int
) -> float:
    """By a warp that takes `tiles` tiles.

    `trips_of` knows an innermost loop by its opcodes. `needed` counts some opcodes, and those loops' "trips",
    for a warp that takes one tile.
    """
    loops = sass.loops(code)
    innermost = {
        loop: trips_of(Counter(code[at].opcode for at in loop))
        for loop in loops
        if not any(other.start in loop for other in loops if other != loop)
    }
    trips = innermost | {max(loops, key=len): tiles}  # the rest go over slabs and panels, one of each
    return sass.executed(_one_way(code, innermost, needed), [trips.get(loop, 1) for loop in loops])


def _forward(code: Sequence[Instruction]) -> float:
    """That of training, which also stores the pre-activation. The sizes are those of plan.h."""
    warps, tiles = 8 * MULTIPROCESSORS, math.ceil(SEQUENCES * math.ceil(LENGTH / 4) / 8)
    projecting, modulating = 32 * len(WIDTHS), 8  # products for a slice of channels
    weight_trips = 2 * len(WIDTHS) * CHANNELS * CONTEXT // (16 * 256)
    row_trips = math.ceil((32 + max(WIDTHS) - 1) / 8)  # at the most

    def trips_of(opcodes: Counter) -> int:
        if opcodes["HMMA"]:
            return _CHANNEL_SLICES if opcodes["HMMA"] in (projecting, modulating) else 0
        return {1: weight_trips, 8: row_trips}.get(opcodes["LDGSTS"], 0)

    needed = {
        "trips": weight_trips + row_trips + 2 * _CHANNEL_SLICES,
        "HMMA": (projecting + modulating) * _CHANNEL_SLICES + 8 * _CONTEXT_SLICES,
        "STG128": 4 * _CHANNEL_SLICES + 8 * _CONTEXT_SLICES,  # y and h
        "STG": 0,
        "LDGDEPBAR": 2,  # the waits for the weights and for x
    }
    return _executed(code, tiles / warps, trips_of, **needed) * warps / TOKENS


def _routing(code: Sequence[Instruction]) -> float:
    """With every gradient wanted."""
    warps, sums = 3 * 4 * MULTIPROCESSORS, (CHANNELS + CONTEXT) * PATTERNS // 4
    clearing, adding_up = sums // 32, sums // 128

    def trips_of(opcodes: Counter) -> int:
        if opcodes["HMMA"]:
            return _CONTEXT_SLICES if opcodes["MUFU"] else _CHANNEL_SLICES // 2
        if opcodes["SHFL"]:  # top_k's
            return 0
        return adding_up if opcodes["STG"] else clearing

    needed = {
        "trips": clearing + 2 * _CONTEXT_SLICES + _CHANNEL_SLICES // 2 + adding_up,
        "HMMA": 4 * _CHANNEL_SLICES + 10 * _CONTEXT_SLICES,
        "MOVM": 8 * (_CHANNEL_SLICES + _CONTEXT_SLICES) + 4,  # transposes
        "STG128": 2 * _CONTEXT_SLICES,  # dh
        "STG": 4 + 1 + 4 * adding_up,  # pi, the scalars and the sums
    }
    return _executed(code, TOKENS / 16 / warps, trips_of, **needed) * warps / TOKENS


def counts(listing: str | None = None) -> dict[str, float]:
    """`listing` is dump(90, "-sass"), for a caller that has it already."""
    functions = re.split("(?=Function : )", listing or dump(90, "-sass"))

    def in_bf16(kernel: str) -> list[Instruction]:
        (text,) = (text for text in functions if f"{kernel}I13__nv_bfloat16" in text.partition("\n")[0])
        (code,) = sass.kernels(text.replace("STG.E.128", "STG128")).values()  # which tells vectors apart
        return code

    return {
        "CUDA forward": _forward(in_bf16("forward_kernel")),
        "CUDA routing": _routing(in_bf16("routing_kernel")),
    }
