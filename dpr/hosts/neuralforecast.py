"""Keep the adapter through neuralforecast's `save` and `load`.

Its loader rebuilds each model from the constructor's arguments, and drops weights that it does not expect
without a word. So an adapted model saves a header that this loader refuses, under a class name that says
which loader to use.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dpr.hosts.mixins import Mixin

_NOTICE = " with DPR (load it with load_neuralforecast from dpr.adapter)"


class SavesDPR(Mixin):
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
    from neuralforecast import NeuralForecast  # type: ignore[import-not-found, unused-ignore]

    adapters = []
    with tempfile.TemporaryDirectory() as plain:
        shutil.copytree(folder, plain, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for index, file in enumerate(_model_files(Path(plain))):
            tensors, metadata = _unpack(file.read_bytes())
            if "dpr" in metadata:
                weights = {key[4:]: tensors.pop(key) for key in list(tensors) if key.startswith("dpr.")}
                adapters.append((index, json.loads(metadata["dpr"]), weights))
                file.write_bytes(_pack(tensors, json.loads(metadata["before_dpr"])))
        forecaster = NeuralForecast.load(plain, **options)
    # It keeps the models to start again from, and the copies of them that it runs.
    lists = forecaster.models_init, forecaster.models
    return forecaster, [
        (models[i], arguments, weights) for i, arguments, weights in adapters for models in lists
    ]


def _model_files(folder: Path) -> Iterator[Path]:
    """In the order of the loaded forecaster's models."""
    files = sorted(folder.glob("*.safetensors"))
    return (file for file in files if file.stem not in ("dataset", "configuration"))


def _pack(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    import safetensors.torch  # neuralforecast brings it, and other hosts do without

    return safetensors.torch.save(tensors, metadata)


def _unpack(data: bytes) -> tuple[dict[str, Tensor], dict[str, str]]:
    import safetensors.torch

    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return safetensors.torch.load(data), header.get("__metadata__", {})
