"""All that fitting learns, and how a run stores it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dpr.forecaster.baseline_models import Ridge
from dpr.forecaster.dataset import Channels
from dpr.forecaster.intervals import Intervals
from dpr.forecaster.mixture import Mixture
from dpr.forecaster.networks import holding_constants
from dpr.forecaster.seen_rows import Seen
from dpr.pcr import PCR
from dpr.tables.read_options import ReadOptions
from dpr.tables.splits import split_rows
from dpr.training.state_dicts import strip_prefix
from dpr.training.windows import Scaler, Windows


@dataclass(frozen=True)
class Fitted:
    network: nn.Module | None  # a mixture's is its DPRNet, if it has one
    channels: Channels
    intervals: Intervals
    lookback: int
    name: str | None
    reading: ReadOptions
    metrics: dict[str, Any]
    seen: tuple[Seen, ...]  # the table that the model was fitted on, and then those of its correction
    series_errors: np.ndarray | None  # [C, 3]; a run of format 2 has none
    mixture: Mixture | None

    @property
    def trained(self) -> nn.Module:
        if self.network is None:
            why = ", since its table was too short to train one" * (self.metrics["model"] == "auto")
            raise ValueError(f"this run of {self.metrics['model']} has no network{why}")
        return self.network

    @property
    def model(self) -> nn.Module:
        """What forecasts, unless a mixture does: the network, except in constant channels."""
        return holding_constants(self.trained, self.channels.constant)

    @property
    def pcr(self) -> PCR:
        if not isinstance(self.network, PCR):
            raise ValueError("this run has no experts yet: fit them with `dpr pcr`, or `fit_pcr` in Python")
        return self.network

    @property
    def expert_weights(self) -> pd.DataFrame:
        weights = self.pcr.weights.cpu().numpy()
        experts = pd.RangeIndex(1, weights.shape[1] + 1, name="expert")
        return pd.DataFrame(weights, self.channels.names, experts)

    def windows(self, values: np.ndarray, horizon: int, device: torch.device) -> Windows:
        """With a horizon of 0, the windows are inputs alone, and the last ends where the values do."""
        if (rows := len(values)) < (needed := self.lookback + horizon):
            needs = "one window needs" if horizon else "a forecast needs the last"
            raise ValueError(f"the data has {rows:,} rows, but {needs} {needed:,}")
        return Windows(self.channels.scaler.standardise(values, device), self.lookback, horizon)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        record: dict[str, Any] = {
            "name": self.name,
            "columns": self.channels.names,
            "reading": asdict(self.reading),
        }
        record["pcr"] = self.network.options if isinstance(self.network, PCR) else None
        arrays = {f"scaler.{key}": array for key, array in self.channels.scaler._asdict().items()}
        arrays |= {f"intervals.{key}": array for key, array in self.intervals._asdict().items()}
        arrays["constant"] = self.channels.constant
        record["seen"] = [seen._asdict() for seen in self.seen]
        for index, fields in enumerate(record["seen"]):
            arrays |= {f"seen.{index}.{key}": fields.pop(key) for key in ("marks", "times")}
        arrays |= {} if self.series_errors is None else {"series_errors": self.series_errors}
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        modules = {"network": self.network}
        if self.mixture:
            modules["ridge"] = self.mixture.learned.get("ridge")
            modules |= {f"refitted.{name}": module for name, module in self.mixture.refitted.items()}
        for name, module in modules.items():
            tensors |= {} if module is None else module.state_dict(prefix=f"{name}.")
        return record | {"metrics": self.metrics}, tensors

    @classmethod
    def restored(
        cls, build: Callable[[], nn.Module], record: dict[str, Any], tensors: dict[str, Tensor]
    ) -> Self:
        """Undo `stored`. `build` makes a network to load weights into."""
        metrics, mixture = record["metrics"], None

        def loaded(prefix: str) -> nn.Module:
            if prefix.endswith("ridge."):
                return Ridge(tensors[f"{prefix}weight"], 0, relative=True)
            module = build() if record["pcr"] is None else PCR(build(), **record["pcr"]).eval()
            module.load_state_dict(strip_prefix(prefix, tensors))
            return module

        if weights := {name: member["weight"] for name, member in metrics.get("members", {}).items()}:
            prefixes = {"dprnet": "network.", "ridge": "ridge."}
            learned = {name: loaded(prefix) for name, prefix in prefixes.items() if name in weights}
            refitted = {n: loaded(key) for n in learned if strip_prefix(key := f"refitted.{n}.", tensors)}
            mixture = Mixture(weights, learned, refitted, metrics["data"]["season"])
        scaler = Scaler(*(tensors[f"scaler.{key}"].numpy() for key in Scaler._fields))
        return cls(
            mixture.learned.get("dprnet") if mixture else loaded("network."),
            Channels(record["columns"], scaler, tensors["constant"].numpy()),
            Intervals(*(tensors[f"intervals.{key}"].numpy() for key in Intervals._fields)),
            record["settings"]["lookback"],
            record["name"],
            ReadOptions(**record["reading"]),
            metrics,
            _seen(record, tensors),
            tensors["series_errors"].numpy() if "series_errors" in tensors else None,
            mixture,
        )


def _seen(record: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[Seen, ...]:
    if "seen" in record:
        return tuple(
            Seen(**fields | {key: t.numpy() for key, t in strip_prefix(f"seen.{index}.", tensors).items()})
            for index, fields in enumerate(record["seen"])
        )
    facts = record["metrics"]["data"]
    lookback, horizon, protocol = (record["settings"][key] for key in ("lookback", "horizon", "protocol"))
    split = split_rows(facts["rows"], lookback, horizon, protocol, record["name"])
    return (Seen.described(facts, split.train.stop),)
