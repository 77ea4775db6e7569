"""Seeded random calls: shapes, strides, dtypes and options together."""

import warnings

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dpr_kernels import SlowBackendWarning, backend_for
from tests.contract.layouts import LAYOUTS, with_incoming
from tests.dpr_calls import HALF_TYPES, assert_right, named_tensors, with_tensors

pytestmark = pytest.mark.usefixtures("nan_filled")

layouts = st.sampled_from([torch.clone, *LAYOUTS])


def around_powers_of_two(low, high):
    """Any size, with the edges of vectors and tiles favoured."""
    edges = [2**power + step for power in range(12) for step in (-1, 0, 1)]
    return st.integers(low, high) | st.sampled_from([edge for edge in edges if low <= edge <= high])


@st.composite
def calls(draw, build, dtypes, max_length, max_tokens, max_channels, widths):
    dtype = draw(st.sampled_from(dtypes))
    # Eager's error bounds half types. It is a steady yardstick only as an average over many numbers, and
    # with few context features the one token whose context is shortest outweighs all the others.
    least = 8 if dtype in HALF_TYPES else 1
    length = draw(around_powers_of_two(1, max_length))
    fewest = -(-least // length)
    sequences = draw(around_powers_of_two(fewest, max(fewest, max_tokens // length)))
    batch = draw(st.sampled_from([(sequences,), (1, sequences), (sequences, 1, 1)]))
    call = build.call(
        (*batch, length, draw(around_powers_of_two(least, max_channels))),
        draw(widths),
        context=draw(around_powers_of_two(max(least, 4), max(max_channels // 2, 20))),
        patterns=draw(around_powers_of_two(2, 20)),
        dtype=dtype,
        param_dtype=torch.float32,
        biases=draw(st.booleans()),
        causal=draw(st.booleans()),
        return_routing=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
    )
    mixed_dtypes, some_frozen = draw(st.booleans()), draw(st.booleans())
    tensors = []
    for name, tensor in named_tensors(call).items():
        if mixed_dtypes and name != "x":
            tensor = tensor.to(draw(st.sampled_from(build.dtypes)))
        trained = not some_frozen or draw(st.booleans())
        tensors.append(draw(layouts)(tensor.detach()).requires_grad_(trained))
    return with_tensors(call, tensors)


def for_all(build, strategy, examples, check):
    # Shrinking a failure would take the interpreter minutes.
    phases = [Phase.generate] if build.interpreted else [Phase.generate, Phase.shrink]

    @settings(max_examples=examples, phases=phases, report_multiple_bugs=False)
    @given(strategy, layouts)
    def holds(call, layout):
        check(call, with_incoming(layout))

    holds()


def examples(build, *, interpreter, gpu, cpu):
    """On a GPU each new set of sizes costs Triton a compilation."""
    return interpreter if build.interpreted else gpu if build.device == "cuda" else cpu


def test_small_calls(build):
    widths = st.lists(st.integers(1, 4 if build.interpreted else 15), min_size=1, max_size=4)
    for_all(
        build,
        calls(build, build.dtypes, max_length=20, max_tokens=70, max_channels=40, widths=widths),
        examples(build, interpreter=12, gpu=8, cpu=60),
        lambda call, around: assert_right(call, build.name, around=around),
    )


def test_calls_across_tiles_and_threads(build, set_threads):
    if build.interpreted:
        pytest.skip("too large for Triton's interpreter")
    set_threads(3)
    widths = st.lists(st.integers(1, 15), min_size=1, max_size=2)
    for_all(
        build,
        calls(build, build.dtypes, max_length=700, max_tokens=1500, max_channels=140, widths=widths),
        examples(build, interpreter=0, gpu=6, cpu=25),
        lambda call, around: assert_right(call, build.name, around=around),
    )


def test_wide_convolutions_run_or_fall_back(build):
    def check(call, around):
        try:
            name = backend_for(**call, backend=build.name)
        except RuntimeError:  # past this back end's limits
            name = "auto"
        with warnings.catch_warnings(action="ignore", category=SlowBackendWarning):
            assert_right(call, name, around=around)

    widths = st.lists(st.integers(16, 70), min_size=1, max_size=1 if build.interpreted else 2)
    for_all(
        build,
        calls(build, [torch.float32], max_length=90, max_tokens=100, max_channels=20, widths=widths),
        examples(build, interpreter=2, gpu=2, cpu=12),
        check,
    )
