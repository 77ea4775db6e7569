"""opcheck, torch.compile, export, ONNX, tracing and meta tensors."""

import sys

import onnxruntime
import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend

from dpr_kernels import fused_dpr
from dpr_kernels.dispatch import availability
from dpr_kernels.dispatch.fast_path import plan_cache
from tests.dpr_calls import (
    FORWARD_TOLERANCE,
    Layer,
    assert_all_close,
    assert_close,
    assert_right,
    exact,
    make_call,
    map_tensors,
    named_tensors,
    only_training,
    operands,
    run,
)
from tests.jit import needs_jit_trace

# No two sizes are equal, or a compiler would tie them together.
PARAMETERS = {"widths": (1, 2), "context": 7, "patterns": 4}
SHAPE, NEW_SHAPE = (3, 5, 6), (8, 9, 6)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function=fused_dpr, compiler="aot_eager", dynamic=True):
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=compiler)


@pytest.mark.parametrize(
    "extra", [{}, {"masked": True, "top_k": 2}], ids=["plain", "mask, top_k and history"]
)
def test_opcheck(kernels, extra):
    call, options = kernels.call(SHAPE, **PARAMETERS, **extra), (True, True, 1 if extra else 0)
    ops = torch.ops.dpr_kernels
    common = (*operands(only_training(call), *options), kernels.name)
    if not extra or not kernels.interpreted:  # which is slow
        torch.library.opcheck(ops.fused_dpr.default, (*operands(call, *options), kernels.name))
    torch.library.opcheck(ops.dpr_forward.default, (*common, True))
    y, routing, preact = ops.dpr_forward(*common, True)
    wanted = [i not in (1, 2, 3) for i in range(2 + len(named_tensors(call)))]
    torch.library.opcheck(ops.dpr_backward.default, (*common, preact, y, routing, wanted))


def test_compiles_once_for_any_batch_and_length(backend):
    counter = CompileCounterWithBackend("aot_eager")
    op = compiled(compiler=counter)
    for shape in (SHAPE, NEW_SHAPE):
        assert_right(backend.call(shape, **PARAMETERS, causal=True, return_routing=True), backend.name, op)
    assert counter.frame_count == 1


def test_compiled_graphs_run_the_kernels(kernels):
    op, call = compiled(), kernels.call(SHAPE, **PARAMETERS)
    run(call, kernels.name, op)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(call, kernels.name, op)
    assert {"dpr_kernels::dpr_forward", "dpr_kernels::dpr_backward"} <= {e.name for e in profile.events()}


