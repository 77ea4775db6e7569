"""Time fused_dpr or sparse_ridge_solve against eager and compiled PyTorch.

Every contender's answer is checked first, and they take turns. torch.compile needs about a minute for each
new shape; --no-compile leaves it out.
"""

import argparse
import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from dpr.cli.terminal import emit, note

# Past these, PyTorch's forms and the fp64 check run out of memory or compile for hours.
_MAX_ELEMENTS, _MAX_CHANNELS, _MAX_TAPS, _MAX_COUNT = 1 << 28, 16384, 256, 1024
_DPR_OPTIONS = (
    "kernels",
    "patterns",
    "causal",
    "transposed",
    "frozen",
    "autocast",
    "masked",
    "top_k",
    "step",
)
_SWEEP_CASES = 24
# The kernels follow ATen's choice of instruction set.
_ONLY_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


def _sizes(text: str) -> tuple[int, ...]:
    pieces = re.split(r"\s*[x,]\s*", text.strip())
    if not all(piece.isdecimal() and int(piece) > 0 for piece in pieces):
        raise argparse.ArgumentTypeError(f"{text!r} should be positive whole numbers, joined by x or commas")
    return tuple(map(int, pieces))


def _limit(text: str, what: str, size: int, most: int) -> None:
    if size > most:
        raise argparse.ArgumentTypeError(f"{text!r} is past the limit of {most:,} {what}".rstrip())


def _shape(text: str) -> tuple[int, ...]:
    shape = _sizes(text)
    if len(shape) != 3:
        raise argparse.ArgumentTypeError(f"{text!r} should be three sizes, as in 224x12x256")
    _limit(text, "elements", math.prod(shape), _MAX_ELEMENTS)
    _limit(text, "channels", shape[2], _MAX_CHANNELS)
    return shape


def _kernels(text: str) -> tuple[int, ...]:
    _limit(text, "taps in all", sum(_sizes(text)), _MAX_TAPS)
    return _sizes(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} should be a positive whole number")
    _limit(text, "", int(text), _MAX_COUNT)
    return int(text)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", choices=["dpr", "ridge"], default="dpr", help="default dpr")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--shape", type=_shape, action="append", metavar="NxLxD", help="may be repeated; NxExK for ridge"
    )
    which.add_argument("--all", action="store_true", help="every standard case, not just the headline one")
    which.add_argument(
        "--sweep", type=_count, nargs="?", const=_SWEEP_CASES, metavar="N", help="N drawn cases (%(const)s)"
    )
    parser.add_argument("--seed", type=int, help="of the sweep (default 0)")
    parser.add_argument("--kernels", type=_kernels, metavar="K1,K2", help="convolution widths (default 3,7)")
    parser.add_argument("--patterns", type=_count, metavar="K", help="default 8")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16", "float64"], help="of the input")
    parser.add_argument("--causal", action="store_true", default=None)
    parser.add_argument("--transposed", action="store_true", default=None, help="x is a view of [N, D, L]")
    parser.add_argument("--frozen", action="store_true", default=None, help="only x wants a gradient")
    parser.add_argument("--autocast", choices=["bfloat16", "float16"], help="an fp32 x under this autocast")
    parser.add_argument("--masked", action="store_true", default=None, help="sequences end in padding")
    parser.add_argument("--top-k", type=_count, metavar="K", help="route each token to its K best patterns")
    parser.add_argument("--step", action="store_true", default=None, help="causal, continuing from a state")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU where there is one")
    parser.add_argument("--backend", action="append", help="the op's; may be repeated (default auto)")
    parser.add_argument("--threads", type=_count, help="default: torch's")
    parser.add_argument("--avx2", action="store_true", help="keep every contender from AVX-512")
    parser.add_argument("--no-compile", action="store_true", help="compare with eager PyTorch alone")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON in place of tables")
    output.add_argument("--json-lines", action="store_true", help="print a line of JSON as each case ends")


