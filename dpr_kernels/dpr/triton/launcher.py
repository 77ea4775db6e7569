"""Starts kernels. Triton's own dispatch examines every argument on every launch; this does so once a call."""

import threading
from typing import Any

from torch import Tensor

from dpr_kernels.dpr.triton.plan import Plan, Tile

# The interpreter keeps the running program in globals, and a kernel's first launch loads it unguarded.
_DISPATCHING = threading.Lock()


class Launcher:
    """Launches on the current device and stream, for calls that Triton would specialise alike."""

    def __init__(self) -> None:
        self._binaries: dict[str, Any] = {}

    def __call__(self, kernel: Any, programs: int, tile: Tile, *arguments: Any) -> None:
        binary = self._binaries.get(kernel.__name__)
        if binary is not None:
            binary[programs, 1, 1](*arguments)
            return
        with _DISPATCHING:
            # The interpreter returns no binary, so it always comes this way.
            self._binaries[kernel.__name__] = kernel[(programs,)](
                *arguments,
                num_warps=tile.warps,
                num_stages=tile.stages,
                maxnreg=255,  # left to choose, ptxas spills a little to reach a round number
                enable_fp_fusion=True,
            )


_launchers: dict[tuple, Launcher] = {}


def launcher_for(plan: Plan, x: Tensor, *tensors: Tensor | None) -> Launcher:
    """`tensors` are the call's other operands. Triton specialises on their dtypes and 16-byte alignment."""
    kinds = [None if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in (x, *tensors)]
    key = (plan, x.get_device(), *kinds)
    return _launchers.get(key) or _launchers.setdefault(key, Launcher())
