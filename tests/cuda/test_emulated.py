"""The kernels, their launch code and their Python side, on an emulated GPU, through the public op.

Each `check_*` function runs in the worker process, and the test below it sends it there.
"""

import ctypes
import random
from unittest import mock

import pytest
import torch

from dpr_kernels import fused_dpr
from tests.contract.layouts import LAYOUTS, with_incoming
from tests.cuda.emulation import (
    FALLING,
    NOT_RUN,
    RISING,
    SHARED_KB,
    SHUFFLED,
    STREAM,
    Gpu,
    shim_variable,
    take_launches,
)
from tests.dpr_calls import (
    assert_close,
    assert_identical,
    assert_right,
    exact,
    make_call,
    map_tensors,
    named_tensors,
    only_training,
    relative_error,
    run,
)

F32, F16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# x's shape, the widths, d_c and K
SMALL = ((3, 5, 24), (2, 3), 16, 8)
AWKWARD = ((7, 11, 37), (2, 5), 19, 5)
SHAPES = {
    "the paper's": ((6, 12, 256), (3, 7), 64, 8),
    "awkward": AWKWARD,
    "one token": ((1, 1, 24), (3, 7), 16, 8),
    "L=1": ((70, 1, 8), (3,), 16, 8),
    "L shorter than the kernel": ((3, 2, 16), (9,), 16, 8),
    "one channel": ((3, 7, 1), (3,), 5, 3),
    "exactly one tile": ((4, 16, 64), (1,), 64, 8),
    "several tiles a block": ((3, 155, 8), (4,), 8, 3),
    "several slabs and panels": ((2, 9, 264), (1, 2), 72, 9),
    "the most branches": ((2, 9, 9), (1, 2, 3, 4, 5, 8, 10, 11), 16, 4),
    "the widest kernel": ((2, 39, 8), (15, 14), 16, 8),
    "the most channels": ((1, 3, 2048), (1,), 8, 8),
    "the most context and patterns": ((2, 5, 8), (3,), 512, 32),
}


def check_right(sizes, options):
    assert_right(make_call(*sizes, return_routing=True, **options), "cuda")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_shapes(emulate, shape, dtype):
    emulate(Gpu(), check_right, SHAPES[shape], {"dtype": dtype, "param_dtype": F32})


@pytest.mark.parametrize("length", [3, 4, 5, 7, 8, 9])
@pytest.mark.parametrize(("dtype", "causal"), [(BF16, False), (F16, True), (F32, True)], ids=str)
def test_lengths_around_a_strip(emulate, length, dtype, causal):
    # At least one warp's strips end inside a sequence, and the last warp has strips to spare.
    sizes = ((9 if length <= 4 else 5, length, 8), (3, 7), 16, 8)
    emulate(Gpu(), check_right, sizes, {"dtype": dtype, "param_dtype": F32, "causal": causal})


def test_a_warp_takes_several_turns(emulate):
    emulate(Gpu(multiprocessors=1), check_right, ((23, 9, 8), (3,), 72, 3), {})


def shared_bytes(sizes, dtype):
    """Of the forward kernel and of the routing kernel."""
    run(make_call(*sizes, dtype=dtype, param_dtype=F32), "cuda")
    _, forward, _, routing, *_ = take_launches()
    return forward.shared_bytes, routing.shared_bytes


def test_the_papers_weights_and_whole_rows_fit_in_an_h100(emulate):
    weights, rows, sums = 2 * 512 * 64, (1 + 8 * 38) * (2 * 256 + 16), 4 * 4 * (256 + 64) * 8
    found = emulate(Gpu(90, NOT_RUN), shared_bytes, SHAPES["the paper's"], BF16)
    assert found == (weights + rows, sums)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_weights_and_sums_that_do_not_fit_in_shared_memory(emulate, dtype):
    sizes = ((3, 6, 136), (3, 7), 16, 17)
    slabs = (1 + 8 * 38) * (256 + 16)
    assert emulate(Gpu(86, NOT_RUN), shared_bytes, sizes, dtype) == (slabs, 0)
    emulate(Gpu(86), check_right, sizes, {"dtype": dtype, "param_dtype": F32})


