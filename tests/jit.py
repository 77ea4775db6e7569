"""A mark for tests of `torch.jit.trace`, which newer versions of torch do not have."""

import pytest
import torch


def needs_jit_trace(test):
    if not hasattr(torch.jit, "trace"):
        return pytest.mark.skip(reason="this torch has no jit.trace")(test)
    filters = "error::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*deprecated"
    return pytest.mark.filterwarnings(*filters)(test)
