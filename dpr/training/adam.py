"""`torch.optim.Adam` with its defaults, by its functional form.

The class imports `torch._dynamo`, which takes about as long as importing torch does.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        self.parameters, self.learning_rate = list(parameters), learning_rate
        self._complex = any(p.is_complex() for p in self.parameters)  # which the fused kernel cannot take
        self._moments = [
            {
                "exp_avg": torch.zeros_like(p),
                "exp_avg_sq": torch.zeros_like(p),
                "step": p.new_zeros((), dtype=torch.float32),
            }
            for p in self.parameters
        ]

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient, and drop the gradients."""
        gradients = {index: p.grad for index, p in enumerate(self.parameters) if p.grad is not None}

        def moments(name: str) -> list[Tensor]:
            return [self._moments[index][name] for index in gradients]

        adam(
            [self.parameters[index] for index in gradients], list(gradients.values()),
            moments("exp_avg"), moments("exp_avg_sq"), [], moments("step"),
            fused=not self._complex, has_complex=self._complex, lr=self.learning_rate,
            beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
        )  # fmt: skip
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        return {f"{prefix}{i}.{name}": t for i, each in enumerate(self._moments) for name, t in each.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy in place: the fused kernel needs a moment to have its parameter's strides."""
        own = self.state_dict()
        for name, tensor in state.items():
            own[name].copy_(tensor)
