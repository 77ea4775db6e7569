"""What the contract suite cannot know of the Triton back end: its tiles, limits, workspaces and launches."""

import importlib
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from csrc.build import CSRC
from dpr_kernels import backend_for, fused_dpr
from dpr_kernels.dispatch import backend_choice, self_check
from dpr_kernels.dispatch.backend_choice import load
from dpr_kernels.dpr.operands import Options, Sizes
from tests.dpr_calls import assert_close, assert_right, exact, make_call, only_training, run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS = Options(2, False, None, False, 0, None)


@pytest.fixture
def package():
    return load("dpr", "triton")


@pytest.fixture
def runtime():
    return importlib.import_module("dpr_kernels.runtime.triton")


def test_several_tiles_along_every_axis(package, monkeypatch):
    # 16 tiles of 32 tokens in three shares of unequal length.
    monkeypatch.setattr(package.calls, "_sharers", lambda *_: 3)
    assert_right(make_call((45, 11, 33), (2,), context=65, patterns=3, device=DEVICE), "triton")
    assert_right(make_call((15, 11, 70), (1,), patterns=3, device=DEVICE), "triton")  # every sum in registers


def test_more_rows_of_partial_sums_than_one_step_adds(package, runtime, monkeypatch):
    # The rows are filled with ones, as 70 routers would be slow in the interpreter.
    launch = runtime.Launcher.__call__

    def with_known_sums(self, kernel, programs, tile, *arguments):
        if kernel.__name__ == "routing_kernel":
            arguments[13].partials.fill_(1)
        elif kernel.__name__ == "correlation_kernel":
            launch(self, kernel, programs, tile, *arguments)

    monkeypatch.setattr(package.calls, "_sharers", lambda *_: 70)
    monkeypatch.setattr(runtime.Launcher, "__call__", with_known_sums)
    call = only_training(make_call((1, 1, 16), (1,), device=DEVICE), "basis")
    (gradient,) = torch.autograd.grad(fused_dpr(**call, backend="triton").sum(), call["basis"])
    assert (gradient == 70).all()


def test_many_sequences():
    assert_right(make_call((65_537, 1, 4), (1,), device=DEVICE), "triton")


def test_offsets_past_32_bits():
    # Only the pages that hold the three sequences are ever touched.
    call = make_call((3, 2, 8), (2,), dtype=torch.float16, param_dtype=torch.float32, device=DEVICE)
    near = run(call, "triton")
    far = torch.empty_strided((3, 2, 8), (2**30, 8, 1), dtype=torch.float16, device=DEVICE)
    call["x"] = far.copy_(call["x"].detach()).requires_grad_()
    assert_close(run(call, "triton"), near, 1e-3)


@pytest.mark.parametrize("scale", [2.0**-14, 2.0**12])
def test_fp16_gradients_keep_their_accuracy_at_any_loss_scale(scale):
    # dy * x leaves fp16's range at either end, though dy and x are inside it.
    call = make_call((3, 5, 16), (2,), dtype=torch.float16, param_dtype=torch.float32, device=DEVICE)
    call["x"] = call["x"].detach() * (2.0**-6 if scale < 1 else 2.0**6)
    call["conv_weights"][0].data *= 2.0**6 if scale < 1 else 2.0**-6

    def scaled(op):
        return lambda **call: op(**call).double() * scale

    assert_close(run(call, "triton", scaled(fused_dpr)), exact(call, scaled(fused_dpr)), 5e-3)


@pytest.fixture
def _gpu_digits(package, monkeypatch):
    if package.limits.INTERPRETED:
        from tests.triton_backend.interpreter import round_as_a_gpu

        round_as_a_gpu(monkeypatch)


@pytest.mark.usefixtures("_gpu_digits")
@pytest.mark.parametrize(
    ("dtype", "autocast", "widths"),
    [
        (torch.bfloat16, None, (3, 8)),  # the widest whose sum is in bf16
        (torch.bfloat16, None, (9,)),
        (torch.float16, None, (2, 3)),
        (torch.float32, None, (2, 3)),
        (torch.float32, torch.bfloat16, (3, 7)),
        (torch.float16, torch.bfloat16, (3,)),
    ],
    ids=str,
)
def test_accuracy_with_the_digits_of_tensor_cores(dtype, autocast, widths):
    call = make_call((6, 12, 40), widths, 24, dtype=dtype, param_dtype=torch.float32, device=DEVICE)
    assert_right(call, "triton", autocast=autocast)


@pytest.mark.usefixtures("_gpu_digits")
@pytest.mark.parametrize("options", [{}, {"top_k": 2, "masked": True}], ids=str)
def test_bf16s_digits_pass_the_self_check(monkeypatch, tmp_path, options):
    monkeypatch.setitem(backend_choice.PREFERRED, DEVICE, ("triton",))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (
        backend_for(**make_call((1, 1, 16), (3,), dtype=torch.bfloat16, device=DEVICE, **options)) == "triton"
    )


def test_the_self_check_gives_a_router_several_tiles_on_a_large_gpu(package, monkeypatch, tmp_path):
    launch = mock.Mock()
    monkeypatch.setattr(package.calls, "launcher_for", lambda *_: launch)
    monkeypatch.setattr(package.calls, "_multiprocessors", lambda _: 132)
    monkeypatch.setitem(backend_choice.PREFERRED, DEVICE, ("triton",))
    monkeypatch.setattr(self_check, "TOLERANCES", {torch.float32: (torch.inf, torch.inf)})
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(package, "forward", lambda *arguments: arguments[5].zero_())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    backend_for(**make_call((1, 1, 16), (3,), device=DEVICE))
    _, programs, tile, *_, tokens, _, side, _ = launch.call_args_list[0].args
    assert tokens > 2 * (programs - side) * tile.tokens


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_lengths_around_a_strip(length):
    assert_right(only_training(make_call((19, length, 8), (6,), device=DEVICE)), "triton")


