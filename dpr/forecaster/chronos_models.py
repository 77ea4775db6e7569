"""Finding and loading a Chronos model. Only its configuration and its safetensors weights are ever read."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import nn

from dpr.common.messages import argument


class Origin(NamedTuple):
    """What a run holds of a pretrained model, in place of its weights."""

    name: str  # on Hugging Face, or the absolute path of a folder
    revision: str | None  # the commit on Hugging Face, since the name may come to mean newer weights
    checksum: str


def load_pipeline(
    name: str, device: torch.device, revision: str | None = None, download: bool = True
) -> tuple[Any, Origin]:
    """`name` is a folder, or a model on Hugging Face. Without `download`, it has to be in the local cache."""
    try:
        import chronos
        import huggingface_hub
    except ImportError as error:
        raise ImportError(
            "a pretrained model needs Chronos: install dpr-kernels with its extra, [pretrained]"
        ) from error

    if (folder := Path(name)).is_dir():
        name, revision = str(folder.resolve()), None
    else:
        files = ["config.json", "*.safetensors"]
        try:
            snapshot = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=files, local_files_only=not download
            )
        except (OSError, ValueError) as error:
            if download:
                why = f"it is no folder, and Hugging Face did not supply it ({str(error).splitlines()[0]})"
            else:
                why = f"it is not on this machine; give its name or its folder, as {argument('pretrained')}"
            raise FileNotFoundError(f"cannot load the pretrained model {name!r}: {why}") from error
        folder = Path(snapshot)
        revision = folder.name

    pipelines = {
        "ChronosBoltModelForForecasting": chronos.ChronosBoltPipeline,
        "Chronos2Model": chronos.Chronos2Pipeline,
    }
    try:
        kind = pipelines[json.loads((folder / "config.json").read_bytes())["architectures"][0]]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        raise ValueError(f"{name} holds no Chronos-Bolt or Chronos-2 model") from None
    try:
        # By default transformers would fetch and run kernels from Hugging Face.
        pipeline = kind.from_pretrained(
            folder, use_kernels=False, use_safetensors=True, local_files_only=True
        )
    except safetensors.SafetensorError as error:
        raise ValueError(f"the pretrained model's weights in {folder} are damaged: {error}") from error
    origin = Origin(name, revision, _checksum(pipeline.model.float()))
    pipeline.model.to(device)
    return pipeline, origin


def reload_pipeline(saved: Origin, given: str | Path | None, device: torch.device) -> tuple[Any, Origin]:
    """Load a run's model again. It is downloaded only if the caller has `given` its name."""
    name = str(given or saved.name)
    revision = saved.revision if name == saved.name else None
    pipeline, origin = load_pipeline(name, device, revision, download=given is not None)
    if origin.checksum != saved.checksum:
        raise ValueError(
            f"{origin.name} holds other weights than those that the run was fitted with, from {saved.name}; "
            f"give those as {argument('pretrained')}, or fit again"
        )
    return pipeline, origin


def _checksum(model: nn.Module) -> str:
    """Of the content, so that a copy that was saved again still matches."""
    config: Any = model.config
    digest = hashlib.sha256(json.dumps(config.chronos_config, sort_keys=True).encode())
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
