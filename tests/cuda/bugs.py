"""Bugs that the emulator has to catch.

It compiles a copy of the kernels that holds them all, each behind a switch. With no switch on that copy does
just what the kernels do, so one compilation serves every test of an op.
"""

import shutil
from typing import NamedTuple

from csrc.build import CSRC


class Bug(NamedTuple):
    file: str
    right: str
    wrong: str
    line: int | None = None  # or wherever the right code stands


def _barriers(folder, *calls):
    return {
        f"{path.name}:{number}": Bug(f"{folder}/{path.name}", call, "void()", number)
        for path in sorted((CSRC / folder).iterdir())
        for number, line in enumerate(path.read_text().splitlines(), 1)
        for call in calls
        if call in line.partition("//")[0]
    }


DPR_BARRIERS = _barriers("dpr/cuda", "__syncthreads()")
DPR_TYPOS = {
    "halo one row short": Bug("dpr/cuda/strips.cuh", "window - plan.before", "window - plan.before - 1"),
    "window one token early": Bug(
        "dpr/cuda/strips.cuh", "plan.before - earlier", "max_of(plan.before - earlier - 1, 0)"
    ),
    "mask one token long": Bug("dpr/cuda/context.cuh", "plan.shape.length - position", "plan.shape.length"),
    "every second turn left out": Bug(
        "dpr/cuda/forward.cu", "turn += plan.forward_warps", "turn += 2 * plan.forward_warps"
    ),
    "no warp barrier": Bug("dpr/cuda/strips.cuh", "__syncwarp()", "void()"),
    "no wait for x": Bug("dpr/cuda/strips.cuh", "wait_for_copies()", "void()"),
    "no wait for the weights": Bug("dpr/cuda/forward.cu", "wait_for_copies()", "void()"),
    "one row past the end": Bug("cuda/memory.cuh", "upper < end", "upper <= end"),
    "misaligned vectors": Bug("cuda/memory.cuh", "columns % 8 == 0", "true"),
}
RIDGE_BUGS = _barriers("ridge", "team.sync()", "block.sync()") | {
    "each run one support short": Bug(
        "ridge/search.h", "min_of(each, count - first)", "min_of(each, count - first) - (size > 1)"
    ),
    "half the threads left out": Bug("ridge/cuda.cu", "block.size() / 2", "block.size() / 4"),
}
BUGS = DPR_BARRIERS | DPR_TYPOS | RIDGE_BUGS
SWITCHES = [None, *BUGS]


def copy_with_switches(folder):
    """Copy csrc/ into `folder`, and return the copy."""
    csrc = shutil.copytree(CSRC, folder / "csrc")
    for name, bug in BUGS.items():
        text = (csrc / bug.file).read_text()
        assert bug.right in text, f"{bug.file} has changed, and {name!r} must follow"
        switched = f"(shim::shim_settings.bug == {SWITCHES.index(name)} ? ({bug.wrong}) : ({bug.right}))"
        lines = [
            line.replace(bug.right, switched) if bug.line in (None, number) else line
            for number, line in enumerate(text.splitlines(keepends=True), 1)
        ]
        (csrc / bug.file).write_text("".join(lines))
    return csrc