@pytest.mark.parametrize("seed", range(12))
def test_random_calls(emulate, seed):
    draw = random.Random(seed)
    shape = (
        draw.randint(2, 5),
        draw.randint(2, 30),
        draw.choice([draw.randint(8, 80), 8 * draw.randint(1, 10)]),
    )
    widths = [draw.randint(1, 15) for _ in range(draw.randint(1, 4))]
    options = {"dtype": DTYPES[seed % 3], "causal": seed % 2 == 0, "biases": seed % 4 < 3, "seed": seed}
    gpu = Gpu(order=SHUFFLED + seed, multiprocessors=draw.choice([1, 132]))
    emulate(gpu, check_right, (shape, widths, draw.randint(8, 80), draw.randint(2, 32)), options)


@pytest.mark.parametrize(
    ("dtype", "param_dtype"), [(F16, F32), (F32, F16), (F32, BF16), (F16, BF16)], ids=str
)
def test_parameters_have_their_own_dtype(emulate, dtype, param_dtype):
    emulate(Gpu(), check_right, AWKWARD, {"dtype": dtype, "param_dtype": param_dtype})


@each_dtype
def test_sm_75(emulate, dtype):
    emulate(Gpu(75), check_right, SMALL, {"dtype": dtype})


def check_autocast(sizes, dtype, low):
    call = make_call(*sizes, dtype=dtype, param_dtype=F32, return_routing=True)
    results, expected = assert_right(call, "cuda", autocast=low), exact(call)
    errors = [relative_error(results[name], expected[name]) for name in ("routing", "grad proj_weight")]
    assert all(1 / 16 < error / torch.finfo(low).eps < 2 for error in errors), errors


@pytest.mark.parametrize("low", [F16, BF16], ids=str)
@pytest.mark.parametrize(("capability", "sizes"), [(90, AWKWARD), (86, ((3, 6, 72), (3, 7), 72, 9))])
def test_autocast_gives_fp32_the_half_types_operands(emulate, capability, sizes, low):
    emulate(Gpu(capability), check_autocast, sizes, F32, low)


@pytest.mark.parametrize(("dtype", "low"), [(F16, BF16), (BF16, F16), (BF16, BF16)], ids=str)
def test_autocast_of_a_half_type(emulate, dtype, low):
    emulate(Gpu(), check_autocast, SMALL, dtype, low)


def results(sizes, dtype):
    call = make_call(*sizes, dtype=dtype, param_dtype=F32, return_routing=True)
    return {name: value.detach() for name, value in run(call, "cuda").items()}


@each_dtype
def test_every_order_of_threads_gives_the_same_bits(emulate, dtype):
    sizes = ((13, 16, 40), (2, 3), 16, 8)
    first, *others = (
        emulate(Gpu(90, order, 1), results, sizes, dtype) for order in (RISING, FALLING, SHUFFLED)
    )
    for other in others:
        assert_identical(other, first)


