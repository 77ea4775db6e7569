"""Sequences packed end to end with `cu_seqlens` get what each gets alone."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dpr import DPR
from dpr_kernels import backend_for, fused_dpr
from tests.dpr_calls import FORWARD_TOLERANCE, assert_all_close, assert_right, make_call, only_training
from tests.jit import needs_jit_trace

pytestmark = pytest.mark.usefixtures("nan_filled")

LENGTHS = [0, 5, 1, 0, 0, 19, 2, 1, 7, 0]


def boundaries(lengths, dtype=torch.int32, device="cpu"):
    return torch.tensor([0, *lengths], device=device).cumsum(0).to(dtype)


def padded_call(backend, lengths=LENGTHS, channels=12, **options):
    call = backend.call((len(lengths), max(lengths), channels), **options, return_routing=True)
    inside = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(backend.device)
    return call | {"mask": call.get("mask", True) & inside}, inside


def packed(inside, dtype=torch.int32, leading=(), op=fused_dpr):
    """Stands in for a padded call, whose sequences are the tokens that `inside` marks."""

    def stand_in(x, mask, **call):
        cu_seqlens = boundaries(inside.sum(1).tolist(), dtype, x.device)
        holes = None if mask[inside].all() else mask[inside].view(*leading, -1)
        y, routing = op(x[inside].view(*leading, -1, x.shape[-1]), **call, mask=holes, cu_seqlens=cu_seqlens)
        no_routing = routing.new_zeros(*inside.shape, routing.shape[-1])
        return x.masked_scatter(inside[..., None], y), no_routing.masked_scatter(inside[..., None], routing)

    return stand_in


@pytest.mark.parametrize(
    "options",
    [
        {"widths": (3, 7)},
        {"widths": (2, 4), "causal": True},
        {"widths": (4, 1), "masked": True, "top_k": 3},
        {"widths": (1,), "dtype": torch.float16, "param_dtype": torch.float32},
    ],
    ids=["default", "causal", "even, mask and top_k", "pointwise fp16"],
)
def test_each_sequence_gets_what_it_gets_in_a_padded_batch(build, options):
    call, inside = padded_call(build, **options)
    assert_right(call, build.name, packed(inside))


def test_a_batch_axis_of_one_and_int64_boundaries(backend):
    call, inside = padded_call(backend, [4, 3], widths=(3,))
    assert_right(call, backend.name, packed(inside, torch.int64, (1,)))


def test_a_nan_stays_in_its_sequence(backend):
    call = backend.call((9, 8), (5,), backend=backend.name)
    call["cu_seqlens"] = boundaries([3, 3, 3], device=backend.device).repeat_interleave(2)[::2]
    clean = fused_dpr(**call)
    call["x"].data[3:6] = torch.nan
    others = [0, 1, 2, 6, 7, 8]
    assert torch.equal(fused_dpr(**call)[others], clean[others])


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_no_tokens(backend, lengths):
    cu_seqlens = boundaries(lengths, device=backend.device)
    assert fused_dpr(**backend.call((0, 8)), cu_seqlens=cu_seqlens, backend=backend.name).shape == (0, 8)


def test_the_back_end_is_that_of_a_plain_call(backend):
    call, cu_seqlens = backend.call((9, 8), (3,)), boundaries([4, 5], device=backend.device)
    assert backend_for(**call, cu_seqlens=cu_seqlens, backend=backend.name) == backend.name
    assert backend_for(**call, cu_seqlens=cu_seqlens) == backend_for(**call)


@pytest.mark.parametrize(
    "values", [[1, 9], [0, 8], [0, 10], [0, 5, 3, 9], [0, -4, 9], [0, 2**40, 9], [0]], ids=str
)
def test_wrong_boundaries_never_give_numbers(backend, values):
    call = backend.call((9, 8), (3,), backend=backend.name)
    call["cu_seqlens"] = torch.tensor(values, device=backend.device)
    if backend.device == "cuda":
        assert fused_dpr(**call).isnan().all()
        return
    with pytest.raises(ValueError, match=r"^cu_seqlens (is|starts|decreases|ends) "):
        fused_dpr(**call)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens": [0, 9]}, TypeError, "cu_seqlens is a list"),
        ({"cu_seqlens": torch.tensor([0.0, 9.0])}, TypeError, "cu_seqlens has dtype torch.float32"),
        ({"cu_seqlens": torch.tensor([[0, 9]])}, ValueError, r"cu_seqlens has shape \[1, 2\]"),
        ({"cu_seqlens": torch.tensor([0, 9])[:0]}, ValueError, r"cu_seqlens has shape \[0\]"),
        ({"cu_seqlens": torch.tensor([0, 9], device="meta")}, ValueError, "cu_seqlens is on device meta"),
        ({"x": torch.ones(2, 9, 8)}, ValueError, r"x has shape \[2, 9, 8\].*\[1, T, d\]"),
    ],
)
@pytest.mark.parametrize("name", ["auto", "triton"])
def test_a_bad_argument_is_named(name, change, error, message):
    with pytest.raises(error, match=message):
        fused_dpr(**make_call((9, 8), cu_seqlens=torch.tensor([0, 9]), backend=name) | change)


def test_it_compiles_once_for_any_packing(kernels):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    op = torch.compile(fused_dpr, fullgraph=True, dynamic=True, backend=counter)
    for lengths in ([3, 0, 8, 2], [9, 1, 1, 4, 0, 0, 2, 3, 1]):
        call, inside = padded_call(kernels, lengths, 6, widths=(3,), context=7, patterns=4)
        assert_right(call, kernels.name, packed(inside, op=op))
    assert counter.frame_count == 1


@torch.no_grad()
def test_an_exported_layer_serves_any_packing_and_gives_nan_for_a_wrong_one():
    torch.manual_seed(0)
    layer, x = DPR(6, 4, (2, 5), gamma=20.0, tau=3.0), torch.randn(sum(LENGTHS), 6)
    example = {"x": torch.ones(11, 6), "cu_seqlens": boundaries([3, 2, 1, 5])}
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}, "cu_seqlens": {0: torch.export.Dim.DYNAMIC}}
    graph = torch.export.export(layer, (), example, dynamic_shapes=shapes).module()
    for lengths in (LENGTHS, [len(x)]):
        alone = torch.cat([layer(sequence) for sequence in x.split(lengths)])
        found = [run(x=x, cu_seqlens=boundaries(lengths)) for run in (layer, graph)]
        assert_all_close(found, [alone, alone], FORWARD_TOLERANCE)
    assert graph(x=x, cu_seqlens=boundaries([3, 4])).isnan().all()


@needs_jit_trace
def test_a_trace_serves_any_packing_without_a_warning(backend):
    call = only_training(backend.call((sum(LENGTHS), 6), (2, 5), backend=backend.name))
    x, cu_seqlens = call.pop("x"), boundaries(LENGTHS, device=backend.device)

    def op(x, cu_seqlens):
        return fused_dpr(x, **call, cu_seqlens=cu_seqlens)

    traced = torch.jit.trace(op, (x[:11], boundaries([3, 8], device=backend.device)), check_trace=False)
    assert_all_close([traced(x, cu_seqlens)], [op(x, cu_seqlens)], FORWARD_TOLERANCE)
