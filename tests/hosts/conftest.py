import os
import sys
import warnings
from pathlib import Path

import pytest
import torch

from tests.hosts.net import P
from tests.hosts.zoo import B, C, D

# `make test` installs the host libraries apart, where their pins can change nothing else.
sys.path.append(str(Path(sys.prefix) / "hosts"))
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")


@pytest.fixture(autouse=True)
def unreported_warnings():
    """To report a host's own class of warning, xdist's main process would have to import the host."""
    with warnings.catch_warnings(record=True):
        yield


@pytest.fixture
def x():
    """What `Net` takes."""
    torch.manual_seed(0)
    return torch.randn(B, C, P, D)