def test_sums_too_large_for_registers(package, monkeypatch):
    monkeypatch.setattr(package.calls, "_sharers", lambda *_: 1)  # one program, and two tiles
    call = make_call((3, 7, 70), (1,), context=20, patterns=33, device=DEVICE)
    plan = package.calls._plan(call["x"], Sizes(7, 70, 20, 33, (1,)), OPTIONS, "contiguous", "contiguous")
    assert not plan.holds_context
    assert not plan.held_channel_blocks
    assert_right(call, "triton")


def test_a_misaligned_tensor_gets_the_tiles_of_a_strided_one(package):
    memory = torch.zeros(33, device=DEVICE)  # with the larger tiles, its narrow loads would spill
    layouts = [package.calls._source(x.view(1, 2, 16))[1] for x in (memory[:-1], memory[1:])]
    assert layouts == ["contiguous", "strided"]


def test_gelu_has_the_fit_of_the_native_kernels(package):
    def constants(path):
        """The scale of |h|, each coefficient with its sign, and the slope's factor."""
        return re.findall(r"[-+=] (?:\d\.\d+e-\d+|0\.3\d*)(?=f?(?: \*|;|\n))", path.read_text())

    native = constants(CSRC / "common/gelu.h")
    assert len(native) == 10
    assert constants(Path(package.routing.__file__)) == native


def test_norms_below_the_eps_match_normalize():
    call = make_call((3, 5, 16), (2,), biases=False, device=DEVICE)
    with torch.no_grad():
        call["proj_weight"] *= 2e-13
        call["centroids"][1] *= 1e-13
    assert_right(call, "triton")


@pytest.mark.parametrize(
    ("name", "most", "sizes"),
    [
        ("d", 4096, lambda size: Sizes(1, size, 16, 8, (3,))),
        ("d_c", 1024, lambda size: Sizes(1, 16, size, 8, (3,))),
        ("K", 64, lambda size: Sizes(1, 16, 16, size, (3,))),
        ("the number of convolutions", 4, lambda size: Sizes(1, 16, 16, 8, (3,) * size)),
        ("a convolution's width", 32, lambda size: Sizes(1, 16, 16, 8, (3, size))),
        ("the number of tokens", 2**31 - 2**16, lambda size: Sizes(size, 16, 16, 8, (3,))),
    ],
)
def test_limits(package, name, most, sizes):
    def refusal(sizes):
        return package.refusal(torch.zeros((), device=DEVICE).expand(1, sizes.length, sizes.channels), sizes)

    assert refusal(sizes(most)) is None
    assert refusal(sizes(most + 1)) == f"{name} is {most + 1}, but should be at most {most}"


@pytest.mark.parametrize(
    ("interpreted", "device", "capability", "dtype", "reason"),
    [
        (False, "cpu", None, torch.float32, "should be on an NVIDIA GPU"),
        (False, "cuda:0", (7, 5), torch.float32, "is sm_75, but should be sm_80 or newer"),
        (False, "cuda:0", (8, 0), torch.bfloat16, None),
        (True, "cpu", None, torch.bfloat16, "interpreter"),
    ],
)
def test_devices(package, runtime, monkeypatch, interpreted, device, capability, dtype, reason):
    limits = package.limits
    monkeypatch.setattr(limits, "MULTIPLIES_BF16", not interpreted)
    monkeypatch.setattr(runtime, "INTERPRETED", interpreted)
    monkeypatch.setattr(limits, "device_refusal", runtime.device_refusal.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    x = SimpleNamespace(device=torch.device(device), dtype=dtype, numel=lambda: 16)
    refusal = package.refusal(x, Sizes(1, 16, 16, 8, (3,)))
    assert refusal is None if reason is None else reason in refusal


def test_partial_sums_do_not_grow_with_the_batch(package, monkeypatch):
    launch = mock.Mock()
    monkeypatch.setattr(package.calls, "launcher_for", lambda *_: launch)
    monkeypatch.setattr(package.calls, "_multiprocessors", lambda _: 132)
    monkeypatch.setattr(package.calls, "INTERPRETED", False)
    any_tensor = torch.empty(1, device="meta")
    params = [any_tensor] * 8

    def elements(sequences):
        x = torch.empty(sequences, 12, 256, device="meta")
        sizes = Sizes(12, 256, 64, 8, (3, 7))
        package.backward(x, None, params, sizes, OPTIONS, any_tensor, x, None, x, params)
        work = launch.call_args.args[11]
        return work.partials.numel() + work.correlation.numel()

    assert elements(10) < elements(27_584) == elements(10**7) < 2**23


def test_a_binary_is_reused_only_for_calls_that_specialise_alike(runtime):
    kernel = mock.MagicMock(__name__="kernel")
    dispatch = kernel.__getitem__.return_value
    plan, data = object(), torch.zeros(64)

    def launch(*tensors):
        runtime.launcher_for(plan, *tensors)(kernel, 5, mock.Mock(), "argument")
        return dispatch.call_count

    assert launch(data, data) == launch(data[4:], data[:7]) == 1
    dispatch.return_value.__getitem__.assert_called_once_with((5, 1, 1))
    dispatch.return_value.__getitem__.return_value.assert_called_once_with("argument")
    assert [launch(data, other) for other in (data[1:], data.half(), None)] == [2, 3, 4]
