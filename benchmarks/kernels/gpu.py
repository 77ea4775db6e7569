"""`make gpu`: builds in place, proves both GPU back ends, times them, and writes one results file.

Each part is a process of its own, so one that fails, hangs or corrupts its CUDA context stops no other.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
BACKENDS = ("triton", "cuda")
TOTAL_SECONDS = 570
_KEPT_CHARACTERS = 6000
_HUGE_TESTS_BYTES = 64 << 30  # both tests past 2^31 elements at once, beside the other workers


class Part(NamedTuple):
    name: str
    share: float  # of the time that is left when it starts, against the later parts' shares
    command: list[str]
    environment: dict[str, str] | None = None


def python(*arguments: str) -> list[str]:
    return [sys.executable, "-m", *arguments]


def gpu_parts(capability: str, huge: bool = False) -> list[Part]:
    """Correctness comes before speed."""
    workers = str(min(os.cpu_count() or 1, 12))  # Triton compiles a kernel for each test's sizes
    suites = ("tests/contract", "tests/ridge", "tests/triton_backend/test_calls.py")
    contract = python("pytest", *suites, "-q", "--tb=short", "-n", workers, *["--huge"] * huge, "-k")
    # With the caching allocator, an overrun would land unnoticed in a neighbouring tensor.
    exact_allocations = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    parts = [
        Part("build", 12, python("csrc.build", "cuda"), {"TORCH_CUDA_ARCH_LIST": capability}),
        Part("check", 4, python("dpr", "info", "--check")),
        # With CI set, a back end that is unavailable fails instead of skipping.
        Part("contract cuda", 7, [*contract, "cuda and not triton"], {"CI": "true"}),
        Part("contract triton", 14, [*contract, "triton"], {"CI": "true"}),
    ]
    # Libraries probe the driver with calls that may fail, and every launch is checked anyway.
    for tool, options in (("memcheck", ["--report-api-errors", "no"]), ("racecheck", [])):
        for backend in BACKENDS:
            sanitizer = ["compute-sanitizer", "--tool", tool, *options, "--error-exitcode", "1"]
            command = [*sanitizer, *python("benchmarks.kernels.exercise", backend)]
            parts.append(Part(f"{tool} {backend}", 3, command, exact_allocations))
    parts += [
        Part(f"training {backend}", 2, python("benchmarks.kernels.training", backend)) for backend in BACKENDS
    ]
    half = "bfloat16" if float(capability) >= 8 else "float16"
    for label, dtype in (
        ("half", []),
        ("autocast", ["--autocast", half]),
        ("float32", ["--dtype", "float32"]),
    ):
        for backend, share in zip(BACKENDS, (7, 3), strict=True):  # the second reuses the compiled baselines
            command = python("dpr", "bench", "--json", "--backend", backend, *dtype)
            parts.append(Part(f"bench {label} {backend}", share, command))
    both = [word for backend in BACKENDS for word in ("--backend", backend)]
    parts.append(Part("bench ridge", 5, python("dpr", "bench", "--op", "ridge", "--all", "--json", *both)))
    # Against eager PyTorch alone: compiling the baselines for new shapes would take all the time.
    sweep = python("dpr", "bench", "--sweep", "5", "--no-compile", "--json", *both)
    return [*parts, Part("sweep dpr", 6, sweep), Part("sweep ridge", 3, [*sweep, "--op", "ridge"])]


def _readable(text: str) -> Any:
    """JSON as it is; else the last lines, without the paths of the machine that ran them."""
    try:
        return json.loads(text)
    except ValueError:
        for path, name in ((ROOT, "."), (sys.prefix, "<python>"), (sys.base_prefix, "<python>")):
            text = text.replace(f"{path}/", f"{name}/")
        return text[-_KEPT_CHARACTERS:].splitlines()


def run_part(part: Part, seconds: float) -> dict[str, Any]:
    started = time.monotonic()
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | (part.environment or {})
    environment.pop("TRITON_INTERPRET", None)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        try:
            process = subprocess.Popen(
                part.command, cwd=ROOT, env=environment, stdout=out, stderr=err, start_new_session=True
            )
        except OSError as error:
            return {"status": "failed", "seconds": 0.0, "output": [], "errors": [str(error)]}
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its compilers and workers too
                process.wait()
        out.seek(0)
        err.seek(0)
        texts = {"output": _readable(out.read()), "errors": _readable(err.read())}
    return {"status": status, "seconds": round(time.monotonic() - started, 1), **texts}


def run_parts(parts: list[Part], seconds: float, machine: dict[str, str], path: Path) -> bool:
    """Run every part within `seconds` in all, and say whether all passed. The file is kept up to date."""
    deadline = time.monotonic() + seconds
    results: dict[str, Any] = {}
    for i, part in enumerate(parts):
        # A part may overrun its share into half of what is set aside for the later ones.
        later = sum(other.share for other in parts[i + 1 :])
        allowed = (deadline - time.monotonic()) * (part.share + later / 2) / (part.share + later)
        result = results[part.name] = run_part(part, allowed)
        print(f"{part.name:24}{result['status']:11}{result['seconds']:6.1f} s", flush=True)
        path.write_text(json.dumps({"machine": machine, "parts": results}, indent=1) + "\n")
    return all(result["status"] == "passed" for result in results.values())


def main() -> int:
    import torch

    from dpr.bench.machine import describe_machine

    if not torch.cuda.is_available():
        raise SystemExit(f"make gpu needs a GPU, and torch {torch.__version__} sees none.")
    machine = describe_machine()
    machine["driver"] = subprocess.getoutput("nvidia-smi --query-gpu=driver_version --format=csv,noheader")
    machine["nvcc"] = subprocess.getoutput("nvcc --version").rpartition("\n")[2]
    card = re.sub("[^a-z0-9]+", "-", torch.cuda.get_device_name().lower())
    path = ROOT / f"benchmarks/results/gpu-{card}.json"
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    parts = gpu_parts(capability, torch.cuda.get_device_properties().total_memory >= _HUGE_TESTS_BYTES)
    passed = run_parts(parts, float(os.environ.get("GPU_SECONDS", TOTAL_SECONDS)), machine, path)
    print(f"{'Everything passed' if passed else 'Some parts did not pass'}: see {path.relative_to(ROOT)}")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
