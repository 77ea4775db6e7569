"""Years such as 2011-12, which would pass for months. Each is numbered by the year that it starts in."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

_SPAN = re.compile(r"(?P<start>\d{4})(?P<mark>[-/\u2013])(?P<end>\d\d|\d{4})")


class FiscalYears(NamedTuple):
    mark: str
    digits: int  # of the second year

    def read(self, text: pd.Series) -> pd.Index:
        """Missing where a text is no fiscal year."""
        starts = {cell: int(cell[:4]) for cell in text.dropna().unique() if _span(cell)}
        return pd.Index(text.astype(object).map(starts), float)

    def written(self, years: pd.Index) -> pd.Index:
        return years.map(lambda year: f"{year:.0f}{self.mark}" + f"{year + 1:.0f}"[-self.digits :])


def find_fiscal_years(cells: Sequence[str]) -> FiscalYears | None:
    """Their spelling, if several of some distinct cells, and most, are fiscal years."""
    spans = [span for span in map(_span, cells) if span]
    if len(spans) <= max(1, len(cells) / 2):
        return None
    return FiscalYears(spans[-1]["mark"], len(spans[-1]["end"]))


def _span(cell: str) -> re.Match[str] | None:
    span = _SPAN.fullmatch(cell)
    return span if span and str(int(span["start"]) + 1).endswith(span["end"]) else None
