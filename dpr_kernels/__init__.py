"""Fused kernels for Dynamic Pattern Recalibration, as differentiable PyTorch ops."""

from dpr_kernels.dispatch.availability import Availability, SlowBackendWarning, backends
from dpr_kernels.dispatch.fast_path import fast_path_status
from dpr_kernels.dpr.api import backend_for, fused_dpr
from dpr_kernels.ridge.api import ridge_backend_for, sparse_ridge_solve
from dpr_kernels.ridge.fit import sparse_ridge_fit
from dpr_kernels.runtime.cpu_peak import cpu_peak_flops

__all__ = [
    "Availability",
    "SlowBackendWarning",
    "backend_for",
    "backends",
    "cpu_peak_flops",
    "fast_path_status",
    "fused_dpr",
    "ridge_backend_for",
    "sparse_ridge_fit",
    "sparse_ridge_solve",
]
