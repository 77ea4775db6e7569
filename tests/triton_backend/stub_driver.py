"""Lets Triton's real compiler and launcher take CPU tensors, over a libcuda that runs nothing."""

import importlib.util
import os
import subprocess
from pathlib import Path

from dpr_kernels import Availability
from dpr_kernels.dispatch import availability

STREAM = 0x5EED


def build(folder):
    """Compile the stand-in, and return the environment of a process that is to use it."""
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    compiler = ["cc", "-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1"]
    source = Path(__file__).with_name("stub_libcuda.c")
    subprocess.run([*compiler, source, "-o", folder / "libcuda.so.1"], check=True)
    libraries = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        "LD_LIBRARY_PATH": libraries,
    }


def pretend_to_have_an_h100():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    from dpr_kernels.runtime import triton as runtime

    CudaDriver.is_active = staticmethod(lambda: True)
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)
    availability._PROBES["triton"] = lambda: Availability(True, "over a stub")
    runtime.device_refusal = lambda device: None  # before the back ends import it
