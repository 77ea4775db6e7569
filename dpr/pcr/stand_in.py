"""Let a `PCR` stand where its library's model stood.

A library's own methods, such as neuralforecast's `predict`, call the model that they are bound to. So they
are bound to a stand-in: an object with the backbone's class and state, whose call is the PCR's.
"""

import os
from typing import Any

from torch import nn

from dpr.hosts.mixins import Mixin, blank
from dpr.hosts.module_paths import class_keys
from dpr.pcr import files
from dpr.pcr.taps import pretrained_model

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
