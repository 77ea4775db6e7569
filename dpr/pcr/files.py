"""A correction in a file of its own, alone or beside what transformers' `save_pretrained` writes."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dpr.common.atomic_files import open_output
from dpr.hosts.transformers import WEIGHTS_KEY

FILE_NAME = "pcr.safetensors"
_RECORD, _FINGERPRINT = "_extra_state", "fingerprint"
_NOTICE = "(this model has PCR: load it with PCR.from_pretrained from dpr)"
_VALUES_PER_PARAMETER = 8


def save_correction(pcr: Any, path: str | os.PathLike[str]) -> None:
    import safetensors.torch  # the model layer runs with torch alone

    pcr._check_fitted()
    tensors = {name: tensor.contiguous() for name, tensor in pcr.correction.state_dict().items()}
    tensors |= {_RECORD: pcr.get_extra_state(), _FINGERPRINT: _fingerprint(pcr.backbone)}
    with open_output(Path(path), overwrite=True) as file:
        file.write(safetensors.torch.save(tensors))


def load_correction(kind: Any, backbone: nn.Module, path: str | os.PathLike[str]) -> Any:
    import safetensors.torch

    try:
        tensors = safetensors.torch.load_file(path)
        record, saved = tensors.pop(_RECORD), tensors.pop(_FINGERPRINT)
    except (KeyError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is not a whole file from PCR's save_correction") from error
    pcr = kind(backbone, **json.loads(bytes(record.tolist()))["options"])
    found = _fingerprint(pcr.backbone)
    if not any(torch.equal(saved.to(half), found.to(half)) for half in (torch.bfloat16, torch.float16)):
        raise ValueError(
            f"{path} corrects a backbone with other weights, and would spoil this one's forecasts"
        )
    pcr.set_extra_state(record)
    pcr.correction.load_state_dict(tensors)
    return pcr


def save_pretrained(pcr: Any, folder: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """transformers' loader would leave the correction out in silence, so the config is made to refuse it."""
    pcr._check_fitted()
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


def _fingerprint(backbone: nn.Module) -> Tensor:
    """A few values of each parameter. Unlike a hash, they can be compared with a half-precision copy's."""
    values = [p.flatten()[:: p.numel() // _VALUES_PER_PARAMETER + 1] for p in backbone.parameters()]
    return torch.cat([torch.empty(0), *(part.to("cpu", torch.float32) for part in values)])