def _dpr(args: argparse.Namespace, device: Any) -> tuple[list[Any], Callable[..., Any]]:
    from dpr.bench.cases import Case, standard_cases
    from dpr.bench.compare import measure, measure_ceiling

    if args.dtype == "float64":
        raise ValueError("--dtype float64 is for --op ridge: fused_dpr has no fp64 kernel")
    if args.shape:
        cases = [Case(*shape) for shape in args.shape]
    else:
        cases = standard_cases(device) if args.all else standard_cases(device)[:1]
    return cases, functools.partial(measure, ceiling=measure_ceiling(device))


def _ridge(args: argparse.Namespace, device: Any) -> tuple[list[Any], Callable[..., Any]]:
    from dpr.bench.ridge import SHAPES, cases, measure

    for name in _DPR_OPTIONS:
        if getattr(args, name) is not None:
            raise ValueError(f"{_flag(name)} is for --op dpr")
    if args.dtype not in (None, "float32", "float64"):
        raise ValueError(f"--dtype is {args.dtype}, but should be float32 or float64 with --op ridge")
    standard = SHAPES if args.all else SHAPES[:1]
    return cases(args.shape or standard), measure


def _chosen(args: argparse.Namespace, device: Any, changes: dict[str, Any], **options: Any) -> Iterator[Any]:
    cases, measure = (_ridge if args.op == "ridge" else _dpr)(args, device)
    for case in dict.fromkeys(dataclasses.replace(case, **changes) for case in cases):
        note(f"{'Checking' if args.no_compile else 'Compiling, checking'} and timing {case} ...")
        yield measure(case, device, **options)


def _device(args: argparse.Namespace) -> Any:
    if args.avx2:
        os.environ.update(_ONLY_AVX2)  # read once, so before torch loads
    import torch

    from dpr.bench.cases import default_device

    if args.avx2 and (found := torch.backends.cpu.get_cpu_capability()) != "AVX2":
        raise ValueError(f"--avx2 was given, but torch uses {found}")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given, but torch sees no GPU")
    if args.threads:
        torch.set_num_threads(args.threads)
    return torch.device(args.device) if args.device else default_device()


def _changes(args: argparse.Namespace) -> dict[str, Any]:
    """The fields that the options set in every case."""
    given = {name: getattr(args, name) for name in ("dtype", *_DPR_OPTIONS)}
    changes = {name: value for name, value in given.items() if value is not None}
    if args.sweep and changes:
        raise ValueError(
            f"{_flag(next(iter(changes)))} cannot be given with --sweep, which draws it for each case"
        )
    if args.autocast and changes.setdefault("dtype", "float32") != "float32":
        raise ValueError(
            f"--autocast is for an fp32 input; one of --dtype {args.dtype} runs under its own autocast"
        )
    if args.dtype and args.op == "dpr":
        changes.setdefault("autocast", None)
    return changes


def run(args: argparse.Namespace) -> int:
    changes = _changes(args)
    if args.seed is not None and not args.sweep:
        raise ValueError("--seed is for --sweep")
    device = _device(args)
    from dpr.bench import report, sweep
    from dpr.bench.machine import describe_machine

    options: dict[str, Any] = {"names": args.backend or ["auto"], "compiled": not args.no_compile}
    if args.sweep:
        measured = sweep.sweep(args.op, args.seed or 0, args.sweep, device, **options)
    else:
        measured = _chosen(args, device, changes, **options)

    results = []
    for result in measured:
        results.append(result)
        if args.json_lines:
            emit(json.dumps(dataclasses.asdict(result)))
        elif args.json:
            if args.sweep:
                note(f"{len(results)} of {args.sweep}: {result.case}")
        elif args.sweep:
            emit(report.sweep_lines(result, first=len(results) == 1))
        else:
            emit(report.table(result), end="\n\n")

    found: dict[str, Any] = {"machine": describe_machine()}
    if args.sweep:
        found |= {"seed": args.seed or 0, "summary": sweep.summarise(results)}
    if args.json_lines:
        emit(json.dumps(found))
    elif args.json:
        emit(json.dumps(found | {"results": [dataclasses.asdict(result) for result in results]}, indent=1))
    elif args.sweep:
        emit(report.sweep_summary(found["summary"]))
    return 0
