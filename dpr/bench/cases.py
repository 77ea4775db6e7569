"""The calls that are timed, and what each must cost."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Case:
    sequences: int
    length: int
    channels: int
    kernels: tuple[int, ...] = (3, 7)
    patterns: int = 8
    dtype: str = "float32"  # of the activations; parameters are fp32, as under autocast
    causal: bool = False
    transposed: bool = False  # x is a view of [N, d, L], as a Conv1d leaves it
    frozen: bool = False  # only x wants a gradient
    autocast: str | None = None  # for an fp32 x; a half x runs under autocast to its own dtype
    masked: bool = False  # each sequence ends in padding, of up to half its length
    top_k: int | None = None
    step: bool = False  # a causal call that continues from a state

    def __str__(self) -> str:
        shape = f"{self.sequences} x {self.length} x {self.channels}"
        flags = [name for name in ("causal", "transposed", "frozen", "masked", "step") if getattr(self, name)]
        flags += [f"{name} {value}" for name in ("autocast", "top_k") if (value := getattr(self, name))]
        return ", ".join([shape, f"kernels {self.kernels}", f"K = {self.patterns}", self.dtype, *flags])

    @property
    def precision(self) -> torch.dtype:
        """Of the large products, and so of the autocast that the call runs under."""
        return getattr(torch, self.autocast or self.dtype)

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    @property
    def bytes(self) -> int:
        return self.tokens * self.channels * getattr(torch, self.dtype).itemsize

    @property
    def context(self) -> int:
        return max(16, self.channels // 4)

    def flops(self, backward: bool) -> int:
        """The fewest that the convolutions and products need. Recomputing earns nothing."""
        d, k, context = self.channels, self.patterns, self.context
        rows = self.length + (max(self.kernels) - 1 if self.step else 0)
        taps = sum(min(width, rows) for width in self.kernels)  # the others meet padding
        folds = taps == len(self.kernels)  # branches that see no neighbours fold into one projection
        to_context = d * context if folds else d * (taps + len(self.kernels) * context)
        forward = 2 * (to_context + context * k + k * d + d)
        return self.tokens * forward * self.products(backward)

    def products(self, backward: bool) -> int:
        """How many products each one of the forward pass becomes: backward adds one for each operand."""
        if not backward:
            return 1
        return 2 if self.frozen else 3

    def bytes_moved(self, backward: bool) -> int:
        """Forward reads x and writes y; backward reads x and dy, and writes dx."""
        return self.bytes * (5 if backward else 2)

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """Seeded arguments for `fused_dpr`. gamma and the basis are of order 1, so that errors show."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int, scale: float = 1.0) -> Tensor:
            values = scale * torch.randn(shape, generator=generator)
            return values.to(device).requires_grad_(not self.frozen)

        d, features, context = self.channels, len(self.kernels) * self.channels, self.context
        x = draw(self.sequences, self.length, d).detach().to(getattr(torch, self.dtype))
        arguments = {
            "x": (x.mT.contiguous().mT if self.transposed else x).requires_grad_(),
            "conv_weights": [draw(d, 1, k, scale=k**-0.5) for k in self.kernels],
            "conv_biases": [draw(d, scale=0.1) for _ in self.kernels],
            "proj_weight": draw(context, features, scale=features**-0.5),
            "proj_bias": draw(context, scale=0.1),
            "centroids": draw(self.patterns, context),
            "basis": draw(self.patterns, d),
            "tau": torch.tensor(3.0, device=device, requires_grad=not self.frozen),
            "gamma": torch.tensor(0.8, device=device, requires_grad=not self.frozen),
            "causal": self.causal or self.step,
            "top_k": self.top_k,
        }
        if self.masked:
            lengths = torch.randint((self.length + 1) // 2, self.length + 1, (len(x), 1), generator=generator)
            arguments["mask"] = (torch.arange(self.length) < lengths).to(device)
        if self.step:
            arguments["state"] = draw(self.sequences, max(self.kernels) - 1, d).detach().to(x.dtype)
        return arguments


def leaves(arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Every tensor among the arguments by name, x first."""
    found: dict[str, Tensor] = {}
    for name, value in arguments.items():
        if isinstance(value, list):
            found |= {f"{name}[{i}]": tensor for i, tensor in enumerate(value)}
        elif isinstance(value, Tensor):
            found[name] = value
    return found


def trainable(arguments: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in leaves(arguments).items() if tensor.requires_grad}


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def half_dtype(gpu: torch.device) -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability(gpu) >= (8, 0) else torch.float16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def gpu_headline_cases(half: str) -> list[Case]:
    """Shapes that are bound by memory, by the host and by latency, each in every precision."""
    # The first two are DPRNet's on Traffic and on ETT: 32 windows of 862 and of 7 channels.
    shapes = [(27584, 12, 256), (224, 12, 256), (32, 192, 512)]
    return [
        *(Case(*shape, dtype=half) for shape in shapes),
        *(Case(*shape, autocast=half) for shape in shapes),  # what DPRNet's layer gets under autocast
        *(Case(*shape) for shape in shapes),
    ]


def gpu_option_cases(half: str) -> list[Case]:
    return [
        Case(32, 192, 512, dtype=half, masked=True),
        Case(27584, 12, 256, dtype=half, top_k=2),
        Case(64, 1, 256, dtype=half, step=True),
    ]


def standard_cases(device: torch.device) -> list[Case]:
    """The headline case comes first."""
    if device.type == "cuda":
        half = dtype_name(half_dtype(device))
        return gpu_headline_cases(half) + gpu_option_cases(half)
    return [
        Case(224, 12, 256),  # DPRNet on ETT: 32 windows of 7 channels
        Case(7, 12, 256),
        Case(224, 12, 256, (1,)),
        Case(32, 192, 512),
        Case(32, 192, 64),
        Case(2568, 12, 128, (1,)),
        Case(224, 12, 256, masked=True),
        Case(224, 12, 256, top_k=2),
        Case(64, 1, 256, step=True),
    ]
