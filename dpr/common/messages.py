"""The words of errors and notes: arguments, counts, and users' own text made safe to show."""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar

# Where a cell starts, or would in a spreadsheet that splits at semicolons. A plain number is no formula.
_FORMULA = re.compile(r"(^|;|\n)(?![-+][\d.]+$)(?=[\s\"]*[-+=@\uff0b\uff0d\uff1d\uff20])")
# What could steer a terminal, or cannot be encoded. Tabs and line breaks are ordinary in a quoted cell.
_CONTROL = re.compile(r"(?!\t|\r?\n)[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def _keyword(name: str, value: object) -> str:
    return name if value is None else f"{name}={value!r}"


# The command line puts its flags here. Rewriting finished messages would also rewrite users' text in them.
ARGUMENT_STYLE: ContextVar[Callable[[str, object], str]] = ContextVar("argument_style", default=_keyword)


def argument(name: str, value: object = None) -> str:
    """An argument as the caller would type it, alone or with a value to give: `header`, or `header=0`."""
    return ARGUMENT_STYLE.get()(name, value)


def printable(text: object) -> str:
    """Spell out control characters, so that a column or file name cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def listed(names: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(repr(str(name)[:60]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: float, noun: str) -> str:
    return f"{count:,.12g} {noun}{'' if count == 1 else 's'}"


def as_cell(text: object) -> str:
    """`text` as it came, with control codes spelled out, and an apostrophe before a spreadsheet's formula."""
    return _FORMULA.sub(r"\1'", _CONTROL.sub(lambda found: printable(found[0]), str(text)))
