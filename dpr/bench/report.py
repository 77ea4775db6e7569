"""Measured cases as tables."""

from dpr.bench.compare import PASSES, Result, Row


def _cells(row: Row) -> str:
    cells = ""
    for name in PASSES:
        share = f"{row.ceiling_share[name]:.0%}" if row.ceiling_share else "-"
        cells += f"{row.milliseconds[name]:11.3f}{row.speed_up[name]:9.2f}x{share:>9}"
    return f"{row.contender:32}{cells}{row.saved_for_backward:9.2f}"


def _header() -> list[str]:
    return [
        " " * 32 + "".join(f"{name:>30}" for name in PASSES),
        " " * 32 + f"{'ms':>11}{'speed-up':>10}{'ceiling':>9}" * len(PASSES) + f"{'saved':>9}",
    ]


def _lines(rows: list[Row]) -> list[str]:
    """A line for each row and, on a GPU, one below it with the wall-clock times."""
    lines = []
    for row in rows:
        lines.append(_cells(row))
        if times := row.back_to_back_milliseconds:
            cells = "".join(f"{times[name]:11.3f}{'':19}" for name in PASSES)
            lines.append(f"{'  back to back':32}{cells}".rstrip())
    return lines


def sweep_lines(result: Result, first: bool) -> str:
    """The fused contenders' lines, under a header for the first case."""
    header = _header() if first else []
    title = f"{result.case}, {result.threads} {'thread' if result.threads == 1 else 'threads'}"
    return "\n".join([*header, title, *_lines([row for row in result.rows if row.fused])])


def sweep_summary(summary: dict[str, dict[str, dict[str, float]]]) -> str:
    lines = []
    for label, figures in summary.items():
        lines += ["", f"{label} over PyTorch's best, both passes:"]
        lines += [
            f"{figure['gain']:8.2f}x  {name} (n = {figure['cases']})" for name, figure in figures.items()
        ]
    return "\n".join(lines)


def table(result: Result) -> str:
    lines = [
        str(result.case),
        *_header(),
        *_lines(result.rows),
        "speed-up: over PyTorch's best here. saved: kept for backward, as a multiple of the input.",
    ]
    if ceiling := result.ceiling:
        lines.append(
            f"ceiling: share of the measured {ceiling.name}, {ceiling.rate / 1e9:.0f} G{ceiling.unit}."
        )
    return "\n".join(lines)
