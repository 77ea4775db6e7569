"""A weighted mean of members, which is what every run forecasts with. A lone network is a mixture of one.

A member that sits out gives NaN, and the others share its weight.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from dpr.forecaster.baseline_models import fit_ridge
from dpr.forecaster.dataset import LONE_NETWORK, Dataset, Panel
from dpr.forecaster.members import STATISTICAL, Context, Forecast, Learned, Member, Network, last_value
from dpr.forecaster.pretrained import PRETRAINED, Pretrained
from dpr.forecaster.smoothing import Smoothers
from dpr.pcr import PCR
from dpr.training import Recipe, train_further
from dpr.training.windows import Windows

MEMBERS = ("dprnet", "ridge", *STATISTICAL)
_LEAST_WEIGHT = 1e-6  # so that a member without weight still serves a series that the others sit out


class Batch(NamedTuple):
    """Every member's forecast from some origins, in standardised units."""

    origins: Tensor  # [B]
    places: Tensor  # [C], as in `Panel`
    members: dict[str, Forecast]
    last_value: Tensor  # [B, H, C]
    spread: Tensor  # [B, H, C]: the error that ETS and Theta expect, for the members that state none
    targets: Tensor  # [B, H, C]


class Mixed(NamedTuple):
    point: Tensor  # [B, H, C]
    spread: Tensor  # [2, B, H, C]: the size of error to expect below, and above


@dataclass(frozen=True)
class Mixture:
    members: dict[str, Member]
    weights: Tensor  # [C + 1, members]: a row for each of the run's series, and last the row for any other

    @classmethod
    def equal(cls, members: dict[str, Member], series: int) -> Self:
        return cls(members, torch.full((series + 1, len(members)), 1 / len(members), dtype=torch.float64))

    @property
    def pooled_weights(self) -> dict[str, float]:
        return dict(zip(self.members, self.weights[-1].tolist(), strict=True))

    @property
    def network(self) -> nn.Module | None:
        return next((member.module for member in self.members.values() if isinstance(member, Network)), None)

    @property
    def pretrained(self) -> Pretrained | None:
        member = self.members.get(PRETRAINED)
        return member if isinstance(member, Pretrained) else None

    def affordable(self, windows: Windows, most: int | None = None) -> int:
        """How many of `windows` `batches` forecasts. A pretrained member is too slow for them all."""
        count = min(len(windows), most or len(windows))
        return min(count, self.pretrained.most_windows) if self.pretrained else count

    def with_network(self, module: nn.Module, **fields: Any) -> Self:
        """Put `module` in the place of the network, and change any other `fields` of that member."""
        members = {
            name: replace(member, module=module, **fields) if isinstance(member, Network) else member
            for name, member in self.members.items()
        }
        return replace(self, members=members)

    def refitted(self) -> Self:
        """With the members that have learned from all rows. A correction holds only for its own backbone."""
        members = dict(self.members)
        for name, member in members.items():
            if isinstance(member, Learned) and member.refitted is not None and not corrects(member.module):
                members[name] = replace(member, module=member.refitted)
        return replace(self, members=members)

    def mix(self, batch: Batch) -> Mixed:
        """Where every member sits out, the forecast is the last value."""
        forecasts = [batch.members[name] for name in self.members]
        weights = self.weights[batch.places].clamp(min=_LEAST_WEIGHT).to(batch.last_value)
        shares = torch.stack([forecast.point.isfinite() for forecast in forecasts]) * weights.T[:, None, None]
        total = shares.sum(0)
        shares /= total
        point = torch.zeros_like(batch.last_value)
        spread = batch.spread.expand(2, -1, -1, -1)
        for forecast, share in zip(forecasts, shares, strict=True):
            point += share * forecast.point.nan_to_num(0, 0, 0)
            if forecast.spread is not None:
                moved = spread + share * (forecast.spread - batch.spread)
                spread = moved.where(batch.spread.isfinite(), forecast.spread).where(share > 0, spread)
        return Mixed(point.where(total > 0, batch.last_value), spread)

    @torch.no_grad()
    def batches(
        self,
        panel: Panel,
        windows: Windows,
        size: int,
        most: int | None = None,
        rivals: Mapping[str, Member] | None = None,
    ) -> Iterator[Batch]:
        """Forecast the targets of all windows, or of a sample of `most`, with the members and any `rivals`.

        ETS and Theta are fitted to the rows before the first origin, and again when those grow by a third.
        """
        first, places = windows.target_rows.start, torch.from_numpy(panel.places)
        members = {**(rivals or {}), **self.members}
        left = first + windows.drawn(self.affordable(windows, most))
        while len(left):
            near = left <= left[0] * 4 // 3
            block, left = left[near], left[~near]
            smoothers = Smoothers(panel.values[: int(block[-1])], int(block[0]), panel.season or 1)
            for origins in block.split(size):
                inputs, targets = windows.take(origins - first)
                context = Context(panel, windows, origins, inputs, smoothers)
                forecasts = {name: member(context) for name, member in members.items()}
                last = last_value(context).point
                yield Batch(origins, places, forecasts, last, context.smoothed.spread, targets)


def corrects(module: nn.Module | None) -> bool:
    """Whether `module` is a PCR that changes its backbone's forecast."""
    return isinstance(module, PCR) and bool(module.alpha or module.report["joint"])


def fit_members(data: Dataset, network: nn.Module | None, recipe: Recipe, epochs: int) -> dict[str, Member]:
    """The task's members, given its `network` that was trained for `epochs`. A short table learns none."""
    names, width = data.task.members, len(data.channels.names)
    if network is not None and data.task.lone_network:
        return {LONE_NETWORK: Network(network, width=width, alone=True)}
    members: dict[str, Member] = {}
    plan = recipe.schedule(len(data.training), width)
    every = Windows(data.series, data.training.lookback, data.training.horizon)
    if network is not None:
        members["dprnet"] = Network(network, train_further(network, every, recipe, plan, epochs), width)
    if "ridge" in names and not data.short:
        ridge = fit_ridge(data.training, data.validation, plan.batch_size, relative=True)
        refitted = fit_ridge(every, data.validation, plan.batch_size, relative=True, penalty=ridge.penalty)
        members["ridge"] = Learned(ridge, refitted)
    return members | {name: STATISTICAL[name] for name in names if name in STATISTICAL}
