"""The `dpr` command.

Each command is a module with a docstring, `add_arguments(parser)` and `run(args) -> int`.
Heavy imports go inside `run`, so that `dpr --help` is instant.
"""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from dpr.text import printable

COMMANDS = ("fit", "predict", "pcr", "diagnose", "galaxy", "demo", "bench", "info")


def note(message: object) -> None:
    """Write one line to standard error."""
    print(printable(" ".join(str(message).strip().split("\n"))), file=sys.stderr)


def emit(text: str = "", end: str = "\n") -> None:
    """Write to standard output. A reader that stops early, as `head` does, is no error."""
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits


class _Version(argparse.Action):
    """argparse's own would make every command look the version up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from dpr.bench.machine import describe_machine

        emit(f"dpr-kernels {describe_machine()['dpr-kernels']}")
        parser.exit()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"{self.prog}: error: {message} (see `{self.prog} --help`)")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dpr", description="Fused kernels for Dynamic Pattern Recalibration.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version, and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"dpr.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(_run=module.run)
    return parser


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which `torch.optim` loads, and which would report its objects as leaks
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours, so spare it scanning torch's objects as they load, and at exit
        gc.set_threshold(10_000)
        atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file or a pipe gets UTF-8, whatever the locale is
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    args = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"dpr {args.command}: warning: {message}")
        try:
            return args._run(args)
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            # RuntimeError is how a forced back end refuses, and how torch runs out of memory.
            note(f"dpr {args.command}: error: {str(error) or type(error).__name__}")
            return 1
        except KeyboardInterrupt:
            note(f"dpr {args.command}: interrupted")
            return 130
