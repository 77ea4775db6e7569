"""What the kernels compile to, for GPUs that need not be there."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = ["forward_kernel", "routing_kernel", "correlation_kernel", "dx_kernel"]
# Shared memory for one block, from the CUDA programming guide. sm_89 has sm_86's code and limit.
SHARED_LIMIT = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
LARGEST = {"shape": (2, 3, 4096), "context": 1024, "patterns": 64, "widths": (32, 8, 8, 7)}
# One token, and sizes that are and are not multiples of 16: Triton's three classes of integer.
BATCHES = [(1, 1), (1, 16), (16, 1), (7, 13), (32, 48)]

# Unless a call says otherwise, it has d = 256, widths (3, 7), d_c = 64, K = 8, bf16 x and fp32 parameters.
WHOLE_CALLS = {f"bf16 on sm_{arch}": {"arch": arch} for arch in SHARED_LIMIT} | {
    "fp32 on sm_86": {"arch": 86, "dtype": "float32"},
    "autocast on sm_90": {"arch": 90, "dtype": "float32", "autocast": "bfloat16"},
    "mask and top_k on sm_90": {"arch": 90, "masked": True, "top_k": 2, "only": KERNELS[:2]},
    "largest on sm_120": {"arch": 120, "dtype": "float32", **LARGEST, "only": KERNELS[1:2]},
}
SMALL = {"arch": 90, "widths": (2,), "context": 16, "biases": False, "routing": True}
OTHER_CALLS = {
    "tf32": SMALL | {"shape": (3, 5, 16), "dtype": "float32", "tf32": True},
    "short tiles": SMALL | {"shape": (3, 5, 16), "widths": (3,), "only": KERNELS[2:3]},
    "fp16": SMALL | {"shape": (3, 5, 16), "dtype": "float32", "autocast": "float16", "only": KERNELS[:2]},
    "packing": {"arch": 86, "only": ["pack_kernel"]},
    "gamma alone": {"arch": 90, "wanted": [10]},
}
for sequences, length in BATCHES:
    OTHER_CALLS[f"contiguous {sequences} x {length}"] = {"arch": 90, "shape": (sequences, length, 256)}
    for layout in ("sliced", "transposed"):
        shape = (sequences + 1, length + 1, 16)  # with one token, any layout is contiguous
        call = SMALL | {"shape": shape, "layout": layout, "only": KERNELS[:1]}
        OTHER_CALLS[f"{layout} {sequences} x {length}"] = call

RIDGE_CALLS = {
    "(8, 4) on sm_90": {"arch": 90, "experts": 8, "k": 4},
    "(8, 4), one problem": {"arch": 90, "experts": 8, "k": 4, "count": 1},
    "(4, 2) on sm_86": {"arch": 86, "experts": 4, "k": 2, "dtype": "float32", "per_problem": False},
    "(1, 1) on sm_80": {"arch": 80, "experts": 1, "k": 1},
    "(16, 4) on sm_120": {"arch": 120, "experts": 16, "k": 4, "only": ["search_kernel"]},
}

pytestmark = pytest.mark.xdist_group("triton compiler")


@pytest.fixture(scope="module")
def compiled():
    calls = WHOLE_CALLS | OTHER_CALLS | RIDGE_CALLS
    result = subprocess.run(
        [sys.executable, "-m", "tests.triton_backend.offline"],
        input=json.dumps(list(calls.values())),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return dict(zip([*calls, "counts"], json.loads(result.stdout), strict=True))


@pytest.mark.parametrize("call", WHOLE_CALLS)
def test_kernels_fit_the_card_and_use_it(compiled, call):
    options = WHOLE_CALLS[call]
    assert list(compiled[call]) == options.get("only", KERNELS)
    exact = "dtype" in options and "autocast" not in options
    for name, kernel in compiled[call].items():
        assert kernel["shared"] <= SHARED_LIMIT[options["arch"]], name
        assert kernel["stack"] == 0, f"{name} spills"
        assert kernel["products"] == ["tf32" if exact else "bf16"], name
        assert kernel["wide_loads"] > 0, name
        assert kernel["atomics"] == 0, name


def test_packing_compiles_to_plain_copies(compiled):
    kernel = compiled["packing"]["pack_kernel"]
    assert kernel["stack"] == kernel["dots"] == 0 < kernel["wide_loads"]


def test_half_activations_are_never_loaded_one_by_one(compiled):
    for call in [*(f"bf16 on sm_{arch}" for arch in SHARED_LIMIT), "sliced 7 x 13"]:
        assert not any(kernel["short_loads"] for kernel in compiled[call].values()), call
    assert compiled["transposed 7 x 13"]["forward_kernel"]["short_loads"] > 0


def test_plain_tf32_only_where_allowed(compiled):
    for name in KERNELS:
        assert compiled["fp32 on sm_86"][name]["precisions"] == ["tf32x3"], name
        assert compiled["tf32"][name]["precisions"] == ["tf32"], name


def test_fp16_keeps_tf32s_range_but_in_the_forward_projection(compiled):
    assert [kernel["products"] for kernel in compiled["fp16"].values()] == [["f16", "tf32"], ["tf32"]]


def test_instructions_a_token(compiled):
    oldest = importlib.metadata.version("triton").startswith("3.6.")
    assert compiled["counts"]["Triton forward"] < (270 if oldest else 240)
    assert compiled["counts"]["Triton routing"] < 150


def test_tensor_cores_keep_no_tf32_sum_over_the_tokens(compiled):
    kernel = compiled["tf32"]["correlation_kernel"]
    assert kernel["dots_from_zero"] == kernel["dots"] == 1


@pytest.mark.parametrize("call", [*WHOLE_CALLS, "tf32"])
def test_only_plain_bf16_products_on_sm_90_leave_the_instructions_of_sm_80(compiled, call):
    for name, kernel in compiled[call].items():
        plain = call == "bf16 on sm_90" and name in ("correlation_kernel", "dx_kernel")
        assert kernel["instructions"] == ["wgmma" if plain else "mma"], name


def test_wgmma_avoids_what_compilers_have_got_wrong(compiled):
    short = compiled["short tiles"]["correlation_kernel"]
    assert (short["wgmma_warps"], short["registers_in_flight"]) == (["4, 1"], 0)
    # Before CUDA 13.3, ptxas may reuse the registers that an unfinished wgmma reads.
    assert not any(
        kernel["registers_in_flight"] for call in WHOLE_CALLS for kernel in compiled[call].values()
    )


@pytest.mark.parametrize("layout", ["contiguous", "sliced", "transposed"])
def test_new_batch_sizes_and_lengths_compile_nothing(compiled, layout):
    calls = [compiled[f"{layout} {sequences} x {length}"] for sequences, length in BATCHES]
    assert len({kernel["hash"] for call in calls for kernel in call.values()}) == len(calls[0]) > 0


@pytest.mark.parametrize("call", RIDGE_CALLS)
def test_the_solver_stays_in_registers(compiled, call):
    assert list(compiled[call]) == RIDGE_CALLS[call].get("only", ["search_kernel", "gradient_kernel"])
    for name, kernel in compiled[call].items():
        assert kernel["stack"] == kernel["atomics"] == 0, name
        assert kernel["shared"] <= 4096, name
        assert kernel["floats"] == ["fp64"], name  # left to itself, Triton would pass the ridge as fp32


def test_a_new_number_of_problems_compiles_nothing(compiled):
    assert compiled["(8, 4) on sm_90"] == compiled["(8, 4), one problem"]


def test_frozen_parameters_cost_no_work(compiled):
    frozen, trained = compiled["gamma alone"], compiled["bf16 on sm_90"]
    assert list(frozen) == KERNELS[:3]
    assert frozen["correlation_kernel"]["products"] == []
    assert frozen["routing_kernel"]["dots"] == 2 < trained["routing_kernel"]["dots"]  # cosines and dpi
