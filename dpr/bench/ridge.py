"""`sparse_ridge_solve` against batched enumeration in PyTorch: the cases, the check and the contenders."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dpr.bench import ridge_baselines as baselines
from dpr.bench.compare import Op, Result, forget_compiled, race
from dpr.bench.verify import as_double, errors, judge, results
from dpr_kernels import ridge_backend_for, sparse_ridge_solve

SHAPES = [(862, 8, 4), (862, 4, 2), (862, 16, 4)]  # N, E and k, the headline first; Traffic has 862 channels
_TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.float64: (1e-10, 1e-9)}  # of (w, each gradient)
_MAX_ELEMENTS = 1 << 27  # in the baselines' systems, which are all in memory at once


@dataclass(frozen=True)
class RidgeCase:
    problems: int
    experts: int
    k: int
    binding: bool = True  # whether the optimum would use every expert, were it not for k
    dtype: str = "float64"

    def __str__(self) -> str:
        limit = "binds" if self.binding else "is slack"
        return f"{self.problems} problems, E = {self.experts}, k = {self.k}, the limit {limit}, {self.dtype}"

    @property
    def supports(self) -> int:
        return sum(math.comb(self.experts, size) for size in range(1, min(self.k, self.experts) + 1))

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """Seeded problems with correlated experts, each built around its optimum without the limit."""
        generator, ridge = torch.Generator().manual_seed(0), 0.01
        shape = (self.problems, self.experts)
        features = torch.randn(*shape, 2 * self.experts, generator=generator, dtype=torch.float64)
        features = features + features.mean(1, keepdim=True)
        gram = features @ features.mT / (2 * self.experts)
        w, slack, sort_keys = 0.2 + torch.rand(3, *shape, generator=generator, dtype=torch.float64)
        used = sort_keys.argsort(1) < (self.experts if self.binding else self.k)
        w = w * used / (w * used).sum(1, keepdim=True)
        rhs = (gram @ w[..., None])[..., 0] + ridge * w - 0.1 * slack * ~used
        gram, rhs = (t.to(device, getattr(torch, self.dtype)).requires_grad_() for t in (gram, rhs))
        return {"gram": gram, "rhs": rhs, "k": self.k, "ridge": ridge}


def cases(shapes: Iterable[Sequence[int]]) -> list[RidgeCase]:
    """Each shape where the limit binds, if it can, and where it does not."""
    return [RidgeCase(n, e, k, binding and k < e) for n, e, k in shapes for binding in (True, False)]


def verify(label: str, op: Op, arguments: dict[str, Any], dtype: torch.dtype) -> float:
    """Return the worst relative error against the fp64 reference, or raise if any is too large."""
    in_double = {name: as_double(value) for name, value in arguments.items()}
    exact = results(functools.partial(sparse_ridge_solve, backend="reference"), in_double, None)
    return judge(label, errors(op, arguments, exact), _TOLERANCES[dtype])


def contenders(arguments: dict[str, Any], names: Sequence[str], compiled: bool) -> dict[str, Op]:
    """The solver on each named back end, then PyTorch's forms. Each compiles when it is first called."""
    ops: dict[str, Op] = {}
    for backend in names:
        label = f"sparse_ridge_solve ({ridge_backend_for(**arguments, backend=backend)})"
        ops[label] = functools.partial(sparse_ridge_solve, backend=backend)
    gram = arguments["gram"]
    supports = baselines.all_supports(gram.shape[-1], arguments["k"], gram.device)
    searches: dict[str, Op] = {
        "eager, solve_ex": functools.partial(baselines.search, baselines.by_lapack, supports),
        "eager, elimination": functools.partial(baselines.search, baselines.by_elimination, supports),
    }
    if compiled:  # the other form's time is LAPACK's, which compiling leaves alone
        forget_compiled()
        search = torch.compile(baselines.search, fullgraph=True, dynamic=False)
        searches["compiled, elimination"] = functools.partial(search, baselines.by_elimination, supports)
    return ops | {
        label: functools.partial(baselines.solve_with, search) for label, search in searches.items()
    }


def checked_contenders(
    arguments: dict[str, Any], names: Sequence[str], compiled: bool
) -> tuple[dict[str, Op], dict[str, float]]:
    """The contenders by label, and each one's worst error. Raises if one is wrong."""
    ops = contenders(arguments, names, compiled)
    return ops, {label: verify(label, op, arguments, arguments["gram"].dtype) for label, op in ops.items()}


def measure(
    case: RidgeCase,
    device: torch.device,
    names: Sequence[str] = ("auto",),
    compiled: bool = True,
    seconds: float = 1.0,
) -> Result:
    k = min(case.k, case.experts)
    if case.experts > 64 or case.problems * case.supports * (k + 1) ** 2 > _MAX_ELEMENTS:
        raise ValueError(
            f"{case} is past the limit of E = 64, or of {_MAX_ELEMENTS:,} elements in PyTorch's systems"
        )
    arguments = case.arguments(device)
    ops, worst = checked_contenders(arguments, names, compiled)
    return Result(case, None, race(ops, worst, arguments, device, seconds, {}))
