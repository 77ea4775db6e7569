"""PCR: low-rank experts that correct a frozen forecaster, mixed by each channel's own sparse weights.

    forecast_c + alpha_c * a_c * sum_e weights[c, e] * A_e z_c

z_c is what enters the backbone's head for channel c, and a_c undoes the backbone's window normalisation.
Axes: B windows, C channels, H horizon steps, F head features, D kept features, E experts, r their rank.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpr.pcr.coverage import UncorrectedWarning as UncorrectedWarning
    from dpr.pcr.module import PCR as PCR
    from dpr.pcr.routing import ROUTINGS as ROUTINGS

_MODULES = {"PCR": "module", "ROUTINGS": "routing", "UncorrectedWarning": "coverage"}


def __getattr__(name: str) -> Any:
    """Imported on first use, as `dpr galaxy` takes a sixth of the time without torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'dpr.pcr' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dpr.pcr.{_MODULES[name]}"), name)
