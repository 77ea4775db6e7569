"""What a fit found. `PCR.report` is derived from it, and a saved PCR holds it as JSON."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from dpr.pcr.correction import Correction
from dpr.pcr.coverage import context_lengths


@dataclass(frozen=True)
class Round:
    """One candidate, at the strengths that validation would give it."""

    validation_mse: float
    alpha: float  # the mean strength
    ridge: float
    joint: bool


@dataclass(frozen=True)
class FitRecord:
    """The fields that have defaults are missing from what earlier releases saved."""

    rounds: list[Round]
    best_round: int  # counted from 1
    head_features: int
    kept_features: int
    by_position: bool  # whether the backbone knows a channel by its position
    frozen_validation_mse: float
    validation_mse: float
    by_row: bool = False  # whether the batches named each row's series
    held_out_mse: float | None = None
    mse_ratio: float | None = None  # the mean over the series of the MSE over the backbone's
    held_out_mse_ratio: float | None = None
    per_series: bool = False
    series_mse: dict[str, list[float]] = field(default_factory=dict)  # on validation, before and after

    @property
    def kept(self) -> Round:
        return self.rounds[self.best_round - 1]

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self | None:
        """Undo `dataclasses.asdict`. Earlier releases saved the report, which holds more keys."""
        if not saved:
            return None
        values = {each.name: saved[each.name] for each in dataclasses.fields(cls) if each.name in saved}
        values["rounds"] = [Round(**each) for each in saved["rounds"]]
        return cls(**values)

    def report(self, channels: tuple[str, ...], correction: Correction) -> dict[str, Any]:
        facts, series = dataclasses.asdict(self), {}
        errors, contexts = facts.pop("series_mse"), context_lengths(correction.validated)
        for name, alpha, context in zip(channels, correction.alpha.tolist(), contexts, strict=True):
            before, after = errors.get(name, (None, None))
            series[name] = {
                "alpha": alpha,
                "frozen_validation_mse": before,
                "validation_mse": after,
                "context": context,
            }
        return {
            "alpha": correction.mean_alpha,
            "ridge": self.kept.ridge,
            "joint": self.kept.joint,
            **facts,
            "parameters": correction.size,
            "series": series,
        }
