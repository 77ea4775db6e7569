"""How many instructions a warp executes, from `cuobjdump -sass` and each loop's number of trips.

The count is that of the longest way through the code. So it covers both sides of a predicate, and of two
jobs in one kernel it takes the larger. It leaves out stalls, and subroutines such as a division's slow path.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_BYTES = 16  # of one instruction
_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@\S+\s+)?([A-Z0-9_]+)([^;]*);")


class Instruction(NamedTuple):
    opcode: str
    conditional: bool
    target: int | None  # a branch's, as an index


def kernels(listing: str) -> dict[str, list[Instruction]]:
    """Each function of a listing, by its mangled name."""

    def parse(predicate: str, opcode: str, rest: str) -> Instruction:
        target = int(rest.rpartition("0x")[2], 16) // _BYTES if opcode == "BRA" else None
        return Instruction(opcode, bool(predicate) or (opcode == "BRA" and "," in rest), target)

    functions = re.findall(r"Function : (\S+)(.*?)(?=Function : |\Z)", listing, re.S)
    return {name: [parse(*line) for line in _LINE.findall(body)] for name, body in functions}


def loops(code: Sequence[Instruction]) -> list[range]:
    """In the order of their first instructions, so an outer loop comes before its inner ones."""
    ends = {i.target: at for at, i in enumerate(code) if i.target is not None and i.target < at}
    return [range(start, end + 1) for start, end in sorted(ends.items())]


def executed(code: Sequence[Instruction], trips: Sequence[float]) -> float:
    """`trips` has an entry for each of `loops(code)`: its trips each time that it is entered."""
    found = loops(code)
    if len(found) != len(trips):
        raise ValueError(f"the code has {len(found)} loops, {found}, but {len(trips)} trip counts were given")
    weights = [1.0] * len(code)
    for loop, count in zip(found, trips, strict=True):
        weights[loop.start : loop.stop] = [weight * count for weight in weights[loop.start : loop.stop]]

    longest = [0.0] * (len(code) + 1)  # from each instruction to the end
    for at in reversed(range(len(code))):
        opcode, conditional, target = code[at]
        ways = [at + 1] if conditional or opcode not in ("BRA", "EXIT", "RET") else []
        if target is not None and target != at:
            ways.append(target if target > at else at + 1)  # the weights already repeat a loop
        longest[at] = weights[at] + max((longest[way] for way in ways), default=0.0)
    return longest[0]
