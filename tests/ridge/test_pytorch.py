"""Autograd, transforms, compilers and threads."""

from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from dpr_kernels import sparse_ridge_solve
from tests.contract.threads import assert_releases_the_gil, helpers_started
from tests.dpr_calls import assert_identical, map_tensors, only_training
from tests.jit import needs_jit_trace
from tests.ridge.problems import assert_close, assert_right, exact, make_call, run

SMALL = {"experts": 3, "k": 2}
cpu_only = pytest.mark.parametrize("kernels", ["cpu"], indirect=True)


class Solver(torch.nn.Module):
    def __init__(self, backend, k=2):
        super().__init__()
        self.backend, self.k = backend, k

    def forward(self, gram, rhs, ridge):
        return sparse_ridge_solve(gram, rhs, self.k, ridge, self.backend)


def tensors(call):
    return call["gram"], call["rhs"], call["ridge"]


def test_first_and_second_derivatives_of_the_reference():
    call = make_call((3,), 4, 3, seed=41)
    assert sorted((run(call, "reference")["w"] > 0).sum(1).tolist()) == [1, 2, 3]
    assert gradcheck(Solver("reference", 3), tensors(call), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(Solver("reference", 3), tensors(call), fast_mode=True)


def test_second_and_batched_derivatives(kernels):
    def derivatives(name):
        inputs = tensors(make_call((7,), 4, 3, device=kernels.device))
        w = Solver(name, 3)(*inputs)
        first = torch.autograd.grad(w.pow(3).sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), inputs, retain_graph=True)
        incoming = torch.stack([w.detach(), w.detach().cos()])
        return *first, *second, *torch.autograd.grad(w, inputs, incoming, is_grads_batched=True)

    for actual, expected in zip(derivatives(kernels.name), derivatives("reference"), strict=True):
        assert_close(actual, expected, 1e-11)


@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_gradients_at_extreme_scales(backend, scale):
    call = make_call(**SMALL, device=backend.device)
    found = run(map_tensors(call, lambda tensor: scale * tensor), backend.name)
    for name, expected in exact(call).items():
        assert_close(found[name] * (1 if name == "w" else scale), expected, 1e-11)


@pytest.mark.usefixtures("nan_filled")
@pytest.mark.parametrize("name", ["gram", "rhs", "ridge"])
def test_one_gradient_alone(kernels, name):
    assert_right(only_training(make_call(**SMALL, device=kernels.device), name), kernels.name)


