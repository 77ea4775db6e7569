"""A model in training: its optimiser, the running average of its weights, and one step."""

import torch
from torch import Tensor, nn

from dpr.common.adam import adam
from dpr.common.deepcopy import copy_module
from dpr.layer import orthogonal_loss
from dpr.training import distributed
from dpr.training.recipe import Recipe
from dpr.training.state_dicts import flat_state, load_flat_state, strip_prefix


class _WithPenalty(nn.Module):
    """DDP learns from a call's outputs which parameters a step uses, so the penalty must be one of them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # DDP warns when it looks for unused parameters and finds none.
        self.unused = nn.Parameter(next(model.parameters()).new_zeros(1, dtype=torch.float32))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.model(inputs), orthogonal_loss(self.model)


class Learner:
    def __init__(self, model: nn.Module, recipe: Recipe, learning_rate: float) -> None:
        self.model, self.recipe = model, recipe
        self.steps = 0
        self.average, self.best = copy_module(model), copy_module(model)
        self._trained = [p for p in model.parameters() if p.requires_grad]
        if not self._trained:
            raise ValueError("the model has no parameter to train")
        self._averaged = [p for p in self.average.parameters() if p.requires_grad]
        self._optimiser = adam(self._trained, learning_rate)
        self._network = distributed.synchronised(_WithPenalty(model))

    def step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Learn from one batch, whose missing targets are NaN. Return its absolute errors' sum and count.

        With several processes, the sum is an estimate whose mean over them is exact.
        """
        weights = targets.isfinite().to(targets.dtype)
        count = weights.sum()
        if (processes := distributed.size()) > 1:
            rank = distributed.rank()
            if rank < len(inputs):
                share, factor = slice(rank, None, processes), processes  # DDP divides by their number
            else:  # a process with no window of its own must still take part, so it gives one no weight
                share, factor = slice(1), 0
            inputs, targets, weights = inputs[share], targets[share], weights[share] * factor
        forecast, penalty = self._network(inputs)
        error = ((forecast - targets.nan_to_num()).abs() * weights).sum()
        loss = error / count.clamp(min=1) + self.recipe.orthogonal_weight * penalty
        loss.backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        self._update_average()
        return torch.stack([error.detach(), count])

    @torch.no_grad()
    def _update_average(self) -> None:
        self.steps += 1
        # A shorter memory at first, or a short run would average in mostly the random start.
        weight = max(1 - self.recipe.averaging, 2 / (self.steps + 1))
        for averaged, parameter in zip(self._averaged, self._trained, strict=True):
            averaged.lerp_(parameter, weight)
        for kept, buffer in zip(self.average.buffers(), self.model.buffers(), strict=True):
            kept.copy_(buffer)

    def keep_average(self) -> None:
        """Note the present average as the best so far."""
        self.best.load_state_dict(self.average.state_dict())

    def tensors(self) -> dict[str, Tensor]:
        """All that the next step depends on."""
        tensors = {"steps": torch.tensor(self.steps), **flat_state(self._optimiser, "adam.")}
        for prefix, part in self._parts().items():
            tensors |= part.state_dict(prefix=prefix)
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.steps = int(tensors["steps"])
        load_flat_state(self._optimiser, strip_prefix("adam.", tensors))
        for prefix, part in self._parts().items():
            part.load_state_dict(strip_prefix(prefix, tensors))

    def _parts(self) -> dict[str, nn.Module]:
        return {"model.": self.model, "average.": self.average, "best.": self.best}
