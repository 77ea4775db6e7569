"""A run's metrics, in words. Every line is safe to show in a terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dpr.common.messages import counted, listed, printable
from dpr.forecaster.dataset import LONE_NETWORK
from dpr.forecaster.pretrained import WITHOUT_PCR

_LABELS = {
    "last_value": "last value",
    "seasonal_median": "seasonal median",
    "recent_median": "recent median",
    "ridge": "ridge regression",
    WITHOUT_PCR: "pretrained, without PCR",
}


def what_was_read(facts: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    step = f"step {facts['step']}" if facts["step"] else "one step a row"
    rows, channels = counted(facts["rows"], "row"), counted(len(names), "channel")
    first = f"Read {rows} ({step}) and {channels}: {listed(names)}"
    return [printable(line) for line in (first, *facts["notes"])]


def results(metrics: Mapping[str, Any]) -> list[str]:
    lines = [
        *_own_units(metrics),
        *_errors(metrics),
        "",
        *_correction(metrics),
        *_pretrained(metrics),
        *_verdict(metrics),
        *_intervals(metrics["intervals"]),
        *_caveats(metrics),
        "",
        *_model(metrics),
    ]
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


def _own_units(metrics: Mapping[str, Any]) -> list[str]:
    """A run that has only constant series, or an older one, has no such scores."""
    scores = metrics.get("own_units", {})
    if not scores.get("model"):
        return []
    rows = [
        (metrics["model"] if name == "model" else _label(name, metrics), _planner_scores(errors))
        for name, errors in scores.items()
        if name not in ("last_value", metrics["model"])
    ]
    return ["Test error in the table's own units:", *_aligned(rows), ""]


def _planner_scores(errors: Mapping[str, Any]) -> str:
    mae, wape = errors["mae"], "n/a" if errors["wape"] is None else f"{errors['wape']:.1f}%"
    digits = ",.0f" if 1000 <= mae < 1e15 else ".4g"
    return f"MAE {mae:<9{digits}}  WAPE {wape:<7}  bias {errors['bias']:+{digits}}"


def _errors(metrics: Mapping[str, Any]) -> list[str]:
    members = metrics["members"] if len(metrics["members"]) > 1 else {}
    rivals = members | {name: errors for name, errors in metrics["baselines"].items() if name not in members}
    rows = [(metrics["model"], _scores(metrics["test"]))]
    if "frozen" in metrics:
        rows.append(("without PCR", _scores(metrics["frozen"])))
    rows += [
        (_label(name, metrics), _scores(each)) for name, each in rivals.items() if name != metrics["model"]
    ]
    scored = counted(metrics["test"]["windows"], "window")
    if "test_values" in metrics and "pretrained" not in metrics:  # its sample need not cover every value
        scored += f" and {counted(metrics['test_values'], 'value')}"
    return [f"Test error over {scored}, in standardised units:", *_aligned(rows)]


def _label(name: str, metrics: Mapping[str, Any]) -> str:
    if name == "seasonal_naive":
        return f"seasonal naive ({metrics['data']['season'] or 'no season'})"
    if name == "weekly_naive":
        return f"seasonal naive ({metrics['data']['week'] or 'no week'})"
    return _LABELS.get(name, name)


def _aligned(rows: Sequence[tuple[str, str]]) -> list[str]:
    width = max(len(label) for label, _ in rows)
    return [f"  {label:<{width}}  {scores}" for label, scores in rows]


def _scores(scores: Mapping[str, float]) -> str:
    weight = f"weight {scores['weight']:.2f}" if "weight" in scores else ""
    return f"MSE {_error(scores['mse']):<9}  MAE {_error(scores['mae']):<9}  {weight}".rstrip()


def _caveats(metrics: Mapping[str, Any]) -> list[str]:
    lines = []
    if LONE_NETWORK in metrics["members"]:
        if shifted := metrics.get("level_shifts"):
            lines.append(f"Columns {level_shift(metrics['lookback'])}: {listed(shifted)}.")
    elif metrics["data"]["channels"] > 1:
        lines.append("Each series is forecast from its own past: columns do not inform each other.")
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


def _pretrained(metrics: Mapping[str, Any]) -> list[str]:
    if not (facts := metrics.get("pretrained")):
        return []
    start = f"The pretrained member is {facts['name']}"
    if (corrected := facts["corrected_series"]) is None:
        return [f"{start}, without PCR: there were too few windows to validate one, or too long a horizon."]
    if not corrected:
        return [f"{start}. It is the same with PCR, as no correction helped on the validation rows."]
    ours, plain = metrics["members"]["pretrained"]["mae"], metrics["baselines"][WITHOUT_PCR]["mae"]
    change = f"with it, the test MAE is {_lower(ours, plain)}"
    if ours > plain:
        change = f"without it, the test MAE is {_lower(plain, ours)}"
    return [f"{start}. PCR corrects it for {len(corrected):,} of the series; {change}."]


def _verdict(metrics: Mapping[str, Any]) -> list[str]:
    test, baselines, losses = metrics["test"], metrics["baselines"], []
    for name, errors in baselines.items():
        lost = [metric for metric, winners in metrics["beaten_by"].items() if name in winners]
        if gaps := [f"whose {m.upper()} is {_lower(errors[m], test[m])}" for m in lost]:
            losses.append(f"The model loses to {_label(name, metrics)}, {' and '.join(gaps)}.")
    if losses:
        return losses
    best = min(errors["mse"] for errors in baselines.values())
    if test["mse"] == best:
        return ["The model ties with the best baseline."]
    return [f"The model beats every baseline: its MSE is {_lower(test['mse'], best)} than the best one's."]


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