def check_layout(layout, dtype):
    call = map_tensors(make_call(*SMALL, dtype=dtype, return_routing=True), layout)
    assert_right(call, "cuda", around=with_incoming(layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_strides_and_alignment(emulate, layout, dtype):
    emulate(Gpu(), check_layout, layout, dtype)


def backward_blocks(*trained):
    call = make_call(*SMALL)
    assert_right(only_training(call, *(trained or named_tensors(call))), "cuda")
    return [launch.blocks for launch in take_launches()[2:]]


@pytest.mark.parametrize(
    ("trained", "launches"),
    [
        *((name, 4) for name in ("conv_weights[1]", "conv_biases[0]", "proj_weight", "proj_bias")),
        *((name, 3) for name in ("x", "centroids", "basis", "tau", "gamma")),
    ],
)
def test_frozen_parameters_cost_no_blocks(emulate, trained, launches):
    blocks = emulate(Gpu(), backward_blocks, trained)
    assert len(blocks) == launches
    assert sum(blocks) < sum(emulate(Gpu(), backward_blocks))


def check_poison(dtype, poison):
    call = only_training(make_call((5, 3, 24), (2, 5), dtype=dtype, return_routing=True), "x")
    clean = run(call, "cuda")
    with torch.no_grad():
        call["x"][1, 0, 0] = call["x"][1, -1, -1] = call["x"][4] = poison
    for name, value in run(call, "cuda").items():
        assert torch.equal(value[[0, 2, 3]], clean[name][[0, 2, 3]]), name
        assert not value[[1, 4]].isfinite().any(), name


@each_dtype
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_poison_stays_in_its_sequence(emulate, dtype, poison):
    emulate(Gpu(), check_poison, dtype, poison)


def check_reach(width, dtype, causal):
    call = only_training(make_call((1, 31, 8), (width,), dtype=dtype, causal=causal))
    call["x"][0, 15, 0] = torch.nan
    assert torch.equal(fused_dpr(**call, backend="cuda").isnan(), exact(call)["y"].isnan())


@pytest.mark.parametrize("width", [2, 5, 6, 12])
def test_a_nan_reaches_only_as_far_as_the_convolution(emulate, width):
    emulate(Gpu(), check_reach, width, DTYPES[width % 3], width % 4 == 2)


def check_zero_tokens(dtype):
    call = make_call(*SMALL, dtype=dtype, biases=False)
    with torch.no_grad():
        call["x"][1] = 0
    assert_close(run(call, "cuda"), exact(call), None if dtype is F32 else 4 * torch.finfo(dtype).eps)


@each_dtype
def test_zero_tokens(emulate, dtype):
    emulate(Gpu(), check_zero_tokens, dtype)


def check_scaled_fp16(scale, dtype):
    # y and dx go as scale and fit in fp16. The pre-activation's gradient goes as its square, and does not.
    call = make_call(*SMALL, dtype=dtype, param_dtype=F32, biases=False)
    with torch.no_grad():
        call["x"] *= scale
        call["proj_weight"] /= scale
    op = with_incoming(lambda dy: dy * scale)(fused_dpr)
    actual = run(call, "cuda", torch.autocast("cpu", F16, enabled=dtype is F32)(op))
    assert_close(actual, exact(call, op), 4 * torch.finfo(F16).eps)


@pytest.mark.parametrize("scale", [2.0**8, 2.0**-11])
@pytest.mark.parametrize("dtype", [F16, F32], ids=["fp16", "autocast"])
def test_fp16_gradients_neither_overflow_nor_underflow(emulate, scale, dtype):
    emulate(Gpu(), check_scaled_fp16, scale, dtype)


def check_large_tau(tau):
    call = make_call((3, 5, 20), (3,), patterns=5, return_routing=True) | {"tau": tau}
    actual, expected = run(call, "cuda"), exact(call)
    assert all(value.isfinite().all() for value in actual.values())
    # The routing is all but one-hot, so the gradients through it are rounding error.
    names = ("y", "routing", "grad basis")
    assert_close({name: actual[name] for name in names}, {name: expected[name] for name in names})


@pytest.mark.parametrize("tau", [1e4, -1e4, 1e30])
def test_large_tau(emulate, tau):
    emulate(Gpu(), check_large_tau, tau)


def check_zero_parameter(name, index):
    call = make_call(*SMALL)
    with torch.no_grad():
        call[name][index] = 0
    assert torch.equal(assert_right(call, "cuda")["y"], call["x"]) == (name == "gamma")


@pytest.mark.parametrize(("name", "index"), [("centroids", 2), ("gamma", 0)])
def test_zero_parameters(emulate, name, index):
    emulate(Gpu(), check_zero_parameter, name, index)


def check_one_context_feature():
    # Every cosine is 1 or -1, and tau's gradient is what is left when large terms have cancelled.
    assert_right(only_training(make_call((3, 5, 20), (3,), context=1, biases=False), "x", "tau"), "cuda")


def test_one_context_feature(emulate):
    emulate(Gpu(), check_one_context_feature)


def errors_with_tf32():
    call = make_call(*SMALL)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        actual, expected = run(call, "cuda"), exact(call)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    names = ("y", "grad x", "grad proj_weight", "grad basis")
    # Operands that were truncated, not rounded, would shrink a product by 3.5e-4 each.
    shrinkage = (
        1 - (actual["grad basis"] * expected["grad basis"]).sum() / expected["grad basis"].square().sum()
    )
    return [relative_error(actual[name], expected[name]) for name in names], float(shrinkage)


def test_tf32_is_used_where_allowed(emulate):
    errors, shrinkage = emulate(Gpu(), errors_with_tf32)
    assert all(1e-5 < error < 2e-3 for error in errors)
    assert abs(shrinkage) < 1e-4


def check_launches(dtype, shared_limit):
    # The widest halo, wide rows and the most context features ask for the most shared memory.
    call = make_call((1, 4, 256), (15,), 512, 1, dtype=dtype, param_dtype=F32)
    y = fused_dpr(**call, backend="cuda")
    forward = take_launches()
    y.backward(torch.ones_like(y))
    backward = take_launches()
    assert (len(forward), len(backward)) == (2, 4)
    assert all(launch.stream == STREAM for launch in forward + backward)
    assert 32 * 1024 < max(launch.shared_bytes for launch in forward + backward) <= shared_limit


@each_dtype
def test_launches_are_few_on_the_current_stream_and_fit_every_gpu(emulate, dtype):
    for capability, kilobytes in SHARED_KB.items():
        emulate(Gpu(capability, NOT_RUN), check_launches, dtype, 1024 * kilobytes)


def weight_gradient_blocks(tiles):
    run(only_training(make_call((tiles, 64, 1), (3,), 1, 1, dtype=F16), "proj_weight"), "cuda")
    return take_launches()[-2].blocks


@pytest.mark.parametrize(("tiles", "blocks"), [(2, 1), (512, 2), (513, 3)])
def test_no_tensor_core_sum_grows_long_enough_to_drift(emulate, tiles, blocks):
    assert emulate(Gpu(90, NOT_RUN, 1), weight_gradient_blocks, tiles) == blocks


def check_failed_launch():
    shim_variable(ctypes.c_int * 3, "shim_settings")[1] = 1024
    with pytest.raises(RuntimeError, match="CUDA error in forward_kernel: more shared memory"):
        fused_dpr(**make_call(*SMALL), backend="cuda")


def test_a_failed_launch_raises(emulate):
    emulate(Gpu(), check_failed_launch)


def check_refused(options, reason, device_type="cpu"):
    with (
        mock.patch("dpr_kernels.runtime.cuda.DEVICE_TYPE", device_type),
        pytest.raises(RuntimeError, match=reason),
    ):
        fused_dpr(**make_call(**options), backend="cuda")
    assert not take_launches()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"shape": (1, 1, 2049)}, "d is 2049, and it takes at most 2048"),
        ({"context": 513}, "d_c is 513, and it takes at most 512"),
        ({"patterns": 33}, "K is 33, and it takes at most 32"),
        ({"widths": (3, 16)}, "width is 16, and it takes at most 15"),
        ({"widths": (1,) * 9}, "at most 8 convolutions"),
    ],
)
def test_refuses_past_its_limits(emulate, options, reason):
    emulate(Gpu(), check_refused, options, reason)


