"""A correction in a file of its own, alone or beside what transformers' `save_pretrained` writes."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dpr.common.atomic_files import open_output
from dpr.hosts.module_paths import is_from
from dpr.hosts.transformers import WEIGHTS_KEY

FILE_NAME = "pcr.safetensors"
_RECORD, _FINGERPRINT = "_extra_state", "fingerprint"
_STATE_FINGERPRINT, _CHECKSUM = "state_fingerprint", "checksum"  # files of 0.2.0 have neither
_NOTICE = "(this model has PCR: load it with PCR.from_pretrained from dpr)"
_VALUES_PER_PARAMETER, _VALUES_PER_BUFFER = 8, 256  # training moves every weight, but maybe one statistic


def save_correction(pcr: Any, path: str | os.PathLike[str]) -> None:
    import safetensors.torch  # the model layer runs with torch alone

    tensors = {name: tensor.contiguous() for name, tensor in pcr.correction.state_dict().items()}
    tensors |= {_RECORD: pcr.get_extra_state(), _FINGERPRINT: _fingerprint(pcr.backbone)}
    tensors[_STATE_FINGERPRINT] = _state_fingerprint(pcr.backbone)
    tensors[_CHECKSUM] = _checksum(tensors)
    with open_output(Path(path), overwrite=True) as file:
        file.write(safetensors.torch.save(tensors))


def load_correction(kind: Any, backbone: nn.Module, path: str | os.PathLike[str]) -> Any:
    import safetensors.torch

    try:
        tensors = safetensors.torch.load_file(path)
        if _CHECKSUM in tensors or _STATE_FINGERPRINT in tensors:
            checksum = tensors.pop(_CHECKSUM)
            if checksum.tolist() != _checksum(tensors).tolist():
                raise ValueError("its checksum is wrong")
        record, weights = tensors.pop(_RECORD), tensors.pop(_FINGERPRINT)
        options = json.loads(bytes(record.tolist()))["options"]
    except (KeyError, ValueError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a whole file from PCR's save_correction; copy or save it again"
        ) from error
    pcr, state = kind(backbone, **options), tensors.pop(_STATE_FINGERPRINT, None)
    spoils = "and would spoil this one's forecasts"
    if not _alike(weights, _fingerprint(pcr.backbone)):
        raise ValueError(f"{path} corrects a backbone with other weights, {spoils}")
    if state is not None and not _alike(state, _state_fingerprint(pcr.backbone)):
        raise ValueError(
            f"{path} corrects a backbone with other buffers, such as batch statistics, or with another "
            f"active peft adapter, {spoils}"
        )
    pcr.set_extra_state(record)
    pcr.correction.load_state_dict(tensors)
    return pcr


def save_pretrained(pcr: Any, folder: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """transformers' loader would leave the correction out in silence, so the config is made to refuse it."""
    pcr._fitted()
    if hasattr(pcr.backbone, "peft_config"):
        raise ValueError(
            "peft saves only its own weights: save the peft model, and PCR with `save_correction`"
        )
    if options.get("push_to_hub"):
        raise ValueError(
            "push_to_hub=True would upload the model without PCR: save it, then upload the folder"
        )
    pcr.backbone.save_pretrained(folder, **options)
    save_correction(pcr, Path(folder, FILE_NAME))
    path = Path(folder, "config.json")
    config = json.loads(path.read_text("utf-8"))
    path.write_text(json.dumps(config | {WEIGHTS_KEY: _NOTICE}, indent=2) + "\n", "utf-8")


def load_pretrained(
    kind: Any, model_class: Any, folder: str | os.PathLike[str], options: dict[str, Any]
) -> Any:
    path = Path(folder, FILE_NAME)
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} should be a local folder from a PCR's save_pretrained, with {FILE_NAME}"
        )
    return load_correction(kind, model_class.from_pretrained(folder, **{WEIGHTS_KEY: None} | options), path)


def _checksum(tensors: dict[str, Tensor]) -> Tensor:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b"")
    return torch.tensor(list(digest.digest()), dtype=torch.uint8, device="cpu")


def _fingerprint(backbone: nn.Module) -> Tensor:
    """A few values of each parameter. Unlike a hash, they can be compared with a half-precision copy's."""
    return _some_values(backbone.parameters(), _VALUES_PER_PARAMETER)


def _state_fingerprint(backbone: nn.Module) -> Tensor:
    """The same for what else decides a forecast: the saved buffers, and how strongly each adapter acts."""
    saved = backbone.state_dict().keys()
    tensors = [
        buffer
        for name, buffer in backbone.named_buffers()
        if name in saved and not name.endswith("num_batches_tracked")
    ]
    layers: list[Any] = [module for module in backbone.modules() if is_from(module, "peft")]
    tensors += [_adapter_strengths(layer) for layer in layers if hasattr(type(layer), "adapter_layer_names")]
    return _some_values(tensors, _VALUES_PER_BUFFER)


def _adapter_strengths(layer: Any) -> Tensor:
    """By position, since an adapter may be loaded under another name."""
    active = () if layer.disable_adapters else layer.active_adapters
    names = [name for attribute in layer.adapter_layer_names for name in getattr(layer, attribute)]
    scaling = getattr(layer, "scaling", {})  # LoRA's
    return torch.tensor([scaling.get(name, 1) if name in active else 0 for name in names], device="cpu")


def _some_values(tensors: Iterable[Tensor], count: int) -> Tensor:
    values = [tensor.flatten()[:: tensor.numel() // count + 1] for tensor in tensors]
    return torch.cat([torch.empty(0), *(part.to("cpu", torch.float32) for part in values)])


def _alike(saved: Tensor, found: Tensor) -> bool:
    saved, found = saved.nan_to_num(), found.nan_to_num()
    return any(torch.equal(saved.to(half), found.to(half)) for half in (torch.bfloat16, torch.float16))
