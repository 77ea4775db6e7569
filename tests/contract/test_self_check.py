"""`auto` tries a GPU kernel on a fixed input before it trusts it. Here the CPU kernels play that part."""

import concurrent.futures.thread
import contextlib
import sys
import types
import warnings
from unittest import mock

import pytest
import torch

from dpr_kernels import Availability, SlowBackendWarning, backend_for, fused_dpr, sparse_ridge_solve
from dpr_kernels.dispatch import availability, backend_choice, fast_path, self_check
from dpr_kernels.dpr.operands import Options
from dpr_kernels.dpr.self_check_inputs import samples
from tests.contract.layouts import offset_by_one, transposed, with_incoming
from tests.dpr_calls import assert_right, make_call, only_training, run
from tests.ridge import problems

pytestmark = pytest.mark.filterwarnings("error::dpr_kernels.SlowBackendWarning")
SMALL = ((3, 5, 8), (1, 2), 5, 3)


def new_process():
    self_check._verdicts.clear()
    fast_path.plan_cache.clear()
    availability.warn_once.cache_clear()


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Makes `auto` try "triton" and then "cuda". `card.faults[back end, pass]` runs after that kernel."""
    if not availability.availability("cpu"):
        pytest.skip("needs the cpu back end")
    card = types.SimpleNamespace(faults={}, launches=[])

    def kernel(name, step, real):
        def launch(*arguments):
            card.launches.append((name, step))
            real(*arguments)
            card.faults.get((name, step), lambda *_: None)(*arguments)

        return launch

    for package in ("dpr", "ridge"):
        cpu = backend_choice.load(package, "cpu")
        for name in ("triton", "cuda"):
            passes = {step: kernel(name, step, getattr(cpu, step)) for step in ("forward", "backward")}
            module = types.SimpleNamespace(refusal=cpu.refusal, __spec__=None, **passes)
            monkeypatch.setitem(sys.modules, f"dpr_kernels.{package}.{name}", module)
    monkeypatch.setitem(backend_choice.PREFERRED, "cpu", ("triton", "cuda"))
    monkeypatch.setattr(backend_choice, "availability", lambda _: Availability(True, ""))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    backend_choice.load.cache_clear()
    new_process()
    yield card
    backend_choice.load.cache_clear()
    new_process()


def spoil_y(x, mask, params, sizes, options, y, *_):
    y[-1, -1] *= 1.01


def spoil_gradient(*arguments):
    arguments[-1][-4][0] *= 1.01  # of the first centroid


def fail_to_compile(*_):
    raise RuntimeError("ptxas fatal")


@contextlib.contextmanager
def one_warning(message):
    with warnings.catch_warnings(record=True, action="always", category=SlowBackendWarning) as caught:
        yield
    (warning,) = (w for w in caught if w.category is SlowBackendWarning)
    assert message in str(warning.message)


def test_a_right_kernel_is_checked_once_for_any_batch_and_any_process(card):
    assert_right(make_call(*SMALL), "auto")
    assert card.launches == [("triton", "forward"), ("triton", "backward")] * 3  # two samples, and the call
    new_process()
    run(make_call((7, 9, 8), *SMALL[1:]), "auto")
    assert len(card.launches) == 8


def test_another_card_or_version_is_checked_again(card, monkeypatch):
    backend_for(**make_call(*SMALL))
    new_process()
    monkeypatch.setattr(self_check, "_card_and_versions", lambda _: ["another"])
    backend_for(**make_call(*SMALL))
    assert len(card.launches) == 8


@pytest.mark.parametrize(
    ("step", "fault", "message"),
    [
        ("forward", spoil_y, "wrong result on this card (output 0"),
        ("forward", lambda *arguments: arguments[5].fill_(torch.nan), "off by nan"),
        ("backward", spoil_gradient, "the gradient of centroids"),
        ("backward", fail_to_compile, "failed to compile or run (RuntimeError: ptxas fatal)"),
    ],
)
def test_a_faulty_kernel_is_passed_over_with_one_warning(card, step, fault, message):
    card.faults["triton", step] = fault
    for _ in range(2):
        new_process()
        with one_warning(message):
            for length in (4, 5):
                assert_right(make_call((3, length, 8), *SMALL[1:]), "auto")
        assert card.launches[-2:] == [("cuda", "forward"), ("cuda", "backward")]


ILLEGAL_ADDRESS = "CUDA error: an illegal memory access was encountered"


@pytest.fixture
def context(monkeypatch):
    """As on a GPU: once `context.fault` has run, every wait for the device fails, until `context.restart`."""
    synchronize = mock.Mock()
    monkeypatch.setattr(torch.cpu, "synchronize", synchronize)

    def fault(*_):
        synchronize.side_effect = RuntimeError(f"{ILLEGAL_ADDRESS}\nFor debugging consider ...")
        synchronize()

    def restart():
        synchronize.side_effect = None
        new_process()

    return types.SimpleNamespace(fault=fault, restart=restart, synchronize=synchronize)


@pytest.mark.parametrize("step", ["forward", "backward"])
def test_a_kernel_that_faults_costs_one_restart(card, context, step):
    card.faults["triton", step] = context.fault
    with pytest.raises(
        RuntimeError, match=rf"'triton' faulted.*\({ILLEGAL_ADDRESS}\).*Restart.*will then skip"
    ):
        fused_dpr(**make_call(*SMALL))
    with pytest.raises(RuntimeError, match=ILLEGAL_ADDRESS):  # and no fallback is announced
        fused_dpr(**make_call(*SMALL))
    assert {name for name, _ in card.launches} == {"triton"}

    context.restart()
    card.launches.clear()
    with one_warning(f"'cuda', because 'triton' faulted on this card ({ILLEGAL_ADDRESS})"):
        assert_right(make_call(*SMALL), "auto")
        assert_right(make_call(*SMALL, causal=True), "auto")
    assert {name for name, _ in card.launches} == {"cuda"}


def test_a_fault_is_forgotten_with_the_version_that_had_it(card, context, monkeypatch):
    card.faults["triton", "forward"] = context.fault
    with pytest.raises(RuntimeError, match="faulted"):
        fused_dpr(**make_call(*SMALL))
    context.restart()
    card.faults.clear()
    monkeypatch.setattr(self_check, "_card_and_versions", lambda _: ["another"])
    assert backend_for(**make_call(*SMALL)) == "triton"


def test_a_fault_that_was_already_pending_is_blamed_on_no_kernel(card, context):
    with contextlib.suppress(RuntimeError):
        context.fault()
    with pytest.raises(RuntimeError, match=f"^{ILLEGAL_ADDRESS}"):
        fused_dpr(**make_call(*SMALL))
    assert card.launches == []
    context.restart()
    assert backend_for(**make_call(*SMALL)) == "triton"


def test_a_fault_that_cannot_be_recorded_promises_nothing(card, context, tmp_path):
    (tmp_path / "dpr-kernels").touch()
    card.faults["triton", "forward"] = context.fault
    with pytest.raises(RuntimeError, match=r"could not be recorded.*XDG_CACHE_HOME.*backend='reference'"):
        fused_dpr(**make_call(*SMALL))


def test_a_cached_verdict_waits_for_no_device(card, context):
    backend_for(**make_call(*SMALL))
    context.restart()
    context.synchronize.reset_mock()
    assert backend_for(**make_call(*SMALL)) == "triton"
    context.synchronize.assert_not_called()


def test_with_no_sound_kernel_the_reference_serves_and_a_forced_one_is_not_checked(card):
    card.faults = {(name, "forward"): spoil_y for name in ("triton", "cuda")}
    with one_warning("takes the back end 'reference'"):
        assert_right(make_call(*SMALL), "auto")
    card.launches.clear()
    fused_dpr(**make_call(), backend="cuda")
    assert card.launches == [("cuda", "forward")]


def _when(condition):
    return lambda *arguments: condition(*arguments) and spoil_y(*arguments)


@pytest.mark.parametrize(
    ("change", "condition"),
    [
        (lambda call: {"x": transposed(call["x"].detach())}, lambda x, *_: not x.is_contiguous()),
        (lambda call: {"x": offset_by_one(call["x"].detach())}, lambda x, *_: x.data_ptr() % 16),
        (lambda call: {"causal": True}, lambda *arguments: arguments[4].causal),
        (lambda call: {"proj_bias": None}, lambda x, mask, params, *_: params[-5] is None),
        (lambda call: {"basis": call["basis"].detach().requires_grad_()}, lambda *a: a[-1] is not None),
    ],
    ids=["layout", "alignment", "option", "absent bias", "training"],
)
def test_each_configuration_has_its_own_check(card, change, condition):
    card.faults["triton", "forward"] = _when(condition)
    call = only_training(make_call(*SMALL))
    assert (backend_for(**call), backend_for(**call | change(call))) == ("triton", "cuda")


def test_tf32_has_its_own_check_whatever_the_dtypes(card, monkeypatch):
    call = only_training(make_call(*SMALL, param_dtype=torch.bfloat16))
    for allowed in (False, True):
        monkeypatch.setattr(self_check, "tf32_allowed", lambda allowed=allowed: allowed)
        fast_path.plan_cache.clear()
        backend_for(**call)
    assert len(card.launches) == 4


def test_an_input_that_is_copied_is_checked_as_the_copy(card):
    card.faults["triton", "forward"] = _when(lambda x, *_: x.data_ptr() % 16 == 0)
    call = make_call((2, 3, 5, 8), *SMALL[1:])
    assert backend_for(**call | {"x": offset_by_one(call["x"].detach()).transpose(0, 1)}) == "cuda"


def test_top_k_among_many_patterns_leaves_tokens_to_compare():
    options = Options(1, False, 32, False, 0, None)
    assert all(
        s.counted.sum() >= 10 for s in samples((256, 256, 64, (3,)), options, [True, False] + [True] * 8)
    )


def test_a_fault_for_short_sequences_alone_is_found(card):
    card.faults["triton", "forward"] = _when(lambda x, *_: x.shape[1] == 1)
    assert backend_for(**make_call(*SMALL)) == "cuda"


def test_an_unusual_incoming_gradient_is_checked_when_it_comes(card):
    def fault(*arguments):
        return arguments[6].is_contiguous() or spoil_gradient(*arguments)

    card.faults = {(name, "backward"): fault for name in ("triton", "cuda")}
    assert_right(make_call(*SMALL), "auto")
    with one_warning("takes the back end 'reference'"):
        assert_right(make_call(*SMALL), "auto", around=with_incoming(transposed))


@pytest.mark.parametrize(
    "options",
    [
        {"context": 1, "biases": False},
        {"patterns": 1},
        {"shape": (2, 3, 1), "widths": (1,)},
        {"dtype": torch.bfloat16, "return_routing": True},
        {"dtype": torch.float16, "top_k": 1},
        {"dtype": torch.bfloat16, "top_k": 3, "masked": True},
        {"causal": True, "return_state": True},
        {"shape": (2, 3, 0, 8)},
        {"shape": (1, 1, 2048), "widths": (1,), "patterns": 1, "dtype": torch.float16},
    ],
    ids=str,
)
def test_no_false_alarm(card, options):
    assert backend_for(**make_call(**options)) == "triton"


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_loss_that_reaches_no_trained_tensor(card, create_graph):
    call = only_training(make_call(*SMALL, return_routing=True), "basis")
    (gradient,) = torch.autograd.grad(fused_dpr(**call)[1].sum(), call["basis"], create_graph=create_graph)
    assert not gradient.any()


def test_the_check_runs_after_the_main_thread_has_ended(card, monkeypatch):
    monkeypatch.setattr(concurrent.futures.thread, "_shutdown", True)
    assert backend_for(**make_call(*SMALL)) == "triton"


def test_the_check_stays_out_of_compiled_autograd(card):
    # There it would wait for the compilation that waits for it.
    compiler = mock.Mock()
    with torch._dynamo.compiled_autograd._enable(compiler):
        assert backend_for(**make_call(*SMALL)) == "triton"
        assert torch._dynamo.compiled_autograd.compiled_autograd_enabled
    compiler.assert_not_called()


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["inference mode", "autocast", "default device"],
)
def test_the_check_and_the_caller_do_not_disturb_each_other(card, context):
    call, before = make_call(*SMALL), torch.get_rng_state()
    with context(), torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        assert backend_for(**call) == "triton"
    assert card.launches
    assert torch.equal(torch.get_rng_state(), before)


def test_a_compiled_graph_gets_the_checked_back_end(card):
    torch.compiler.reset()
    card.faults["triton", "backward"] = spoil_gradient
    with one_warning("the gradient of centroids"):
        assert_right(make_call(*SMALL), "auto", torch.compile(fused_dpr, backend="aot_eager", fullgraph=True))


def test_a_graph_capture_uses_no_unchecked_kernel_and_checks_nothing(card, monkeypatch):
    call = only_training(make_call(*SMALL))
    with monkeypatch.context() as capturing, one_warning("graph capture"):
        capturing.setattr(self_check, "must_wait", lambda _: True)
        fused_dpr(**call)
    assert card.launches == []
    assert backend_for(**call) == "triton"
    fast_path.plan_cache.clear()
    monkeypatch.setattr(self_check, "must_wait", lambda _: True)
    assert backend_for(**call) == "triton"


def test_a_cache_that_cannot_be_written_costs_only_time(card, monkeypatch, tmp_path):
    (tmp_path / "dpr-kernels").touch()
    assert backend_for(**make_call(*SMALL)) == "triton"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_solver_is_checked_too(card, dtype):
    card.faults["triton", "forward"] = lambda _, w: w.copy_(w.flip(-1))
    with one_warning("sparse_ridge_solve takes the back end 'cuda'"):
        problems.assert_right(problems.make_call(dtype=dtype), "auto", sparse_ridge_solve)


def test_the_real_kernels_pass(kernels, monkeypatch, tmp_path):
    if kernels.name == "cpu":
        pytest.skip("only GPU kernels check themselves")
    monkeypatch.setitem(backend_choice.PREFERRED, kernels.device, (kernels.name,))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert backend_for(**kernels.call((2, 3, 16), (2,), dtype=torch.float16)) == kernels.name
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["passed\n"]
