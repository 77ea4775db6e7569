"""What a command prints: results on standard output, and everything else on standard error."""

import os
import sys

from dpr.text import printable


def note(message: object) -> None:
    """Write one line to standard error."""
    print(printable(" ".join(str(message).strip().split("\n"))), file=sys.stderr)


def emit(text: str = "", end: str = "\n") -> None:
    """Write to standard output. A reader that stops early, as `head` does, is no error."""
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
