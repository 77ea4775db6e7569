"""Act before the steps of optimisers that somebody else makes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


@cache
def before_each_step(hook: Callable[..., Any]) -> None:
    """Register a hook for all optimisers, once. It runs eagerly even in a compiled step."""

    def eagerly(*args: Any) -> Any:
        # `disable` imports Dynamo, which takes seconds, so it is no decorator here.
        return (torch.compiler.disable(hook) if torch.compiler.is_compiling() else hook)(*args)

    register_optimizer_step_pre_hook(eagerly)
