"""What Triton's real launcher hands to the driver, which the interpreter never shows."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
DPR_KERNELS = ["pack_kernel", "forward_kernel", "routing_kernel", "correlation_kernel", "dx_kernel"]
KERNELS = [*DPR_KERNELS, "search_kernel", "gradient_kernel"]


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    stub = tmp_path_factory.mktemp("stub") / "libcuda.so.1"
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    compiler = ["cc", "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{stub.name}"]
    subprocess.run([*compiler, FOLDER / "stub_libcuda.c", "-o", stub], check=True)
    libraries = filter(None, [str(stub.parent), os.environ.get("LD_LIBRARY_PATH")])
    variables = {
        "TRITON_INTERPRET": "0",
        "TRITON_LIBCUDA_PATH": str(stub.parent),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
    }
    command = [sys.executable, "-m", "tests.triton_backend.stub_launches"]
    result = subprocess.run(
        command, cwd=FOLDER.parents[1], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_argument_reaches_the_driver_on_a_first_and_a_cached_launch(launches, kernel):
    first, second = (launch for launch in launches if launch["kernel"] == kernel)
    assert (first["cached"], second["cached"]) == (False, True)
    assert first["received"] == first["asked"]
    assert second["received"] == second["asked"]
