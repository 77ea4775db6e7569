"""Keep the adapter through neuralforecast's `save` and `load`.

Its loader rebuilds each model from the constructor's arguments, and drops weights that it does not expect
without a word. So an adapted model saves a header that this loader refuses, under a class name that says
which loader to use. Up to version 3.2 it saves a state dict, and refuses the layer's weights by itself.
"""

import copy
import json
import shutil
import sys
import tempfile
from abc import ABCMeta
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dpr.hosts.mixins import Mixin, subclass
from dpr.hosts.module_paths import is_from
from dpr.hosts.optimiser_hook import live_instances

_NOTICE = " with DPR (load it with load_neuralforecast from dpr.adapter)"


class _ShowsOwnBase(ABCMeta):
    """`NeuralForecast.save` knows a user's subclass by its `__base__`, which would now be the mixin."""

    @property  # type: ignore[misc]
    def __base__(cls) -> type | None:
        return cls.__bases__[-1].__base__


class SavesDPR(Mixin, metaclass=_ShowsOwnBase):
    def serialize(self: Any) -> bytes:
        tensors, metadata = _unpack(super().serialize())  # type: ignore[misc]
        marks = {
            "dpr": self._dpr_attachment.arguments_json(),
            "before_dpr": json.dumps(metadata),
            "model_class": metadata["model_class"] + _NOTICE,
            "shared": json.dumps({"dpr": ["dpr"]}),  # a tied weight, which the rebuilt model must have
        }
        return _pack(tensors, metadata | marks)


def load(folder: Path, **options: Any) -> tuple[Any, list[tuple[nn.Module, dict, dict[str, Tensor]]]]:
    """Return the forecaster without adapters, and each adapted model, its arguments and its DPR weights."""
    from neuralforecast import NeuralForecast  # type: ignore[import-not-found, import-untyped, unused-ignore]

    adapters = []
    with tempfile.TemporaryDirectory() as plain:
        shutil.copytree(folder, plain, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for index, file in enumerate(_model_files(Path(plain))):
            tensors, metadata = _unpack(file.read_bytes())
            if "dpr" in metadata:
                keys = [key for key in tensors if key.startswith("dpr.")]
                weights = {key.removeprefix("dpr."): tensors.pop(key) for key in keys}
                adapters.append((index, json.loads(metadata["dpr"]), weights))
                file.write_bytes(_pack(tensors, json.loads(metadata["before_dpr"])))
        forecaster = NeuralForecast.load(plain, **options)
    # It keeps the models to start again from, and the copies of them that it runs.
    adapted = []
    for models in forecaster.models_init, forecaster.models:
        adapted += [(models[index], arguments, weights) for index, arguments, weights in adapters]
    return forecaster, adapted


def load_checkpoints(folder: Path, mixin: type[Mixin], **options: Any) -> Any:
    """Load a folder of version 3.2 or earlier, with the mixin in the class of each model that is rebuilt."""
    from unittest.mock import patch

    from neuralforecast import core  # type: ignore[import-not-found, import-untyped, unused-ignore]

    classes = {name: subclass(mixin, kind) for name, kind in core.MODEL_FILENAME_DICT.items()}
    with patch.dict(core.MODEL_FILENAME_DICT, classes):
        return core.NeuralForecast.load(str(folder), **options)


def renew_initial_models(model: nn.Module) -> Iterator[nn.Module]:
    """What `use_init_models=True` would put in this model's place, in each forecaster that runs it.

    That is the user's own object, which may serve as a baseline too. So the forecaster gets a copy to change.
    """
    if not is_from(model, "neuralforecast"):
        return
    for forecaster in live_instances(sys.modules["neuralforecast"].NeuralForecast):
        for index, running in enumerate(vars(forecaster).get("models", ())):
            if running is model and index < len(forecaster.models_init):
                initial = forecaster.models_init = list(forecaster.models_init)
                initial[index] = copy.deepcopy(initial[index])
                yield initial[index]


def _model_files(folder: Path) -> Iterator[Path]:
    """In the order of the loaded forecaster's models."""
    files = sorted(folder.glob("*.safetensors"))
    return (file for file in files if file.stem not in ("dataset", "configuration"))


def _pack(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    import safetensors.torch  # here, so that importing the adapter needs torch alone

    return safetensors.torch.save(tensors, metadata)


def _unpack(data: bytes) -> tuple[dict[str, Tensor], dict[str, str]]:
    import safetensors.torch

    header_size = int.from_bytes(data[:8], "little")  # safetensors reads metadata only from a file
    header = json.loads(data[8 : 8 + header_size])
    return safetensors.torch.load(data), header.get("__metadata__", {})
