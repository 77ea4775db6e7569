"""What a user can say about a table where its contents do not, and the checks that readers share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real

from dpr.common.checks import check_choice, check_counts
from dpr.common.messages import argument, listed

DATE_ORDERS = ("dmy", "mdy", "ymd")
ABSENT = ("zero", "missing")
AGGREGATES = ("sum", "mean")
MAX_CELLS = 250_000_000  # 2 GB in float64, and 16 times the Traffic benchmark
_SEPARATORS: dict[str | None, str] = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """Each field is found from the data where it is None. `ReadOptions(**asdict(options))` survives JSON.

    The first four take one value or several. Columns without a header are named "1", "2" and so on.
    """

    time: tuple[str, ...] | None = None  # the columns that make up the time; () if there are none
    columns: tuple[str, ...] | None = None  # the columns to forecast
    id: tuple[str, ...] | None = None  # the columns that name a long table's series; () for a wide table
    missing: tuple[str, ...] | None = None  # what stands for a missing value; () if every number is real
    step: str | None = None  # such as "15min", "1D", "B" or "3M"; "rows" takes each row as one step
    timezone: str | None = None
    date_order: str | None = None  # settles dates that can be read in more than one way
    decimal: str | None = None  # settles numbers that can
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: int | None = None  # the line of column names, counted from 1; 0 if there is none
    absent: str | None = None  # what a step without a row means
    aggregate: str | None = None  # how the rows of one step are merged

    def __post_init__(self) -> None:
        for name in ("time", "columns", "id", "missing"):
            if (value := getattr(self, name)) is not None:
                several = [value] if isinstance(value, str | Real) else value
                object.__setattr__(self, name, tuple(dict.fromkeys(map(str, several))))
        for name in ("step", "timezone", "sheet"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(value))
        object.__setattr__(self, "separator", _SEPARATORS.get(self.separator, self.separator))
        check_choice((None, *DATE_ORDERS), date_order=self.date_order)
        check_choice((None, ".", ","), decimal=self.decimal)
        check_choice((None, *ABSENT), absent=self.absent)
        check_choice((None, *AGGREGATES), aggregate=self.aggregate)
        check_counts(0, header=0 if self.header is None else self.header)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ValueError(
                f"{argument('separator')} is {self.separator!r}, but should be one character, such as ';'"
            )


def check_cells(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise ValueError(f"{rows:,} rows of {columns:,} columns are past the limit of {MAX_CELLS:,} cells")


def require_columns(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    known = set(columns)
    if absent := [name for name in names if name not in known]:
        raise ValueError(f"the data has no column {listed(absent)}; it has {listed(columns)}")
    return list(names)


@contextmanager
def parse_errors(path: object, kind: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each parser and decompressor has errors of its own
        raise ValueError(f"{path} is not a valid {kind}: {str(error).strip()[:200]}") from error
