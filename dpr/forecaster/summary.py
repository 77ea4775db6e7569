"""A run's metrics, in words. Every line is safe to show in a terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dpr.common.messages import counted, listed, printable

BASELINES = {"last_value": "last value", "seasonal_naive": "seasonal naive", "ridge": "ridge regression"}


def what_was_read(facts: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    step = f"step {facts['step']}" if facts["step"] else "one step a row"
    first = (
        f"Read {counted(facts['rows'], 'row')} ({step}) and {counted(len(names), 'channel')}: {listed(names)}"
    )
    return [printable(line) for line in (first, *facts["notes"])]


def results(metrics: Mapping[str, Any]) -> list[str]:
    lines = [
        *_model(metrics),
        "",
        *_errors(metrics),
        "",
        *_correction(metrics),
        *(_losses(metrics) + _mixture(metrics) if "members" in metrics else _verdict(metrics)),
        *_intervals(metrics["intervals"]),
    ]
    if (shifted := metrics.get("level_shifts")) and "members" not in metrics:
        lines.append(f"Columns {level_shift(metrics['lookback'])}: {listed(shifted)}.")
    return [printable(line) for line in lines]


def too_few_errors(highest_level: float) -> str:
    return (
        f"the validation rows are too few to check a level above {math.floor(highest_level)}%, "
        "so such an interval is a rough guess"
    )


def level_shift(lookback: int) -> str:
    return f"whose level shifted in the last {lookback:,} rows, so their forecast may go back to the old one"


def coverage(percentages: Mapping[str, float]) -> str:
    held = ", ".join(f"{level}% held {share:.1f}%" for level, share in percentages.items())
    return f"Intervals on the test rows: {held}"


def _model(metrics: Mapping[str, Any]) -> list[str]:
    task, epochs = counted(metrics["horizon"], "row"), len(metrics["epochs"])
    network = f"{metrics['parameters']:,} parameters; kept epoch {metrics['best_epoch']} of {epochs}"
    task = f"{metrics['lookback']:,} -> {task}, {network}" if epochs else f"{task} ahead"
    lines = [f"{metrics['model']}, {task}, {metrics['seconds']:.0f} s"]
    if pcr := metrics.get("pcr"):
        lines.append(
            f"PCR with {pcr['routing']} routing, {pcr['parameters']:,} more parameters; "
            f"alpha {pcr['alpha']:.2f}, from round {pcr['best_round']} of {len(pcr['rounds'])}, "
            f"{pcr['seconds']:.0f} s"
        )
    if metrics["backend"]:
        modulation = metrics["mean_modulation"]
        lines.append(f"DPR ran on back end {metrics['backend']}; mean |gamma*m| is {modulation:.3g}")
    return lines


def _errors(metrics: Mapping[str, Any]) -> list[str]:
    season = metrics["data"]["season"]
    labels = BASELINES | {"seasonal_naive": f"seasonal naive ({season or 'no season'})"}
    rivals = metrics["baselines"] | metrics.get("members", {})
    order = [n for n in ("dprnet", "ets", "theta", *labels) if n in rivals and n != metrics["model"]]
    rows = [(metrics["model"], metrics["test"]), *((labels.get(n, n), rivals[n]) for n in order)]
    if "frozen" in metrics:
        rows.insert(1, ("without PCR", metrics["frozen"]))
    width = max(len(label) for label, _ in rows)
    values = f" and {counted(metrics['test_values'], 'value')}" if "test_values" in metrics else ""
    return [
        f"Test error over {counted(metrics['test']['windows'], 'window')}{values}, in standardised units:",
        *(f"  {label:<{width}}  {_scores(scores)}" for label, scores in rows),
    ]


def _scores(scores: Mapping[str, float]) -> str:
    weight = f"weight {scores['weight']:.2f}" if "weight" in scores else ""
    return f"MSE {_error(scores['mse']):<9}  MAE {_error(scores['mae']):<9}  {weight}".rstrip()


def _mixture(metrics: Mapping[str, Any]) -> list[str]:
    alone = "Each series is forecast from its own past: columns do not inform each other."
    lines = [alone] if metrics["data"]["channels"] > 1 else []
    if metrics["model"] == "auto" and "dprnet" not in metrics["members"]:
        lines.append("The table is too short to train dprnet or the ridge regression, so they sit out.")
    if (steps := metrics["scored_horizon"]) < metrics["horizon"]:
        lines.append(f"The table is long enough to score only {counted(steps, 'row')} ahead.")
    return lines


def _correction(metrics: Mapping[str, Any]) -> list[str]:
    if "frozen" not in metrics:
        return []
    frozen, corrected = metrics["frozen"]["mse"], metrics["test"]["mse"]
    pcr = metrics["pcr"]
    joint = ["The model itself was trained further, together with the experts."] if pcr["joint"] else []
    if not (pcr["alpha"] or joint):
        return ["PCR changes nothing: no correction helped on the validation rows."]
    if corrected == frozen:
        return [*joint, "With PCR the test MSE is the same."]
    if corrected < frozen:
        return [*joint, f"With PCR the test MSE is {_lower(corrected, frozen)}."]
    return [*joint, f"PCR does harm here: without it the test MSE is {_lower(frozen, corrected)}."]


def _losses(metrics: Mapping[str, Any]) -> list[str]:
    test, baselines = metrics["test"], metrics["baselines"]
    losses = []
    for name, label in BASELINES.items():
        lost = [metric for metric, winners in metrics["beaten_by"].items() if name in winners]
        if gaps := [f"whose {m.upper()} is {_lower(baselines[name][m], test[m])}" for m in lost]:
            losses.append(f"The model loses to {label}, {' and '.join(gaps)}.")
    return losses


def _verdict(metrics: Mapping[str, Any]) -> list[str]:
    if losses := _losses(metrics):
        return losses
    test, best = metrics["test"], min(scores["mse"] for scores in metrics["baselines"].values())
    if test["mse"] == best:
        return ["The model ties with the best baseline."]
    return [
        f"The model beats all three baselines: its MSE is {_lower(test['mse'], best)} than the best one's."
    ]


def _intervals(intervals: Mapping[str, Any]) -> list[str]:
    if not (percentages := intervals["coverage"]):
        return []
    lines = [f"{coverage(percentages)}."]
    narrow = [f"{p}%" for p, share in percentages.items() if 100 - share > 1.5 * (100 - float(p)) + 2]
    if narrow:
        lines.append(
            f"At {', '.join(narrow)} they were too narrow: "
            "the test rows' errors were larger than the validation rows suggested."
        )
    if max(map(float, percentages)) > (highest := intervals["highest_level"]):
        lines.append(f"Note that {too_few_errors(highest)}.")
    return lines


def _lower(smaller: float, larger: float) -> str:
    gain = 100 * (1 - smaller / larger)
    return f"{gain:.1f}% lower" if gain >= 0.05 else "under 0.1% lower"


def _error(value: float) -> str:
    return f"{value:.4f}" if 0.01 <= value < 1000 else f"{value:.3g}"
