import importlib.util
import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def triton_installed():
    if importlib.util.find_spec("triton") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Triton is not installed")
