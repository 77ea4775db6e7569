"""All that fitting learns, and how a run stores it."""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dpr.forecaster.assessment import Assessment
from dpr.forecaster.baseline_models import Ridge
from dpr.forecaster.calibration import Calibration
from dpr.forecaster.dataset import LONE_NETWORK, Channels, Dataset, Task
from dpr.forecaster.intervals import Intervals
from dpr.forecaster.members import STATISTICAL, Learned, Member, Network
from dpr.forecaster.mixture import Mixture
from dpr.forecaster.pretrained import PRETRAINED, Pretrained
from dpr.forecaster.seen_rows import Seen
from dpr.pcr import PCR
from dpr.tables.read_options import ReadOptions
from dpr.training.state_dicts import strip_prefix
from dpr.training.windows import Scaler, Windows

_PLAIN_FIELDS = ("lookback", "scored_horizon", "season", "left_out", "notes")


@dataclass(frozen=True)
class Fitted:
    task: Task
    lookback: int
    scored_horizon: int  # shorter than the task's, if the table was short
    season: int | None
    channels: Channels
    reading: ReadOptions
    left_out: list[str]  # the series that had too few values to fit on
    notes: list[str]  # the facts of what reading did to the table
    seen: tuple[Seen, ...]  # the table that the model was fitted on, and then those of its correction
    mixture: Mixture
    intervals: Intervals
    recalibrated: Calibration | None  # on the test rows too, so only `predict` uses it
    series_errors: np.ndarray  # [C, 3], as `Scores.by_series` gives them
    report: dict[str, Any]  # what was measured. It is only ever shown, and no forecast depends on it

    @classmethod
    def of(cls, data: Dataset, assessed: Assessment) -> Self:
        return cls(
            task=data.task,
            lookback=data.training.lookback,
            scored_horizon=data.training.horizon,
            season=data.season,
            channels=data.channels,
            reading=data.table.options,
            left_out=data.left_out,
            notes=[note.fact for note in data.table.notes],
            seen=(Seen.of(data),),
            **assessed._asdict(),
        )

    @property
    def metrics(self) -> dict[str, Any]:
        metrics = copy.deepcopy(self.report)
        for name, weight in self.mixture.pooled_weights.items():
            metrics["members"][name]["weight"] = weight
        sizes = {"lookback": self.lookback, "horizon": self.task.horizon}
        return metrics | sizes | {"scored_horizon": self.scored_horizon}

    @property
    def network(self) -> nn.Module:
        if (network := self.mixture.network) is not None:
            return network
        message = f"this run of the model {self.report['model']!r} has no network"
        if "dprnet" in self.task.members:
            message += ", since its table was too short to train one"
        elif self.mixture.pretrained:
            message += "; the fit itself applies PCR to a pretrained model, where that helps"
        raise ValueError(message)

    @property
    def pcr(self) -> PCR:
        if not isinstance(network := self.mixture.network, PCR):
            raise ValueError("this run has no experts yet: fit them with `dpr pcr`, or `fit_pcr` in Python")
        return network

    @property
    def expert_weights(self) -> pd.DataFrame:
        weights = self.pcr.weights.cpu().numpy()
        experts = pd.RangeIndex(1, weights.shape[1] + 1, name="expert")
        return pd.DataFrame(weights, self.channels.names, experts)

    def refitted(self) -> tuple[Mixture, Intervals]:
        """What `predict` uses: the members, weights and intervals that have learned from the newest rows."""
        weights, intervals = self.recalibrated or (self.mixture.weights, self.intervals)
        return replace(self.mixture.refitted(), weights=weights), intervals

    def windows(self, values: np.ndarray, horizon: int) -> Windows:
        """With a horizon of 0, the windows are inputs alone, and the last ends where the values do."""
        if (rows := len(values)) < (needed := self.lookback + horizon):
            raise ValueError(f"the data has {rows:,} rows, but one window needs {needed:,}")
        return Windows(self.channels.scaler.standardise(values, self.task.device), self.lookback, horizon)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        network = self.mixture.network
        record = {name: getattr(self, name) for name in _PLAIN_FIELDS} | {
            "name": self.task.name,
            "columns": self.channels.names,
            "reading": asdict(self.reading),
            "seen": [asdict(seen) for seen in self.seen],
            "members": list(self.mixture.members),
            "trimmed": self.mixture.trimmed,
            "pcr": network.options if isinstance(network, PCR) else None,
            "metrics": self.metrics,
        }
        arrays = {"constant": self.channels.constant, "series_errors": self.series_errors}
        arrays |= {f"scaler.{key}": array for key, array in self.channels.scaler._asdict().items()}
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        tensors |= Calibration(self.mixture.weights, self.intervals).tensors()
        if self.recalibrated:
            tensors |= self.recalibrated.tensors(prefix="recalibrated.")
        if pretrained := self.mixture.pretrained:
            record[PRETRAINED] = {"origin": pretrained.origin._asdict(), "windows": pretrained.most_windows}
            tensors |= {f"{PRETRAINED}.{key}": tensor for key, tensor in pretrained.correction().items()}
        for name, member in self.mixture.members.items():
            if isinstance(member, Learned):
                tensors |= member.module.state_dict(prefix=f"{name}.")
                if member.refitted is not None:
                    tensors |= member.refitted.state_dict(prefix=f"refitted.{name}.")
            if isinstance(member, Network) and member.fixed_spread is not None:
                tensors["fixed_spread"] = member.fixed_spread
        return record, tensors

    @classmethod
    def restored(
        cls,
        task: Task,
        build: Callable[[], nn.Module],
        pretrained: Pretrained | None,
        record: dict[str, Any],
        tensors: dict[str, Tensor],
    ) -> Self:
        """Undo `stored`. Weights are loaded into the network that `build` makes, and into `pretrained`."""
        members: dict[str, Member] = {}
        for name in record["members"]:
            if pretrained and name == PRETRAINED:
                members[name] = pretrained.load_correction(strip_prefix(f"{name}.", tensors))
            else:
                members[name] = _restored_member(name, build, record, tensors)
        scaler = Scaler(*(tensors[f"scaler.{key}"].numpy() for key in Scaler._fields))
        weights, intervals = Calibration.of(tensors)
        recalibrated = strip_prefix("recalibrated.", tensors)
        return cls(
            task=task,
            channels=Channels(record["columns"], scaler, tensors["constant"].numpy()),
            reading=ReadOptions(**record["reading"]),
            seen=tuple(Seen(**fields) for fields in record["seen"]),
            mixture=Mixture(members, weights, record["trimmed"]),
            intervals=intervals,
            recalibrated=Calibration.of(recalibrated) if recalibrated else None,
            series_errors=tensors["series_errors"].numpy(),
            report=record["metrics"],
            **{name: record[name] for name in _PLAIN_FIELDS},
        )


def _restored_member(
    name: str, build: Callable[[], nn.Module], record: dict[str, Any], tensors: dict[str, Tensor]
) -> Member:
    if name in STATISTICAL:
        return STATISTICAL[name]
    scored, newest = strip_prefix(f"{name}.", tensors), strip_prefix(f"refitted.{name}.", tensors)
    if name == "ridge":
        return Learned(Ridge(scored["weight"], 0, relative=True), Ridge(newest["weight"], 0, relative=True))
    module = build() if record["pcr"] is None else PCR(build(), **record["pcr"]).eval()
    module.load_state_dict(scored)
    refitted = None
    if newest:
        refitted = build()
        refitted.load_state_dict(newest)
    return Network(
        module, refitted, len(record["columns"]), name == LONE_NETWORK, tensors.get("fixed_spread")
    )