def test_backward_twice_under_checkpointing_and_autocast(kernels):
    call = make_call(**SMALL, dtype=torch.float32, device=kernels.device)
    with torch.autocast(kernels.device, torch.float16):
        w = checkpoint(Solver(kernels.name), *tensors(call), use_reentrant=False)
    first, again = (torch.autograd.grad(w, call["rhs"], w.detach(), retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, again)
    expected = Solver("reference")(*tensors(call))
    assert_close(first, torch.autograd.grad(expected, call["rhs"], expected.detach())[0], 1e-5)


@pytest.mark.filterwarnings("ignore:invalid value encountered in reduce")  # from Triton's interpreter
def test_an_overflowed_gradient_stays_visible(backend):
    """GradScaler skips a step only if it sees inf or NaN."""
    call = make_call(**SMALL, dtype=torch.float32, device=backend.device)
    w = sparse_ridge_solve(**call, backend=backend.name)
    dw = torch.zeros_like(w).scatter(1, w.argmax(1, keepdim=True), torch.inf)
    assert not any(gradient.isfinite().all() for gradient in torch.autograd.grad(w, tensors(call), dw))


def test_inputs_changed_in_place_take_effect(kernels):
    call, other = (make_call(**SMALL, device=kernels.device, seed=seed) for seed in (0, 1))
    sparse_ridge_solve(**call, backend=kernels.name)
    for tensor, new in zip(tensors(call), tensors(other), strict=True):
        tensor.data.copy_(new)
    assert_close(sparse_ridge_solve(**call, backend=kernels.name), exact(other)["w"], 1e-11)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_saved_without_gradients(backend, mode):
    call = make_call(**SMALL, device=backend.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("saved"), id), mode():
        assert not sparse_ridge_solve(**call, backend=backend.name).requires_grad


def test_torch_func(kernels):
    call = make_call(**SMALL, device=kernels.device)
    solver, inputs, expected = Solver(kernels.name), tensors(call), exact(call)
    dw = torch.arange(3, device=kernels.device).cos().double()
    assert_close(torch.vmap(solver)(*inputs), expected["w"], 1e-11)
    gradients = torch.vmap(torch.func.grad(lambda *inputs: solver(*inputs) @ dw, (0, 1, 2)))(*inputs)
    for name, gradient in zip(call, gradients, strict=False):
        assert_close(gradient, expected[name], 1e-11)
    gram, rhs, ridge = inputs
    tangent = torch.func.jvp(
        lambda ridge: solver(gram, rhs, ridge) @ dw, (ridge,), (torch.ones_like(ridge),)
    )[1]
    assert_close(tangent, expected["ridge"], 1e-11)


def test_meta_tensors(backend):
    found = sparse_ridge_solve(**make_call((2, 5), dtype=torch.float32, device="meta"), backend=backend.name)
    assert (found.shape, found.dtype, found.is_meta) == ((2, 5, 6), torch.float32, True)


def test_default_dtype_and_device_do_not_leak_in(backend):
    call = make_call(**SMALL, device=backend.device)
    expected = sparse_ridge_solve(**call, backend=backend.name)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            assert torch.equal(sparse_ridge_solve(**call, backend=backend.name), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.usefixtures("_fresh_compiler")
def test_opcheck(kernels):
    if kernels.interpreted:
        pytest.skip("the ops are the same for every back end, and this is slow")
    call, ops = make_call(**SMALL, device=kernels.device), torch.ops.dpr_kernels
    torch.library.opcheck(ops.sparse_ridge_solve.default, (*tensors(call), 0.0, 2, kernels.name))
    common = (*tensors(only_training(call)), 0.5, 2, kernels.name)
    torch.library.opcheck(ops.ridge_forward.default, (*common, True))
    (w,) = ops.ridge_forward(*common, True)
    torch.library.opcheck(ops.ridge_backward.default, (*common, w, w.cos(), [True, False, True]))


@pytest.mark.usefixtures("_fresh_compiler")
def test_compiles_once_for_any_batch_and_ridge(backend):
    counter = CompileCounterWithBackend("aot_eager")
    op = torch.compile(sparse_ridge_solve, fullgraph=True, dynamic=True, backend=counter)
    for batch, ridge in ((5, 0.1), (7, 0.3)):
        call = make_call((batch,), **SMALL, device=backend.device) | {"ridge": ridge}
        assert_right(call, backend.name, op)
    assert counter.frame_count == 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(call, backend.name, op)
    kernels = {"dpr_kernels::ridge_forward", "dpr_kernels::ridge_backward"} & {
        e.name for e in profile.events()
    }
    assert len(kernels) == (0 if backend.name == "reference" else 2)


def assert_right_on_new_input(model):
    call = only_training(make_call((7,), **SMALL, seed=5))
    assert_close(model(*tensors(call)), exact(call)["w"], 1e-11)


EXAMPLE = tensors(only_training(make_call(**SMALL)))
ANY_BATCH = [{0: torch.export.Dim("batch")}] * 3


def test_export():
    program = torch.export.export(Solver("auto"), EXAMPLE, dynamic_shapes=ANY_BATCH, strict=True)
    assert "dpr_kernels." not in program.graph_module.code  # so it loads where the package is absent
    assert_right_on_new_input(program.module())


@pytest.mark.filterwarnings("ignore:# The axis name")  # the exporter's, as all inputs share their batch axis
def test_onnx(tmp_path):
    """By way of an export that is not strict."""
    path = tmp_path / "solver.onnx"
    torch.onnx.export(Solver("auto").eval(), EXAMPLE, path, dynamic_shapes=ANY_BATCH, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def model(gram, rhs, ridge):
        inputs = {"gram": gram.numpy(), "rhs": rhs.numpy(), "ridge": ridge.numpy()}
        return torch.from_numpy(session.run(None, inputs)[0])

    assert_right_on_new_input(model)


@needs_jit_trace
def test_jit_trace():
    assert_right_on_new_input(torch.jit.trace(Solver("auto"), EXAMPLE))


def test_two_threads_at_once(kernels, set_threads):
    set_threads(2)
    batch, repeats = (3, 1) if kernels.interpreted else (900, 20)
    calls = [make_call((batch,), 3 + i, 2, device=kernels.device) for i in range(2)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda call: [run(call, kernels.name) for _ in range(repeats)], calls))
    for call, found in zip(calls, results, strict=True):
        expected = run(call, kernels.name)
        for result in found:
            assert_identical(result, expected)


@cpu_only
@pytest.mark.usefixtures("nan_filled")
@pytest.mark.parametrize("sizes", [((301,), 8, 3), ((3,), 14, 6)], ids=str)
def test_the_number_of_threads_changes_no_bit(kernels, set_threads, sizes):
    call = make_call(*sizes)
    set_threads(1)
    expected = assert_right(call, "cpu")
    for threads in (2, 5, 64):
        set_threads(threads)
        assert_identical(run(call, "cpu"), expected)


@cpu_only
@pytest.mark.parametrize("threads", [1, 3])
def test_set_num_threads_is_honoured(kernels, set_threads, threads):
    call = only_training(make_call((900,)))
    set_threads(threads)
    assert helpers_started(lambda: sparse_ridge_solve(**call, backend="cpu")) == threads - 1


@cpu_only
@pytest.mark.parametrize("name", ["ridge_forward", "ridge_backward"])
def test_kernels_release_the_gil(kernels, monkeypatch, name):
    call = make_call((3000,), 8, 2)
    assert_releases_the_gil(monkeypatch, name, lambda: run(call, "cpu"))


@cpu_only
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process .* is multi-threaded")
def test_data_loader_workers(kernels, set_threads):
    call = only_training(make_call((900,)))
    set_threads(2)
    expected = sparse_ridge_solve(**call)  # OpenMP's threads now exist, and a fork does not inherit them
    loader = DataLoader([0], None, collate_fn=lambda _: sparse_ridge_solve(**call), num_workers=1, timeout=60)
    assert torch.equal(next(iter(loader)), expected)
