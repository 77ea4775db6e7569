"""What an op tells the dispatch code about itself."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Tensors = Sequence[Any]  # of tensors, and None for those that are absent


class Sample(NamedTuple):
    """A small call for the self-check."""

    inputs: Tensors  # in fp64 on the CPU
    counted: Tensor | None = None  # false for the rows of the outputs that rounding may rightly change


class Op(ABC):
    """A call is a flat tuple of `inputs` and a named tuple of `options`.

    A forward pass that autograd records saves its inputs and its last result. The backward pass takes the
    inputs and its `extras`: that result, and the incoming gradient of each output that the op can have.
    """

    name: str  # of the public function
    package: str  # holds a module for each back end
    max_outputs: int
    function: type[torch.autograd.Function]
    # In torch.library's notation: the arguments that `to_schema` gives, and the extras.
    schema: str
    extras_schema: str

    @abstractmethod
    def to_schema(self, inputs: Tensors, options: Any) -> tuple: ...

    @abstractmethod
    def from_schema(self, arguments: Sequence[Any]) -> tuple[Tensors, Any]: ...

    @abstractmethod
    def names(self, inputs: Tensors, options: Any) -> Sequence[str]:
        """Of the inputs and then the extras, for error messages."""

    @abstractmethod
    def count_outputs(self, options: Any) -> int: ...

    @abstractmethod
    def plan_key(self, options: Any) -> Hashable:
        """Equal for options that are checked alike and run by the same kernel."""

    @abstractmethod
    def check(self, inputs: Tensors, options: Any, extras: Tensors) -> Any:
        """Raise unless the call is valid. The result, `checked` below, holds the `sizes` for a `refusal`."""

    def reference_only(self, inputs: Tensors) -> str | None:
        """Why no kernel takes a valid call."""
        return None

    @abstractmethod
    def reference(self, inputs: Tensors, options: Any, saved: Tensor | None = None) -> Sequence[Tensor]:
        """The outputs, in plain PyTorch."""

    @abstractmethod
    def forward(self, kernels: Any, checked: Any, inputs: Tensors, options: Any, save: bool) -> list[Tensor]:
        """Allocate the results and have `kernels`, unless it is None, fill them."""

    @abstractmethod
    def backward(
        self,
        kernels: Any,
        checked: Any,
        inputs: Tensors,
        options: Any,
        extras: Tensors,
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """Likewise for each input's gradient, with None for those not wanted."""

    @abstractmethod
    def configuration(self, checked: Any, options: Any) -> tuple[tuple, Any]:
        """The sizes and the options that choose a GPU kernel, as plain values."""

    @abstractmethod
    def samples(self, sizes: tuple, options: Any, present: Sequence[bool]) -> Iterator[Sample]:
        """Fixed calls of that configuration, with the inputs that `present` marks."""

    @abstractmethod
    def coarsest_dtype(self, inputs: Tensors, options: Any) -> torch.dtype:
        """The dtype whose rounding bounds the accuracy of a GPU kernel's results."""
