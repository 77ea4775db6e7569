"""The DPR paper's backbones, built by their own libraries, as modules from [B, L, C] to [B, H, C].

Without `full_size` they are far narrower than the paper's. None is given calendar features.
"""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BASICTS = ("Informer", "Crossformer", "TimesNet", "PatchTST", "TimeMixer")
TSLIB = ("TimeFilter", "WPMixer")  # BasicTS's release has neither
HOSTS = (*BASICTS, *TSLIB)
BASELINES = (*HOSTS, "iTransformer")  # which the paper gives no adapter

_WIDTHS = dict.fromkeys(BASELINES, 16) | {"PatchTST": 32, "iTransformer": 32, "TimesNet": 8, "TimeMixer": 8}
# The defaults of BasicTS, and of the authors' fork of it.
_FULL_WIDTHS = (
    dict.fromkeys(BASELINES, 256) | {"Informer": 512, "Crossformer": 512} | dict.fromkeys(TSLIB, 64)
)
# Informer keeps two layers, as it distils between them.
_BASICTS_OPTIONS: dict[str, dict[str, Any]] = {
    "Informer": {"n_heads": 2, "num_encoder_layers": 2, "num_decoder_layers": 1},
    "Crossformer": {"n_heads": 1, "num_layers": 1, "patch_len": 12, "factor": 2},
    "TimesNet": {"num_layers": 1, "num_kernels": 2, "top_k": 2},
    "PatchTST": {"n_heads": 1, "num_layers": 1},
    "TimeMixer": {"num_layers": 1, "down_sampling_layers": 1},
    "iTransformer": {"n_heads": 1, "num_layers": 1},
}


class Shape(NamedTuple):
    lookback: int
    horizon: int
    channels: int


class Host(nn.Module):
    def __init__(self, name: str, model: nn.Module, horizon: int) -> None:
        super().__init__()
        self.name, self.model, self.horizon = name, model, horizon

    def forward(self, x: Tensor) -> Tensor:
        if self.name == "Informer":  # BasicTS would embed the targets; Informer's paper has this instead
            known = x[:, x.shape[1] // 2 :]
            return self.model(x, torch.cat([known, x.new_zeros(len(x), self.horizon, x.shape[2])], 1))
        if self.name in ("TimesNet", "TimeMixer"):  # they demand timestamps, and are set to ignore them
            return self.model(x, x.new_zeros(*x.shape[:2], 1))
        return self.model(x, None, None, None) if self.name in TSLIB else self.model(x)


def host_width(name: str, full_size: bool) -> int:
    return (_FULL_WIDTHS if full_size else _WIDTHS)[name]


def build_host(name: str, shape: Shape, full_size: bool = False, wider: float = 1, deeper: int = 1) -> Host:
    """`wider` and `deeper` multiply the width and the number of layers."""
    build = _from_tslib if name in TSLIB else _from_basicts
    width = round(host_width(name, full_size) * wider)
    return Host(name, build(name, shape, full_size, width, deeper), shape.horizon)


def _from_basicts(name: str, shape: Shape, full_size: bool, width: int, deeper: int) -> nn.Module:
    libraries = str(Path(sys.prefix) / "hosts")  # where the Makefile installs it
    if libraries not in sys.path:
        sys.path.append(libraries)
    package = importlib.import_module(f"basicts.models.{name}")
    config = getattr(package, f"{name}Config")(
        input_len=shape.lookback, output_len=shape.horizon, num_features=shape.channels, hidden_size=width,
        intermediate_size=(4 if full_size else 2) * width, **{} if full_size else _BASICTS_OPTIONS[name],
    )  # fmt: skip
    layers = "num_encoder_layers" if name == "Informer" else "num_layers"
    setattr(config, layers, getattr(config, layers) * deeper)
    return (getattr(package, f"{name}ForForecasting", None) or getattr(package, name))(config)


def _from_tslib(name: str, shape: Shape, full_size: bool, width: int, deeper: int) -> nn.Module:
    if not (checkout := os.environ.get("TSLIB_DIR")):
        raise ModuleNotFoundError(f"{name} needs TSLIB_DIR to name a checkout of Time-Series-Library")
    if checkout not in sys.path:
        sys.path.append(checkout)
    lookback, horizon, channels = shape
    expansion, heads, layers = (4, 4, 3) if full_size else (2, 2, 1)
    options = SimpleNamespace(
        task_name="long_term_forecast", seq_len=lookback, pred_len=horizon, enc_in=channels, c_out=channels,
        d_model=width, d_ff=expansion * width, n_heads=heads, e_layers=layers * deeper, dropout=0.1,
        patch_len=12,  # TimeFilter's must divide every look-back: 24, 36 and 96
        alpha=None, top_p=None, pos=1, batch_size=1, device=torch.device("cpu"), use_amp=False,
    )  # fmt: skip
    return importlib.import_module(f"models.{name}").Model(options)
