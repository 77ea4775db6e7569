"""Runs the real `cuda` back end on the host: g++ compiles its sources against shim/, with sanitizers.

AddressSanitizer has to load before Python does, so the kernels run in a worker process: this file as a
script. There `fused_dpr(backend="cuda")` takes CPU tensors.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import types
from dataclasses import dataclass
from pathlib import Path

import torch

from csrc.build import CSRC, INCLUDES
from tests.cuda.bugs import SWITCHES, copy_with_switches

SHIM = Path(__file__).parent / "shim"
# Stack and globals go unguarded: the fibers switch stacks behind the sanitizer's back.
SANITIZE = "-fsanitize=address,alignment -fno-sanitize-recover --param=asan-stack=0 --param=asan-globals=0"
# New memory, torch's included, is NaN in every dtype, so an element that is never written shows.
SANITIZER_OPTIONS = "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=1073741824"
# What a block may ask for, from the CUDA programming guide's table of technical specifications.
SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
NOT_RUN, RISING, FALLING, SHUFFLED = -1, 0, 1, 2
STREAM = 0x5EED


def _compile(source, output, *flags):
    common = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none", f"-I{SHIM}"]
    subprocess.run(["g++", *common, *flags, "-x", "c++", "-c", source, "-o", output], check=True)
    return output


def compile_host_side(folder):
    """The emulator and the pybind11 module, which every build shares."""
    module_flags = [*INCLUDES, "-fvisibility=hidden", '-DDPR_ARCHITECTURES="75 80 90"']
    module = _compile(CSRC / "cuda/module.cpp", folder / "module.o", *module_flags)
    subprocess.run(["objcopy", "--weaken", module], check=True)  # so that a build may leave an op out
    _compile(SHIM / "emulator.cpp", folder / "emulator.o", "-O2")


def link_kernels(op, host_side, folder):
    """Compile one op's kernels, and link them with the objects in `host_side` into `_cuda.so`."""
    csrc = copy_with_switches(folder)
    flags = [f"-I{csrc}", "-O1", "-g1", "-fvisibility-inlines-hidden", *SANITIZE.split()]
    kernels = [_compile(path, folder / f"{path.stem}.o", *flags) for path in (csrc / op).rglob("*.cu")]
    objects = [*sorted(host_side.glob("*.o")), *kernels]
    subprocess.run(["g++", "-shared", *SANITIZE.split(), *objects, "-o", folder / "_cuda.so"], check=True)


def sanitizer_runtime():
    """What the worker preloads: the sanitizer, and the C++ library whose exceptions it wraps."""
    commands = [["g++", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so")]
    return [subprocess.check_output(command, text=True).strip() for command in commands]


@dataclass(frozen=True)
class Gpu:
    """The emulated card. Two multiprocessors make even a small call's blocks take several tiles each."""

    capability: int = 90
    order: int = SHUFFLED
    multiprocessors: int = 2
    bug: str | None = None  # a name from bugs.py


class CaughtError(Exception):
    """The function raised, or a sanitizer ended the worker."""


class Worker:
    """Calls module-level functions in the worker process, which outlives their crashes."""

    def __init__(self):
        self.process = None

    def _start(self):
        environment = {"LD_PRELOAD": ":".join(sanitizer_runtime()), "ASAN_OPTIONS": SANITIZER_OPTIONS}
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=CSRC.parent,
            env=os.environ | environment | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def stop(self):
        if self.process:
            self.process.communicate()

    def call(self, module, gpu, function, *args):
        if self.process is None:
            self._start()
        pickle.dump((module, gpu, function, args), self.process.stdin)
        self.process.stdin.flush()
        failure, result = pickle.load(self.process.stdout)
        if failure:
            raise CaughtError(failure)
        return result


# The rest runs in the worker.


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("blocks", ctypes.c_uint),
        ("threads", ctypes.c_uint),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
    )


def shim_variable(kind, name):
    return kind.in_dll(ctypes.CDLL(sys.modules["dpr_kernels._cuda"].__file__), name)


def take_launches():
    """The launches since this was last called."""
    count = shim_variable(ctypes.c_int, "shim_launch_count")
    launches = shim_variable(Launch * 16, "shim_launches")[: count.value]
    count.value = 0
    return [Launch.from_buffer_copy(launch) for launch in launches]


@functools.cache
def _load(path):
    # Under the real module's name it would get that one, if a test's imports had loaded it.
    spec = importlib.util.spec_from_file_location(f"emulated_{path.parent.name}._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _install(path, gpu):
    """Put the emulator in the real module's place, and a description of `gpu` in torch.cuda's."""
    import dpr_kernels
    from dpr_kernels.dispatch.availability import availability

    sys.modules["dpr_kernels._cuda"] = dpr_kernels._cuda = _load(path)
    importlib.reload(importlib.import_module("dpr_kernels.runtime.cuda")).DEVICE_TYPE = "cpu"
    importlib.reload(importlib.import_module("dpr_kernels.dpr.cuda"))  # forgets the last GPU's size
    dpr_kernels.dispatch.fast_path.plan_cache.clear()
    shared_bytes = 1024 * SHARED_KB.get(gpu.capability, 0)
    settings = gpu.capability, shared_bytes, gpu.order, SWITCHES.index(gpu.bug)
    shim_variable(ctypes.c_int * 4, "shim_settings")[:] = settings
    take_launches()

    torch.cuda.device = contextlib.nullcontext
    torch.cuda.current_stream = lambda _: types.SimpleNamespace(cuda_stream=STREAM)
    torch.cuda.get_device_capability = lambda _: divmod(gpu.capability, 10)
    properties = types.SimpleNamespace(multi_processor_count=gpu.multiprocessors)
    torch.cuda.get_device_properties = lambda _: properties
    # Only the probe may believe in the GPU: torch itself would go looking for it.
    real, torch.cuda.is_available = torch.cuda.is_available, lambda: True
    availability.cache_clear()
    assert availability("cuda"), availability("cuda").detail
    torch.cuda.is_available = real


def _serve(requests, replies):
    while requests.peek(1):
        path, gpu, function, args = pickle.load(requests)
        try:
            _install(path, gpu)
            reply = None, function(*args)
        except BaseException:  # pytest's failures are not Exceptions
            reply = traceback.format_exc(), None
        pickle.dump(reply, replies)
        replies.flush()


def _serve_through_crashes():
    """Imports take many seconds under the sanitizer, so a fork serves, and another takes over if it dies."""
    for name in ("pytest", "torch.fx.experimental.symbolic_shapes"):  # autograd loads this on first use
        importlib.import_module(name)
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    while True:
        with tempfile.TemporaryFile("w+") as log:
            if os.fork() == 0:
                os.dup2(log.fileno(), sys.stderr.fileno())
                _serve(requests, replies)
                os._exit(0)
            if os.wait()[1] == 0:
                return
            log.seek(0)
            pickle.dump((log.read() or "the worker died", None), replies)
            replies.flush()


if __name__ == "__main__":
    _serve_through_crashes()
