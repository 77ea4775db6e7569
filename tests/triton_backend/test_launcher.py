"""What Triton's real launcher hands to the driver, which the interpreter never shows."""

import json
import subprocess
import sys

import pytest

from tests.triton_backend import stub_driver

DPR_KERNELS = ["pack_kernel", "forward_kernel", "routing_kernel", "correlation_kernel", "dx_kernel"]
KERNELS = [*DPR_KERNELS, "search_kernel", "gradient_kernel"]


@pytest.fixture(scope="module")
def launches(tmp_path_factory, pytestconfig):
    command = [sys.executable, "-m", "tests.triton_backend.stub_launches"]
    environment = stub_driver.build(tmp_path_factory.mktemp("stub"))
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_argument_reaches_the_driver_on_a_first_and_a_cached_launch(launches, kernel):
    first, second = (launch for launch in launches if launch["kernel"] == kernel)
    assert (first["cached"], second["cached"]) == (False, True)
    assert first["received"] == first["asked"]
    assert second["received"] == second["asked"]
