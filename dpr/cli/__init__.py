"""The `dpr` command.

Each command is a module with a docstring, `add_arguments(parser)` and `run(args) -> int`.
Heavy imports go inside `run`, so that `dpr --help` is instant.
"""

import argparse
import atexit
import gc
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from dpr.cli import bench, demo, diagnose, fit, galaxy, info, pcr, predict
from dpr.cli.terminal import emit, naming_flags, note

_MODULES = (fit, predict, pcr, diagnose, galaxy, demo, bench, info)
COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}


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
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
    return parser


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which `torch.optim` loads, and which would report its objects as leaks
        gc.freeze()


def _tune_process() -> None:
    """What a command may do to its own process, and a library may not."""
    gc.set_threshold(10_000)  # spare it scanning torch's objects as they load, and at exit
    atexit.register(_skip_last_collection)
    # glibc would return each batch's activations to the system, and fault them in again. It keeps twice
    # the largest block that was ever freed, counting blocks of up to 32 MiB (see mallopt).
    bytes(31 << 20)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        _tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file or a pipe gets UTF-8, whatever the locale is
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    args = _parser().parse_args(argv)
    with warnings.catch_warnings(), naming_flags(args):
        warnings.showwarning = lambda message, *_, **__: note(f"dpr {args.command}: warning: {message}")
        try:
            return COMMANDS[args.command].run(args)
        except (ValueError, OSError, RuntimeError, MemoryError, ImportError) as error:
            # RuntimeError is how a forced back end refuses, and how torch runs out of memory.
            note(f"dpr {args.command}: error: {str(error) or type(error).__name__}")
            return 1
        except KeyboardInterrupt:
            note(f"dpr {args.command}: interrupted")
            return 130
