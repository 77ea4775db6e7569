"""Runs a command of `make gpu` with no GPU.

Everything is compiled for an H100 and no kernel runs, so all results are garbage. Inductor gets the graphs
that were traced on the CPU, moved to fake CUDA tensors. That needs torch's private names, as of 2.11.
"""

import functools
import runpy
import sys
from types import SimpleNamespace

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import scheduler
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.utils._pytree import tree_map_only

from dpr.bench import compare
from tests.triton_backend.stub_driver import pretend_to_have_an_h100

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
)


def empty_like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def compile_graph(graph, inputs, **options):
    outputs = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]
    on_gpu = functools.partial(tree_map_only, torch.Tensor, lambda tensor: empty_like(tensor, GPU))
    with torch._guards.detect_fake_mode(inputs):
        inputs = on_gpu(inputs)
        for node in graph.graph.nodes:
            if "val" in node.meta:
                node.meta["val"] = on_gpu(node.meta["val"])
            if "device" in node.kwargs:
                node.update_kwarg("device", GPU)
    graph.recompile()
    compile_fx_inner(graph, inputs, **options)
    return make_boxed_func(
        lambda *_: tree_map_only(torch.Tensor, lambda t: empty_like(t, "cpu").zero_(), outputs)
    )


def give_inductor_an_h100():
    torch._C._ensureCUDADeviceGuardSet()
    for interface in (torch.cuda, CudaInterface, CudaInterface.Worker):
        interface.get_device_properties = lambda *_: H100
        interface.is_bf16_supported = lambda **_: True
        for name in (
            "current_device",
            "set_device",
            "synchronize",
            "exchange_device",
            "maybe_exchange_device",
        ):
            setattr(interface, name, lambda *_: 0)
    torch.cuda._lazy_init = torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda *_: 0
    scheduler.has_triton = torch.utils._triton.has_triton = lambda: True
    torch._inductor.config.shape_padding = False  # which times matrix products
    torch._inductor.config.use_static_cuda_launcher = False  # which needs a real driver
    torch._functorch.config.enable_autograd_cache = False
    backend = functools.partial(compile_fx, inner_compile=compile_graph)
    torch.compile = functools.partial(torch.compile, backend=backend)
    compare._multiplies_natively = lambda *_: True


def call_once(calls, *_):
    for call in calls.values():
        call()
    return dict.fromkeys(calls, 1.0)


def run(module, *arguments):
    """As `python -m`. This patches torch for good, so it needs a process of its own."""
    pretend_to_have_an_h100()
    give_inductor_an_h100()
    # Results are neither judged nor timed.
    torch.Tensor.isfinite = lambda tensor: torch.tensor(True)
    compare.judge = lambda *_: 0.0
    compare.median_seconds = call_once
    compare.measure_ceiling = lambda device: None
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
