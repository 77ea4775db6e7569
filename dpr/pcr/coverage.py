"""The inputs on which validation has tested each channel's correction. Other rows are left uncorrected.

A channel's ranges [2, 3] are the least and the most of each of a `Reading`'s conditions that validation saw.
"""

import inspect
import warnings

import torch
from torch import Tensor

# A context may be this many times longer or shorter than those of validation. With Chronos-Bolt tiny, all of
# six public sets kept some gain at this factor, and at 1.5 one of them lost.
CONTEXT_TOLERANCE = 1.25

_UNBOUNDED = torch.iinfo(torch.int32).max
# The packages that may lie between a user's call and PCR.
_LIBRARIES = {"dpr", "torch", "chronos", "transformers", "tsfm_public", "neuralforecast", "pytorch_lightning"}


class UncorrectedWarning(UserWarning):
    """Some forecasts are the backbone's own, because no correction was validated for them."""


def warn_uncorrected(reasons: list[str]) -> None:
    """One warning for all the reasons, if there are any. A compiled graph cannot hold one."""
    if reasons and not torch.compiler.is_compiling():
        message = f"PCR leaves some forecasts uncorrected: {'. Also, '.join(dict.fromkeys(reasons))}"
        warnings.warn(message, UncorrectedWarning, stacklevel=_users_stacklevel())


def _users_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning names the user's own line."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return level


def empty_ranges(channels: int, device: torch.device) -> Tensor:
    return unbounded_ranges(channels, device).flip(1)


def unbounded_ranges(channels: int, device: torch.device) -> Tensor:
    return torch.tensor([[0], [_UNBOUNDED]], device=device).repeat(channels, 1, 3)


def widen(ranges: Tensor, conditions: Tensor, channels: Tensor) -> None:
    """Make `ranges` [C, 2, 3] hold these rows' `conditions` [N, 3]. `channels` [N] says whose each is."""
    index = channels[:, None].expand_as(conditions)
    ranges[:, 0].scatter_reduce_(0, index, conditions, "amin")
    ranges[:, 1].scatter_reduce_(0, index, conditions, "amax")


def compare(ranges: Tensor, conditions: Tensor) -> tuple[Tensor, Tensor]:
    """[B, C] each: whether a row's context length is covered, and whether its group and covariates are."""
    least, most = ranges[..., 0, :], ranges[..., 1, :]
    length, shortest, longest = conditions[..., 0], least[..., 0], most[..., 0]
    near = (length * CONTEXT_TOLERANCE >= shortest) & (length <= longest * CONTEXT_TOLERANCE)
    return near, ((conditions >= least) & (conditions <= most))[..., 1:].all(-1)


def context_lengths(ranges: Tensor) -> list[list[int] | None]:
    """Each channel's shortest and longest validated context, if any was recorded."""
    return [pair if pair[0] <= pair[1] < _UNBOUNDED else None for pair in ranges[..., 0].tolist()]


def context_advice(ranges: Tensor) -> str:
    """For rows whose context lies outside their channel's ranges, which are among these [C, 2, 3]."""
    shortest, longest = ranges[:, 0, 0].min().item(), ranges[:, 1, 0].max().item()
    steps = f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    return (
        f"their contexts are much longer or shorter than in validation ({steps} steps); fit on contexts as "
        'long as you send, or send each series as many steps as report["series"] gives for it'
    )


GROUP_ADVICE = (
    "their groups or covariates differ from those of validation; leave out spare columns and "
    "cross_learning, or fit with the same group_ids and future_covariates"
)
