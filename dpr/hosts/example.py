"""Run a model on example inputs, and note the shapes that enter and leave its submodules."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from dpr.common.messages import argument
from dpr.common.seeding import seeded
from dpr.hosts import model_output
from dpr.hosts.module_paths import first_parameter, modules_along, unwrap

ExampleInputs = Tensor | tuple[Any, ...] | Mapping[str, Any]
_HEADS_LISTED = 5


class Example:
    """One call in evaluation mode, which leaves the model's modes and the random generators as they were."""

    def __init__(self, model: nn.Module, inputs: ExampleInputs) -> None:
        if not isinstance(inputs, (Tensor, tuple, Mapping)):
            raise TypeError(
                f"{argument('example_inputs')} is a {type(inputs).__name__}, but should be a tensor, a tuple "
                "of arguments or a dictionary of keywords"
            )
        self.model = model = unwrap(model)[1]
        self.entering: dict[nn.Module, torch.Size] = {}  # in the order in which the modules finish
        self.leaving: dict[nn.Module, torch.Size] = {}
        self.window = model_output.first_window(inputs)
        device = next((p.device for p in model.parameters()), torch.device("cpu"))
        with ExitStack() as stack, torch.no_grad(), seeded(0, device):
            # The attention fast path makes nested tensors, which have no shape.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            for module in model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(self._note, with_kwargs=True))
            if isinstance(inputs, Mapping):
                self.output = model(**inputs)
            else:
                self.output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)

    def likely_heads(self) -> str:
        """List the last linear maps to run, each after any module that wraps it and has no other weights.

        Such a wrapper often flattens its input, which therefore shows the axes better.
        """
        paths = {module: path for path, module in self.model.named_modules() if path}
        heads = []
        for module in reversed(self.entering):
            if module in paths and isinstance(module, (nn.Linear, nn.Conv1d)):
                weights = set(module.parameters())
                along = modules_along(self.model, paths[module])
                heads += [m for m in along if m in paths and set(m.parameters()) == weights]
        listed = [
            f"{paths[m]!r} gets {self._describe(self.entering[m])}" for m in heads if m in self.entering
        ]
        if not listed:
            return "It called no Linear or Conv1d submodule."
        return f"Likely heads: {'; '.join(listed[:_HEADS_LISTED])}"

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        first = args[0] if args else kwargs.get(first_parameter(module))
        hidden = model_output.get_tensor(output, model_output.hidden_key(output))
        for shapes, x in (self.entering, first), (self.leaving, hidden):
            if isinstance(x, Tensor) and not x.is_nested:
                shapes[module] = x.shape

    def _describe(self, shape: torch.Size) -> str:
        """The shape, and a layout if its first sizes are those of the example's windows and channels."""
        if self.window is not None and shape:
            batch, _, channels = self.window.shape
            leading = {"B C": (batch, channels), "B": (batch,), "(B C)": (batch * channels,)}
            for axes, sizes in leading.items():
                rest = {1: "d", 2: "L d"}.get(len(shape) - len(sizes))
                if rest and shape[: len(sizes)] == sizes:
                    return f"{list(shape)}, perhaps {argument('layout', f'{axes} {rest}')}"
        return str(list(shape))
