"""Let a `PCR` stand where its library's model stood.

A library's own methods, such as neuralforecast's `predict`, call the model that they are bound to. So they
are bound to a stand-in: an object with the backbone's class and state, whose call is the PCR's.
"""

import functools
import inspect
import os
from collections.abc import Callable
from inspect import Parameter
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from dpr.hosts.mixins import Mixin, blank, unmixed
from dpr.hosts.module_paths import class_keys
from dpr.pcr import files
from dpr.pcr.taps import pretrained_model

P = ParamSpec("P")
T = TypeVar("T")

# Their methods forecast by calling the model. Another model's might go round the correction unnoticed.
_BASE_CLASSES = {("transformers", "PreTrainedModel"), ("neuralforecast", "BaseModel")}


class _CallsPCR(Mixin):
    __slots__ = ("_pcr",)  # its __dict__ is the backbone's own
    _pcr: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._pcr(*args, **kwargs)

    forward = __call__

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._pcr._apply(*args, **kwargs)  # Lightning moves the model to its device
        return self

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        files.save_pretrained(self._pcr, save_directory, options)

    def serialize(self) -> bytes:
        raise ValueError("neuralforecast would leave PCR out: save the original model, and `save_correction`")


def is_library_model(backbone: nn.Module | None) -> bool:
    return backbone is not None and not _BASE_CLASSES.isdisjoint(class_keys(pretrained_model(backbone)))


def of(pcr: Any) -> Any:
    model = pretrained_model(pcr.backbone)
    stand_in = blank(_CallsPCR, type(model))
    object.__setattr__(stand_in, "__dict__", vars(model))
    object.__setattr__(stand_in, "_pcr", pcr)
    return stand_in


def refusing_to_train(fit: Callable[P, T]) -> Callable[P, T]:
    """neuralforecast trains a model by calling its `fit`, which on a `PCR` has another meaning."""

    @functools.wraps(fit)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if "val_size" in kwargs:
            raise ValueError(
                "neuralforecast's fit and cross_validation train the model, but a PCR's backbone is frozen: "
                "call them on the original model, and then fit a PCR on the result"
            )
        return fit(*args, **kwargs)

    return checked


class SignedForward:
    """A `forward` that runs `_forward`, and shows a library model's arguments as its own.

    Pipelines and trainers choose a model's inputs by them.
    """

    def __get__(self, pcr: Any, owner: Any = None) -> Callable[..., Any]:
        if pcr is None:
            return owner._forward
        if torch.compiler.is_dynamo_compiling() or not is_library_model(pcr.backbone):
            return pcr._forward
        return MethodType(_signed(type(pcr)._forward, unmixed(type(pretrained_model(pcr.backbone)))), pcr)


@functools.cache
def _signed(forward: Callable[..., Any], model_class: Any) -> Callable[..., Any]:
    def signed(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    signature = inspect.signature(model_class.forward)
    own = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in ("series", "series_index")]
    parameters = sorted([*signature.parameters.values(), *own], key=lambda parameter: parameter.kind)
    signed.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return signed
