"""What reading did to a table, as values that a program can sort and a person can read."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class TableWarning(UserWarning):
    """Reading a table changed its data."""


class Kind(StrEnum):
    LAYOUT = "layout"  # how the table was understood
    LEFT_OUT = "left out"  # what is not data, such as a title, a column of text or an empty row
    SORTED = "sorted"
    INSERTED = "inserted"  # rows for the steps that had none
    REPLACED = "replaced"  # values, such as -9999
    DROPPED = "dropped"  # rows that held values
    MERGED = "merged"  # rows of one step
    MOVED = "moved"  # rows, in time


@dataclass(frozen=True)
class Note:
    kind: Kind
    fact: str  # a sentence without its full stop, the same in Python and on the command line
    advice: str = ""  # a clause that names a keyword or a flag

    @property
    def changed(self) -> bool:
        """Whether the data now says something that the table did not."""
        return self.kind in (Kind.REPLACED, Kind.DROPPED, Kind.MERGED, Kind.MOVED)

    def __str__(self) -> str:
        return f"{self.fact}; {self.advice}." if self.advice else f"{self.fact}."


Notes = tuple[Note, ...]


def warn_of_changes(notes: Iterable[Note], stacklevel: int = 2) -> None:
    """`stacklevel` is what the calling function would give to `warnings.warn`."""
    for note in notes:
        if note.changed:
            warnings.warn(str(note), TableWarning, stacklevel=stacklevel + 1)
