"""What `make gpu` runs, with the most telling parts first."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.kernels.gpu import exercise
from benchmarks.kernels.gpu.runner import BENCHMARK, CHECK, WARM_UP, Part, Stage
from dpr.bench import info_check, ridge, sweep_cases
from dpr.bench.baselines import FORMS
from dpr.bench.cases import Case, gpu_headline_cases, gpu_option_cases

BASELINES = [f"compiled, {name}" for name in reversed(FORMS)]  # the slowest to compile first
_SWEEP_CASES = 5


class Machine(NamedTuple):
    capability: tuple[int, int]
    workers: int
    huge: bool  # has the memory for both tests past 2^31 elements, beside the other workers


def compiler_environment(caches: Path) -> dict[str, str]:
    """What lets one process find the code that another has compiled."""
    import triton

    return {
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        # Left alone, Inductor switches to torch's ptxas in mid-process, which changes Triton's cache keys.
        "TRITON_PTXAS_PATH": triton.knobs.nvidia.ptxas.path,
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the other cores are busy with other processes
    }


def python(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


def _script(name: str, *arguments: str) -> list[str]:
    return python(f"{__package__}.{name}", *arguments)


def _precompile(contenders: Sequence[str], cases: Sequence[Any]) -> list[Part]:
    return [
        Part(f"{name} for {case}", WARM_UP, 300, _script("precompile", name, json.dumps(asdict(case))))
        for name in contenders
        for case in cases
    ]


def _options(case: Case) -> tuple[str, ...]:
    """The options of `dpr bench` that give this case, less its shape."""
    options = ["--autocast", case.autocast] if case.autocast else ["--dtype", case.dtype]
    if case.top_k:
        options += ["--top-k", str(case.top_k)]
    return *options, *(f"--{flag}" for flag in ("masked", "step") if getattr(case, flag))


def _bench(backends: Sequence[str], *options: str, shapes: Sequence[str] = ()) -> Part:
    chosen = [*(f"--backend={name}" for name in backends), *(f"--shape={shape}" for shape in shapes)]
    command = python("dpr", "bench", "--json-lines", *options, *chosen)
    return Part(" ".join(["bench", *options]), BENCHMARK, 240, command)


def _bench_cases(backends: Sequence[str], cases: Sequence[Case]) -> list[Part]:
    """Cases that differ only in shape share a process."""
    shapes: dict[tuple[str, ...], list[str]] = {}
    for case in cases:
        shapes.setdefault(_options(case), []).append(f"{case.sequences}x{case.length}x{case.channels}")
    return [_bench(backends, *options, shapes=shapes[options]) for options in shapes]


def _contract(backend: str, machine: Machine) -> Part:
    suites = ("tests/contract", "tests/ridge", "tests/triton_backend/test_calls.py")
    options = ["-q", "--tb=short", "-n", str(machine.workers), *(["--huge"] if machine.huge else [])]
    command = python(
        "pytest", *suites, *options, "-k", "cuda and not triton" if backend == "cuda" else backend
    )
    # With CI set, a back end that is unavailable fails instead of skipping.
    return Part(f"contract {backend}", CHECK, 480, command, {"CI": "true"})


def _sanitizers(backend: str) -> Iterator[Part]:
    # With the caching allocator, an overrun would land unnoticed in a neighbouring tensor.
    exact_allocations = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # Libraries probe the driver with calls that may fail, and every launch is checked anyway.
    for tool, options in (("memcheck", ["--report-api-errors", "no"]), ("racecheck", [])):
        sanitizer = ["compute-sanitizer", "--tool", tool, *options, "--error-exitcode", "1"]
        yield Part(
            f"{tool} {backend}", CHECK, 240, [*sanitizer, *_script("exercise", backend)], exact_allocations
        )


def stages(machine: Machine, has_failed: Callable[[str], bool]) -> Iterator[Stage]:
    """Each stage is made once the last has run, so a back end that fails its check is not timed."""
    is_modern = machine.capability >= (8, 0)
    backends, half = (["triton", "cuda"], "bfloat16") if is_modern else (["cuda"], "float16")
    triton = ["triton"] if is_modern else []
    architecture = {"TORCH_CUDA_ARCH_LIST": "{}.{}".format(*machine.capability)}
    build = Part("build", CHECK, 300, python("csrc.build", "cuda"), architecture)

    headline = gpu_headline_cases(half)
    any_batch = list(
        dict.fromkeys(replace(case, sequences=2) for case in headline)
    )  # shares Triton's kernels
    for_headline = [build, *_precompile(BASELINES, headline), *_precompile(triton, any_batch)]
    checks = [Part(f"check {name}", CHECK, 120, python("dpr", "info", "--check", name)) for name in backends]
    yield Stage([*for_headline, *_precompile(triton, info_check.CASES)], checks, side_by_side=True)

    if has_failed("build"):  # any module that is there was built from other sources
        backends.remove("cuda")
    sound = [name for name in backends if not has_failed(f"check {name}")]
    if sound:
        shares = Part("kernel shares", BENCHMARK, 120, _script("shares", *sound))
        yield Stage(for_headline, [*_bench_cases(sound, headline), shares])

    for_sanitizers = [
        Part(f"{name} for exercising {case}", WARM_UP, 300, _script("exercise", name, f"--only={i}"))
        for name in triton
        for i, case in enumerate(exercise.cases(name, half))
    ]
    sanitizers = [part for name in backends for part in _sanitizers(name)]
    yield Stage([build, *for_sanitizers], sanitizers, side_by_side=True)
    yield Stage([build], [_contract(name, machine) for name in reversed(backends)])
    if not sound:
        return

    option_cases = gpu_option_cases(half)
    ridge_cases = [ridge.RidgeCase(*shape) for shape in ridge.SHAPES]
    swept = [*sweep_cases.dpr_cases(0, _SWEEP_CASES, half), *sweep_cases.ridge_cases(0, _SWEEP_CASES)]
    compilations = [
        build,
        *_precompile([*BASELINES, *triton], option_cases),
        *_precompile(["compiled, elimination", *triton], ridge_cases),
        *_precompile(triton, swept),
    ]
    # The sweeps are against eager PyTorch alone: compiling their baselines would take all the time.
    sweep = f"--sweep={_SWEEP_CASES}", "--no-compile"
    parts = [
        *(Part(f"training {name}", CHECK, 120, _script("training", name)) for name in sound),
        *_bench_cases(sound, option_cases),
        _bench(sound, "--op=ridge", "--all"),
        _bench(sound, *sweep),
        _bench(sound, *sweep, "--op=ridge"),
    ]
    yield Stage(compilations, parts)
