"""What a command prints: results on standard output, and everything else on standard error."""

import argparse
import contextlib
import os
import shlex
import sys
from collections.abc import Iterator

from dpr.common.messages import ARGUMENT_STYLE, printable


def note(message: object) -> None:
    """Write one line to standard error."""
    print(printable(" ".join(str(message).strip().split("\n"))), file=sys.stderr)


def emit(text: str = "", end: str = "\n") -> None:
    """Write to standard output. A reader that stops early, as `head` does, is no error."""
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits


@contextlib.contextmanager
def naming_flags(args: argparse.Namespace) -> Iterator[None]:
    """Have the library's errors and notes name this command's flags instead of Python's arguments."""
    flags = {name.removeprefix("read_") for name in vars(args)}

    def as_flag(name: str, value: object) -> str:
        flag = f"--{name.replace('_', '-')}"
        if value is None:
            return flag if name in flags else name
        if value is True:
            return flag
        words = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        return f"{flag} {shlex.quote(words or 'none')}"

    token = ARGUMENT_STYLE.set(as_flag)
    try:
        yield
    finally:
        ARGUMENT_STYLE.reset(token)
