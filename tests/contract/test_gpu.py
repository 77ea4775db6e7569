"""What only a GPU can show: precision settings, streams, graphs, devices and launch counts."""

import itertools

import pytest
import torch

from dpr_kernels import fused_dpr
from dpr_kernels.dispatch.backend_choice import PREFERRED
from dpr_kernels.dispatch.torch_compat import tf32_allowed
from tests.contract.gpus import assert_on_the_current_stream, assert_replays, launches
from tests.dpr_calls import (
    BACKWARD_TOLERANCE,
    Layer,
    assert_all_close,
    assert_close,
    assert_identical,
    assert_right,
    exact,
    map_tensors,
    named_tensors,
    run,
)

PAPER = ((56, 12, 256), (3, 7), 64, 8)
TF32_TOLERANCE = 1e-2  # TF32 keeps ten bits, as fp16 does

matmul = torch.backends.cuda.matmul
TF32_SETTINGS = {
    "allow_tf32": lambda on: setattr(matmul, "allow_tf32", on),
    "set_float32_matmul_precision": lambda on: torch.set_float32_matmul_precision(
        "high" if on else "highest"
    ),
    "matmul.fp32_precision": lambda on: setattr(matmul, "fp32_precision", "tf32" if on else "ieee"),
    "backends.fp32_precision": lambda on: setattr(torch.backends, "fp32_precision", "tf32" if on else "ieee"),
}


@pytest.fixture(params=TF32_SETTINGS)
def allow_tf32(request):
    yield TF32_SETTINGS[request.param]
    torch.set_float32_matmul_precision("highest")
    for level in (torch.backends, matmul, torch.backends.mkldnn.matmul):
        level.fp32_precision = "none"


def test_every_tf32_setting_is_seen(allow_tf32):
    assert not tf32_allowed()
    for on in (True, False):
        allow_tf32(on)
        assert tf32_allowed() is on


def test_tf32_only_where_allowed(gpu, allow_tf32):
    call = gpu.call(*PAPER)
    allow_tf32(True)
    actual, expected = run(call, gpu.name), exact(call)
    del actual["grad tau"], actual["grad gamma"]  # single sums, which may cancel
    assert_close(actual, {name: expected[name] for name in actual}, TF32_TOLERANCE)
    allow_tf32(False)
    assert_right(call, gpu.name)


def step(call, backend, dy):
    """Forward and backward, with no work on the host's tensors."""
    y = fused_dpr(**call, backend=backend)
    return [y.detach(), *torch.autograd.grad(y, list(named_tensors(call).values()), dy)]


def test_runs_on_the_current_stream_and_never_synchronises(gpu):
    call = gpu.call(*PAPER) | {"gamma": 0.5}
    dy = call["x"].detach().cos()
    assert_on_the_current_stream(lambda call: step(call, gpu.name, dy), call)


def test_cuda_graph_replays_on_new_inputs_and_weights(gpu):
    call, new = (gpu.call(*PAPER, seed=seed) | {"gamma": 0.5} for seed in (0, 1))
    dy = call["x"].detach().cos()
    assert_replays(lambda call: step(call, gpu.name, dy), call, new)


@pytest.mark.filterwarnings("error::dpr_kernels.SlowBackendWarning")
@pytest.mark.parametrize("forced", [True, False], ids=["forced", "auto"])
def test_reduce_overhead_replays_training_steps(gpu, forced, monkeypatch, tmp_path):
    monkeypatch.setitem(PREFERRED, "cuda", (gpu.name,))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so that `auto` checks itself as it is compiled
    monkeypatch.setattr(torch.compiler.config, "cache_key_tag", gpu.name)  # or it may get the other's graph
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    torch.compiler.reset()
    call = gpu.call(*PAPER)
    layer, reference = Layer(call, gpu.name if forced else "auto"), Layer(call, "reference").double()
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)

    def results(model, x):
        y = model(x)
        gradients = torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
        return [tensor.detach().clone() for tensor in (y, *gradients)]  # the next replay overwrites them

    for seed in range(4):  # the first step warms up, and the second is recorded
        replays.clear()
        torch.compiler.cudagraph_mark_step_begin()
        x = gpu.call(*PAPER, seed=seed)["x"]
        expected = results(reference, x.detach().double().requires_grad_())
        assert_all_close(results(compiled, x), expected, BACKWARD_TOLERANCE)
        with torch.no_grad():
            for parameter in (*layer.parameters(), *reference.parameters()):
                parameter.mul_(0.75)
    assert len(replays) >= 2, "the forward and the backward pass should each replay a CUDA graph"


def test_runs_on_the_tensors_device(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call = gpu.call(*PAPER) | {"gamma": 0.5}
    first = run(call, gpu.name)
    assert_right(map_tensors(call, lambda tensor: tensor.to("cuda:1")), gpu.name)
    assert torch.cuda.current_device() == 0
    assert_identical(run(call, gpu.name), first)
    with pytest.raises(ValueError, match="basis is on device cuda:1"):
        fused_dpr(**call | {"basis": call["basis"].to("cuda:1")}, backend=gpu.name)


def test_data_parallel(gpu):
    call = gpu.call(*PAPER)
    # With one GPU both replicas share it, and still run in two threads.
    devices = [0, torch.cuda.device_count() - 1]
    results = []
    for model in (torch.nn.DataParallel(Layer(call, gpu.name), devices), Layer(call, "reference")):
        y = model(call["x"])
        results.append([y, *torch.autograd.grad(y.square().sum(), [call["x"], *model.parameters()])])
    assert_all_close(*results, BACKWARD_TOLERANCE)


def test_launch_counts_under_autocast(gpu):
    call = gpu.call(*PAPER, dtype=gpu.dtypes[-1], param_dtype=torch.float32)
    dy = call["x"].detach().cos()
    step(call, gpu.name, dy)
    with torch.autocast("cuda", dy.dtype):
        y, forward = launches(lambda: fused_dpr(**call, backend=gpu.name))
    _, backward = launches(lambda: torch.autograd.grad(y, list(named_tensors(call).values()), dy))
    assert 1 <= len(forward) <= 3, forward
    assert 1 <= len(backward) <= 4, backward


@pytest.mark.parametrize("gpu", ["triton"], indirect=True)
def test_no_recompile_for_a_new_batch_size_or_length(gpu, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"])
    )
    sizes = {"widths": (6,), "context": 23, "patterns": 6}  # which no other test compiles
    run(gpu.call((7, 12, 80), **sizes), gpu.name)
    assert compiled
    compiled.clear()
    # Triton would specialise an integer that is 1 or a multiple of 16.
    for batch, length in itertools.product((1, 16, 1001), (1, 16, 37)):
        run(gpu.call((batch, length, 80), **sizes), gpu.name)
    assert compiled == []
