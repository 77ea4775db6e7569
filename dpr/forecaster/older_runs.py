"""Runs of formats 2 and 3, brought to today's format as they load.

Those kept their state in the metrics. A lone network had no members, and a calibration for each series.
"""

from typing import Any

import torch
from torch import Tensor

from dpr.forecaster.dataset import LONE_NETWORK
from dpr.forecaster.intervals import step_groups
from dpr.tables.splits import split_rows


def upgraded(record: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    settings, metrics, series = record["settings"], record["metrics"], len(record["columns"])
    facts, horizon = metrics["data"], settings["horizon"]
    typical = tensors["intervals.typical"]  # [step groups, series], or one column for a mixture
    if "members" in metrics:
        tensors = {_of_dprnet(key): tensor for key, tensor in tensors.items()}
        tensors["intervals.typical"] = typical[:, 0]
    else:
        metrics["members"] = {LONE_NETWORK: metrics["test"] | {"weight": 1.0}}
        tensors["fixed_spread"] = typical[step_groups(horizon)]
        tensors["intervals.typical"] = torch.ones(1)
    tensors["intervals.quantiles"] = tensors["intervals.quantiles"].mean(1)
    tensors["intervals.samples"] = tensors["intervals.pooled"]
    weights = [member["weight"] for member in metrics["members"].values()]
    tensors["weights"] = torch.tensor([weights] * (series + 1), dtype=torch.float64)
    tensors.setdefault("series_errors", torch.full((series, 3), torch.nan))
    was_short = LONE_NETWORK not in metrics["members"] and settings["lookback"] == 1
    return record | {
        "settings": settings | {"lookback": None} if was_short else settings,  # lest it bind the next fit
        "lookback": settings["lookback"],
        "scored_horizon": metrics.get("scored_horizon", horizon),
        "season": facts["season"],
        "left_out": list(facts["left_out"]),
        "notes": [note.removesuffix(".") for note in facts["notes"]],
        "reading": record["reading"] | {"absent": "missing", "aggregate": "mean"},
        "members": list(metrics["members"]),
        "trimmed": False,
        "seen": _seen(record),
    }, tensors


def _of_dprnet(key: str) -> str:
    return f"dprnet.{key.removeprefix('network.')}" if key.startswith("network.") else key


def _seen(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Neither format holds each series' times. Format 2 describes only the last table that it was given."""
    tables = record.get("seen")
    if tables is None:
        facts, settings = record["metrics"]["data"], record["settings"]
        sizes = facts["rows"], settings["lookback"], settings["horizon"]
        split = split_rows(*sizes, settings["protocol"], record["name"])
        tables = [facts | {"training": split.train.stop, "before_test": facts["rows_before_test"]}]
    return [
        {key: table[key] for key in ("training", "before_test", "channels")}
        | {"checksum": table["checksums"][0]}
        for table in tables
    ]