@torch._inductor.config.patch({"cpp.vec_isa_ok": True})  # spares a trial build for each instruction set
def test_inductor(kernels):
    if kernels.interpreted:
        pytest.skip("inductor sees the same two ops for every back end, and is slow")

    def around(op):
        # Inductor asserts that the strides it planned for are those that the kernels give.
        return lambda x, **rest: op(x=x.transpose(0, 1), **rest).transpose(0, 1)

    call = kernels.call(SHAPE, **PARAMETERS)
    assert_close(
        run(call, kernels.name, compiled(around(fused_dpr), "inductor")), exact(call, around(fused_dpr))
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_module_without_gradients(kernels, mode):
    call = kernels.call(SHAPE, **PARAMETERS)
    with mode():
        y = compiled(Layer(call, kernels.name))(call["x"].detach())
    assert_all_close([y], [exact(call)["y"]], FORWARD_TOLERANCE)


def test_compiled_with_gradients_off_inside_the_graph():
    def frozen(**call):
        with torch.no_grad():
            return fused_dpr(**call)

    call = make_call(SHAPE, **PARAMETERS)
    assert torch.equal(compiled(frozen, dynamic=False)(**call), fused_dpr(**call))


def test_compiled_with_floats_that_change_and_no_biases(kernels):
    counter = CompileCounterWithBackend("aot_eager")
    op, call = compiled(compiler=counter), kernels.call(SHAPE, **PARAMETERS, biases=False)
    for tau, gamma in ((1.5, 0.5), (2.5, -0.7)):
        assert_right(call | {"tau": tau, "gamma": gamma}, kernels.name, op)
    assert counter.frame_count == 1  # or a schedule for tau would need a new graph every step


def test_compiled_under_autocast(kernels):
    call = kernels.call((3, 5, 16), (2,), dtype=torch.float16, param_dtype=torch.float32)
    assert_right(call, kernels.name, torch.autocast(kernels.device, torch.float16)(compiled()))


def test_compiled_autograd(kernels):
    call = kernels.call(SHAPE, **PARAMETERS)
    loss = fused_dpr(**call, backend=kernels.name).sum()
    (expected,) = torch.autograd.grad(loss, call["x"], retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(compiled(None, dynamic=False)):
        loss.backward()
    assert torch.equal(call["x"].grad, expected)


def test_a_graph_cached_under_other_back_ends_or_other_code_is_not_reused(monkeypatch, tmp_path):
    graphs = []  # the cache's key is made from these
    monkeypatch.setattr(availability, "_PACKAGE", tmp_path)
    monkeypatch.setattr(availability, "installation_digest", availability.installation_digest.__wrapped__)
    for available, source in ((False, "old"), (True, "old"), (True, "new")):
        monkeypatch.setattr(availability, "backends", lambda available=available: {"cpu": available})
        sys.modules.pop("dpr_kernels.dispatch.compile_tag", None)  # as in a new process
        (tmp_path / "ops.py").write_text(source)
        torch.compiler.reset()
        compiled(compiler=lambda graph, _: graphs.append(graph.code) or graph, dynamic=False)(**make_call())
    del sys.modules["dpr_kernels.dispatch.compile_tag"]
    assert len(set(graphs)) == 3


def test_compiled_mask_and_top_k():
    assert_right(make_call(SHAPE, **PARAMETERS, top_k=2, masked=True), "auto", compiled())


def test_compiled_vmap():
    call = make_call(SHAPE, **PARAMETERS)
    counter = CompileCounterWithBackend("aot_eager")
    mapped = compiled(torch.vmap(Layer(call, "auto").forward), counter, dynamic=False)
    plan_cache.clear()
    assert_all_close([mapped(call["x"])], [exact(call)["y"]], FORWARD_TOLERANCE)
    fused_dpr(**call)  # the graph does not depend on what eager calls have cached
    mapped(call["x"])
    assert counter.frame_count == 1


def assert_right_on_new_input(model, layer, device):
    x = make_call(NEW_SHAPE, seed=5, device=device)["x"].detach()
    actual = model(x)
    layer.options["backend"] = "reference"
    assert_all_close(actual, layer.double()(x.double()), FORWARD_TOLERANCE)


def layer_and_input(backend):
    if backend.interpreted:
        pytest.skip("a trace takes the reference before any back end is asked, just as in the `cpu` test")
    call = backend.call(SHAPE, **PARAMETERS, return_routing=True)
    return Layer(call, backend.name).eval(), call["x"].detach()


ANY_BATCH_AND_LENGTH = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)


@pytest.mark.parametrize("strict", [False, True])
def test_export(kernels, strict):
    layer, x = layer_and_input(kernels)
    program = torch.export.export(layer, (x,), dynamic_shapes=ANY_BATCH_AND_LENGTH, strict=strict)
    assert "dpr_kernels." not in program.graph_module.code  # so it loads where the package is absent
    assert_right_on_new_input(program.module(), layer, kernels.device)


def test_onnx(kernels, tmp_path):
    layer, x = layer_and_input(kernels)
    path = tmp_path / "layer.onnx"
    torch.onnx.export(
        layer, (x,), path, dynamic_shapes=ANY_BATCH_AND_LENGTH, input_names=["x"], verbose=False
    )
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def model(x):
        return [torch.from_numpy(y).to(x.device) for y in session.run(None, {"x": x.cpu().numpy()})]

    assert_right_on_new_input(model, layer, kernels.device)


@needs_jit_trace
def test_jit_trace(kernels):
    layer, x = layer_and_input(kernels)
    assert_right_on_new_input(torch.jit.trace(layer, x), layer, kernels.device)


def test_meta_tensors(backend):
    call = backend.call(SHAPE, **PARAMETERS, dtype=torch.float16, return_routing=True) | {"tau": 2.0}
    on_meta = run(map_tensors(call, lambda tensor: tensor.to("meta")), backend.name)
    assert all(value.is_meta for value in on_meta.values())
    assert {name: (value.shape, value.dtype) for name, value in on_meta.items()} == {
        name: (value.shape, value.dtype) for name, value in run(call, backend.name).items()
    }
