"""The flags that say how to read a file, shared by every command that takes one."""

import argparse
import csv
from dataclasses import fields
from typing import Any

from dpr.tables.read_options import ABSENT, AGGREGATES, DATE_ORDERS, ReadOptions


def _percentages(text: str) -> list[float]:
    try:
        return [float(level) for level in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} should be like 80, or 80,95") from None


LEVELS: dict[str, Any] = {"metavar": "P", "type": _percentages, "action": "extend"}


def add_read_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the file", "Needed only where a message asks for one.")

    def add(flag: str, metavar: str, text: str, **more: object) -> None:
        name = flag.removeprefix("--").replace("-", "_")
        group.add_argument(flag, dest=f"read_{name}", metavar=metavar, help=text, **more)  # type: ignore[arg-type]

    several = {"type": _listed, "action": "extend"}
    add("--time", "A,B", "the columns that make up the time, or none; without a header, 1,2,...", **several)
    add("--columns", "A,B", "the columns to use (every column of numbers)", **several)
    add("--id", "A,B", "the columns that name the series of a long table, or none", **several)
    add("--missing", "X,Y", "what stands for a missing value, such as -200, or none", **several)
    add("--step", "STEP", "the time step, such as 15min, 1h, 1D, B, 1W or 3M; rows takes each row as one")
    add("--aggregate", "HOW", "how to merge the rows of one step: sum or mean", choices=AGGREGATES)
    add("--absent", "MEANING", "what a step without a row means: zero or missing", choices=ABSENT)
    add("--timezone", "ZONE", "the zone of the times, such as Europe/Paris")
    add("--date-order", "ORDER", "how to read 01/02/03: dmy, mdy or ymd", choices=DATE_ORDERS)
    add("--decimal", "MARK", "the decimal mark: . or ,")
    add("--separator", "CHAR", "what separates the fields: a character, tab or space")
    add("--encoding", "NAME", "the text encoding, such as cp1251")
    add("--sheet", "NAME", "the sheet of a workbook")
    add("--header", "LINE", "the line of column names, counted from 1; 0 if there is none", type=int)


def read_options(args: argparse.Namespace) -> ReadOptions:
    return ReadOptions(**read_keywords(args))


def read_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as the keywords of `read_table`."""
    flags = {field.name: getattr(args, f"read_{field.name}") for field in fields(ReadOptions)}
    return {name: value for name, value in flags.items() if value is not None}


def _listed(text: str) -> list[str]:
    """Split at commas. As in a CSV file, a name that holds one goes in double quotes."""
    return [] if text == "none" else [name.strip() for row in csv.reader(text.splitlines()) for name in row]
