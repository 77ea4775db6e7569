"""Print versions, the back ends, and why any is unavailable."""

import argparse

from dpr.cli.terminal import emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="test each available back end against fp64")


def run(args: argparse.Namespace) -> int:
    from dpr.bench.info_check import check_backend
    from dpr.bench.machine import describe_machine
    from dpr_kernels import backends

    for name, value in describe_machine().items():
        emit(f"{name:13}{value}")
    emit("\nback ends")
    for name, status in backends().items():
        emit(f"{name:13}{'available' if status else 'unavailable'}: {status.detail}")
    if not args.check:
        return 0

    emit("\noutput and every gradient, against the fp64 reference")
    passed = True
    for name in (name for name, status in backends().items() if status):
        for ok, line in check_backend(name):
            emit(f"{name:13}{line}")
            passed &= ok
    return 0 if passed else 1
