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

# What the libraries say about themselves, with or without DPR.
HOSTS_MESSAGES = [
    "'pin_memory' argument is set as true",  # transformers' Trainer without a GPU
    "The given NumPy array is not writable",  # neuralforecast's `save`
]


@pytest.fixture(autouse=True)
def unreported_warnings():
    """Hide only those messages, and Lightning's advice, which depends on the machine."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        for message in HOSTS_MESSAGES:
            warnings.filterwarnings("ignore", message)
        yield


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    """These models are far too small to share among threads."""
    set_threads(1)


@pytest.fixture
def x():
    """What `Net` takes."""
    torch.manual_seed(0)
    return torch.randn(B, C, P, D)
