"""The kernels as `torch.ops.dpr_kernels.dpr_forward` and `dpr_backward`.

Going through the dispatcher resolves lazy views, and shows the calls to compilers, profilers and
dispatch modes. These two ops have no derivatives of their own: `function.py` joins them.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dpr_kernels.checks import check_storages
from dpr_kernels.choice import require
from dpr_kernels.dpr import launch
from dpr_kernels.dpr.checks import check, check_backward, names, reference_only
from dpr_kernels.dpr.operands import Params, unflatten
from dpr_kernels.library import define_kernel
from dpr_kernels.ordinary import recall

OPERANDS = (
    "Tensor x, Tensor[] conv_weights, Tensor[] conv_biases, Tensor proj_weight, Tensor? proj_bias, "
    "Tensor centroids, Tensor basis, Tensor tau, Tensor gamma"
)


def admit(
    tensors: Sequence[Any], branches: int, backend: str, backward: bool, real: bool = True
) -> launch.Job:
    """Check x and the flattened parameters, which for a backward pass preact, dy and drouting follow."""
    x, *flat = tensors
    if backward:
        *flat, preact, dy, drouting = flat
    params = unflatten(flat, branches)
    sizes = check_backward(x, params, preact, dy, drouting) if backward else check(x, params)
    if not real:
        return launch.Job(None, sizes, readable=False)
    kernels = require("dpr", backend, x, sizes, reference_only(x, None))
    check_storages(names(params), tensors)
    return launch.Job(kernels, sizes, launch.is_readable((*flat, preact, drouting) if backward else flat))


def _forward(real: bool, x: Tensor, *arguments: Any) -> list[Tensor]:
    params = Params(*arguments[:8])
    causal, backend, routing, preact = arguments[8:]
    call = (x, *params.flat()), len(params.conv_weights), backend, False
    job = recall(admit, *call) or admit(*call, real)
    return launch.forward(job, x, params, causal, routing, preact)


def _backward(real: bool, x: Tensor, *arguments: Any) -> list[Tensor]:
    """Return just the gradients that `wanted` marks, of x and then of the flattened parameters."""
    params = Params(*arguments[:8])
    causal, backend, *per_token, wanted = arguments[8:]
    tensors = (x, *params.flat(), *per_token)
    call = tensors, len(params.conv_weights), backend, True
    job = recall(admit, *call) or admit(*call, real)
    if len(wanted) != len(tensors) - 3:
        raise ValueError(f"wanted has length {len(wanted)}, but should have {len(tensors) - 3}")
    return [gradient for gradient in launch.backward(job, tensors, causal, wanted) if gradient is not None]


dpr_forward = define_kernel(
    f"dpr_forward({OPERANDS}, bool causal, str backend, bool routing, bool preact) -> Tensor[]", _forward
)
dpr_backward = define_kernel(
    f"dpr_backward({OPERANDS}, bool causal, str backend, Tensor preact, Tensor dy, Tensor? drouting, "
    "bool[] wanted) -> Tensor[]",
    _backward,
)
