"""The solver as the dispatch code sees it. Its inputs are gram, rhs and a tensor ridge, which broadcast."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.library import register
from dpr_kernels.dispatch.op import Op, Sample, Tensors
from dpr_kernels.dispatch.route import KernelFunction
from dpr_kernels.ridge import launch
from dpr_kernels.ridge.checks import NAMES, check, check_extras, check_k
from dpr_kernels.ridge.launch import Checked, Options
from dpr_kernels.ridge.operands import count_supports
from dpr_kernels.ridge.reference import reference

_SAMPLE_PROBLEMS, _SAMPLE_SUPPORTS = 67, 100_000  # at most; the reference is slow on many supports


class SparseRidgeSolve(KernelFunction):
    """Saves its inputs and its output, whose non-zeros are the support; backward factors that again."""


class RidgeOp(Op):
    name, package, max_outputs, function = "sparse_ridge_solve", "ridge", 1, SparseRidgeSolve
    schema = "Tensor gram, Tensor rhs, Tensor? ridge, float shift, int k"
    extras_schema = "Tensor w, Tensor dw"
    forward, backward = staticmethod(launch.forward), staticmethod(launch.backward)

    def to_schema(self, inputs: Tensors, options: Options) -> tuple:
        return *inputs, *options

    def from_schema(self, arguments: Sequence[Any]) -> tuple[Tensors, Options]:
        return arguments[:3], Options(*arguments[3:])

    def names(self, inputs: Tensors, options: Options) -> Sequence[str]:
        return NAMES

    def count_outputs(self, options: Options) -> int:
        return 1

    def plan_key(self, options: Options) -> Hashable:
        return options.k

    def check(self, inputs: Tensors, options: Options, extras: Tensors) -> Checked:
        gram, rhs, ridge = inputs
        batch = check(gram, rhs, ridge, check_k(options.k))
        if extras:
            check_extras(gram, batch, *extras)
        # Comparing symbolic sizes would tie a compiled graph to them.
        flat = len(batch) == 1 and type(batch[0]) is int and gram.shape[:-2] == rhs.shape[:-1] == batch
        experts = int(gram.shape[-1])
        return Checked(
            min(options.k, experts), experts, batch, flat and (ridge is None or ridge.shape == batch)
        )

    def reference(self, inputs: Tensors, options: Options, saved: Tensor | None = None) -> Sequence[Tensor]:
        checked = self.check(inputs, options, ())._replace(flat=False)  # a trace serves any batch
        solution = None if saved is None else saved.reshape(-1, checked.experts)
        w = reference(launch.flatten(checked, inputs, options), solution)
        return [w.view(*checked.batch, checked.experts)]

    def configuration(self, checked: Checked, options: Options) -> tuple[tuple, Options]:
        return (checked.experts,), Options(0.5, checked.sizes)

    def samples(self, sizes: tuple, options: Options, present: Sequence[bool]) -> Iterator[Sample]:
        (experts,), generator = sizes, torch.Generator().manual_seed(0)
        count = max(1, min(_SAMPLE_PROBLEMS, _SAMPLE_SUPPORTS // count_supports(experts, options.k)))
        series = torch.randn(
            count, experts + 1, 2 * experts, generator=generator, device="cpu", dtype=torch.float64
        )
        products = series @ series.mT / experts
        yield Sample((products[:, 1:, 1:], products[:, 1:, 0], products[:, 0, 0] if present[2] else None))

    def coarsest_dtype(self, inputs: Tensors, options: Options) -> torch.dtype:
        return (
            torch.float32
            if any(t is not None and t.dtype is torch.float32 for t in inputs)
            else torch.float64
        )


OP = RidgeOp()
register(OP)
