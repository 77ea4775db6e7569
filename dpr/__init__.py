"""The DPR layer, PCR, and the forecasters built on them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpr.adapter import attach_dpr as attach_dpr
    from dpr.adapter import detach_dpr as detach_dpr
    from dpr.forecaster import Forecaster as Forecaster
    from dpr.layer import DPR as DPR
    from dpr.layer import orthogonal_loss as orthogonal_loss
    from dpr.layer import record_routing as record_routing
    from dpr.models import DLinear as DLinear
    from dpr.models import DPRNet as DPRNet
    from dpr.models import ITransformer as ITransformer
    from dpr.models import PatchTST as PatchTST
    from dpr.pcr import PCR as PCR
    from dpr.tables.diagnostics import diagnose as diagnose
    from dpr.tables.table import read_table as read_table

# Imported on first use: `from dpr import DPR` must not pay for pandas, nor `dpr --help` for torch.
_NAMES = {
    "dpr.adapter": ("attach_dpr", "detach_dpr"),
    "dpr.tables.table": ("read_table",),
    "dpr.tables.diagnostics": ("diagnose",),
    "dpr.forecaster": ("Forecaster",),
    "dpr.layer": ("DPR", "orthogonal_loss", "record_routing"),
    "dpr.models": ("DLinear", "DPRNet", "ITransformer", "PatchTST"),
    "dpr.pcr": ("PCR",),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dpr' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
