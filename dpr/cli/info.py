"""Print versions, the back ends, and why any is unavailable."""

import argparse

from dpr.cli.terminal import emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        nargs="*",
        choices=["reference", "cpu", "triton", "cuda"],
        metavar="BACKEND",
        help="test each available back end against fp64, or only those named, which must be available",
    )


def run(args: argparse.Namespace) -> int:
    from dpr.bench.info_check import check_backend
    from dpr.bench.machine import describe_machine
    from dpr_kernels import backends, fast_path_status

    for name, value in describe_machine().items():
        emit(f"{name:13}{value}")
    emit("\nback ends")
    for name, status in backends().items():
        emit(f"{name:13}{'available' if status else 'unavailable'}: {status.detail}")
    fast_path = fast_path_status()
    emit(f"\nfast path    {'on' if fast_path else 'off'}: {fast_path.detail}")
    if args.check is None:
        return 0

    emit("\noutput and every gradient, against the fp64 reference")
    names = args.check or [name for name, status in backends().items() if status or status.broken]
    passed = True
    for name in names:
        status = backends()[name]
        for ok, line in check_backend(name) if status else [(False, f"FAILED: {status.detail}")]:
            emit(f"{name:13}{line}")
            passed &= ok
    return 0 if passed else 1
