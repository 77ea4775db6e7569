"""Parameters and multiply-accumulates as thop counts them, which is how the DPR paper does."""

import copy
import warnings
from typing import Any, NamedTuple

from torch import Tensor, nn

from dpr import DPR

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # thop uses distutils
    from thop.profile import profile, register_hooks  # type: ignore[import-untyped]


class Costs(NamedTuple):
    macs: int
    parameters: int  # of the layers that thop has a rule for; it skips RevIN's, for example


def count_costs(model: nn.Module, *inputs: Tensor) -> Costs:
    # thop matches exact types, and `attach_dpr` gives the head a subclass, which would count as nothing.
    known = register_hooks | {DPR: _count_dpr}
    rules = {
        type(module): known[base]
        for module in model.modules()
        for base in reversed(type(module).__mro__)
        if base in known
    }
    macs, parameters = profile(copy.deepcopy(model), inputs, rules, verbose=False)  # it leaves buffers behind
    return Costs(int(macs), int(parameters))


def _count_dpr(layer: Any, inputs: tuple[Tensor, ...], _: Tensor) -> None:
    """Each token meets each weight once: the convolutions, the projection, the centroids and the basis."""
    weights = *layer.conv_weights, layer.proj_weight, layer.centroids, layer.basis
    layer.total_ops += inputs[0].numel() // layer.d_model * sum(weight.numel() for weight in weights)
