"""Whether `torch.jit.trace` is recording. Newer versions of torch are removing it."""

import torch

is_tracing = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)