def test_refuses_other_devices(emulate):
    emulate(Gpu(), check_refused, {}, "input is on cpu, not on a GPU", "cuda")
    emulate(Gpu(70), check_refused, {}, "compute capability 7.0, and it needs 7.5")


def refusal_when_built_for(architectures, driver=13000):
    from dpr_kernels.runtime import cuda

    with mock.patch.multiple(cuda.kernels, architectures=architectures, driver_version=lambda: driver):
        cuda.device_refusal.cache_clear()
        return cuda.device_refusal(torch.device("cpu"))


@pytest.mark.parametrize(
    ("built", "runs"), [("86", True), ("80 90", True), ("75", True), ("75 90", False), ("89", False)]
)
def test_knows_which_builds_a_gpu_can_run(emulate, built, runs):
    refusal = emulate(Gpu(86), refusal_when_built_for, built)
    assert refusal is None if runs else "reinstall with TORCH_CUDA_ARCH_LIST=8.6" in refusal


@pytest.mark.parametrize(
    ("built", "driver", "runs"), [("75", 12090, False), ("75", 13010, True), ("80", 12090, True)]
)
def test_ptx_needs_a_driver_as_new_as_nvcc(emulate, built, driver, runs):
    refusal = emulate(Gpu(86), refusal_when_built_for, built, driver)
    assert refusal is None if runs else "only PTX for cpu, and the driver is older than the nvcc" in refusal
