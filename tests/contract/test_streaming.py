"""A causal call in chunks, with a state, gives what the whole sequence gives."""

import pytest
import torch

from dpr import DPR
from dpr_kernels import fused_dpr
from tests.dpr_calls import FORWARD_TOLERANCE, assert_all_close, assert_right, make_call, only_training

pytestmark = pytest.mark.usefixtures("nan_filled")


def in_chunks(*lengths):
    def op(x, mask=None, **call):
        state, pieces = None, []
        masks = [None] * len(lengths) if mask is None else mask.split(lengths, -1)
        for chunk, real in zip(x.split(lengths, -2), masks, strict=True):
            *outputs, state = fused_dpr(chunk, **call, mask=real, state=state, return_state=True)
            pieces.append(outputs)
        return tuple(torch.cat(outputs, -2) for outputs in zip(*pieces, strict=True))

    return op


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((1, 0, 2, 9), {"widths": (2, 5)}),
        ((5, 1), {"widths": (3,), "top_k": 3}),
        ((2, 3), {"widths": (1,)}),
        ((4, 2), {"widths": (3,), "dtype": torch.float16, "param_dtype": torch.float32}),
    ],
    ids=["any lengths", "top_k", "pointwise", "fp16"],
)
def test_chunks_give_the_whole_sequences_outputs_and_gradients(build, lengths, options):
    call = build.call((3, sum(lengths), 20), **options, causal=True, return_routing=True)
    assert_right(call, build.name, in_chunks(*lengths))


def test_a_hole_within_a_chunk_is_read_as_zero(build):
    call = build.call((3, 9, 20), (3,), masked=True, top_k=3, causal=True, return_routing=True)
    call["mask"][:, 4:6] = True
    assert not call["mask"][:, 1:4].all()
    assert_right(call, build.name, in_chunks(5, 4))


# Each row is a stream, cut into chunks of 5, 1, 0, 4 and 1.
PADDED = ["###.. # #### #", "..### . ..## #", "..... # .#.. .", ".##.. . .... #", "..... . .... ."]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_padding_on_either_side_of_a_chunk_is_not_part_of_the_sequence(build, dtype):
    real = torch.tensor([[c == "#" for c in row.replace(" ", "")] for row in PADDED], device=build.device)
    order = (~real).int().argsort(stable=True)  # which brings each row's real tokens to its front

    def take(tensor, positions):
        return tensor.take_along_dim(positions[..., None], 1)

    def padded_chunks(x, mask, **call):
        spread = take(x, order.argsort())
        padding = spread.where(~real[..., None], 0)
        y, routing = in_chunks(5, 1, 0, 4, 1)(spread.where(real[..., None], torch.nan), mask=real, **call)
        assert y[~real].isnan().all()
        return take(y.where(real[..., None], padding), order), take(routing, order)

    call = build.call((5, 11, 12), (2, 4), dtype=dtype, causal=True, return_routing=True)
    assert_right(call | {"mask": real.gather(1, order)}, build.name, padded_chunks)


@pytest.mark.parametrize("batch", [(), (2, 3), (70,)], ids=str)
def test_any_batch_axes(backend, batch):
    call = only_training(backend.call((*batch, 6, 8), (4,), causal=True, return_routing=True))
    assert_right(call, backend.name, in_chunks(5, 1))


def test_the_state_is_a_new_plain_tensor_of_the_latest_inputs(backend):
    call = only_training(backend.call((3, 2, 8), (2, 4), causal=True, backend=backend.name))
    state = torch.ones(3, 3, 8, device=backend.device)
    mask = torch.tensor([[True, True], [True, False], [True, True]], device=backend.device)
    call["x"][1, 1] = torch.nan
    _, new = fused_dpr(**call, mask=mask, state=state, return_state=True)
    assert torch.equal(new[::2], torch.cat([state[::2, :1], call["x"][::2]], 1))
    assert torch.equal(new[1], torch.cat([state[1, :2], call["x"][1, :1]]))
    assert (state == 1).all()
    assert type(new) is torch.Tensor
    assert new.untyped_storage().nbytes() == new.nbytes


@torch.no_grad()
def test_without_gradients_a_state_is_never_changed_and_holds_no_long_chunk():
    call = make_call((3, 40, 8), (4,), causal=True, masked=True, return_state=True)
    x, mask, state, kept = call.pop("x"), call.pop("mask"), None, []
    mask[:, [0, 1, 3]] = True
    for chunk, real in zip(x.split([1, 3, 36], 1), mask.split([1, 3, 36], 1), strict=True):
        _, state = fused_dpr(chunk, **call, mask=real, state=state)
        kept.append((state, state.clone()))
        assert state.untyped_storage().nbytes() <= 2 * state.nbytes
    assert all(torch.equal(*pair) for pair in kept)
    assert torch.equal(kept[1][0], (x * mask[..., None])[:, 1:4])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"causal": False}, ValueError, "causal is False"),
        ({"state": torch.zeros(3, 5, 24)}, ValueError, r"state has shape \[3, 5, 24\].* = \[3, 6, 24\]"),
        ({"state": torch.zeros(6, 24)}, ValueError, "state has shape"),
        ({"state": torch.zeros(3, 6, 24).half()}, TypeError, "state has dtype torch.float16"),
        ({"state": torch.zeros(3, 6, 24, device="meta")}, ValueError, "state is on device meta"),
        ({"state": (torch.zeros(3, 6, 24),)}, TypeError, "state is a tuple"),
        ({"mask": torch.ones(3, 11, dtype=torch.bool)}, ValueError, r"mask has shape .* = \[3, 5\]"),
        ({"cu_seqlens": torch.tensor([0, 5])}, ValueError, "cu_seqlens is given, but should be None"),
        ({"conv_weights": [None]}, TypeError, r"conv_weights\[0\] is a NoneType"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        fused_dpr(**make_call(causal=True, return_state=True) | change)


def test_a_state_in_one_half_type_under_autocast_to_the_other():
    call = make_call(dtype=torch.float16, causal=True, return_state=True, backend="reference")
    assert all(map(torch.equal, torch.autocast("cpu", torch.bfloat16)(fused_dpr)(**call), fused_dpr(**call)))


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = DPR(6, 4, (2, 5), causal=True, gamma=20.0, tau=3.0)

    def forward(self, x, state, mask=None):
        return self.layer.step(x, state, mask=mask)


def test_a_step_without_a_length_axis_is_refused():
    with pytest.raises(ValueError, match=r"x has shape \[3, 6\].*x\[:, None\]"):
        Step()(torch.ones(3, 6), None)


@pytest.mark.parametrize("how", ["compiled", "exported"])
@torch.no_grad()
def test_a_graph_of_a_padded_step_serves_any_padding(how):
    step = Step()
    if how == "compiled":
        graph = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        batch, length = torch.export.Dim("batch"), torch.export.Dim("length", min=1)
        example = torch.ones(7, 9, 6), torch.ones(7, 4, 6), torch.ones(7, 9, dtype=torch.bool)
        shapes = {0: batch, 1: length}, {0: batch}, {0: batch, 1: length}
        graph = torch.export.export(step, example, dynamic_shapes=shapes).module()
    for length in (5, 1):
        inputs = torch.randn(8, length, 6), torch.randn(8, 4, 6), torch.rand(8, length) < 0.5
        assert_all_close(graph(*inputs), step(*inputs), FORWARD_TOLERANCE)


def _exported(step):
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", min=1)
    example = torch.ones(7, 9, 6), torch.ones(7, 4, 6)
    return torch.export.export(step, example, dynamic_shapes=({0: batch, 1: length}, {0: batch})).module()


@pytest.mark.parametrize(
    "prepare",
    [lambda step: step, lambda step: torch.compile(step, fullgraph=True, backend="aot_eager"), _exported],
    ids=["eager", "compiled", "exported"],
)
@torch.no_grad()
def test_a_layer_steps_and_its_state_can_be_reordered(prepare):
    step, x, beams = Step(), torch.randn(3, 7, 6), torch.tensor([2, 2, 0])
    run = prepare(step)
    _, state = step.layer.step(x[:, :3])
    state, x = state[beams], torch.cat([x[beams, :3], x[:, 3:]], 1)
    for span in (slice(3, 4), slice(4, 5), slice(5, 7)):
        y, state = run(x[:, span].contiguous(), state)
        assert_all_close([y], [step.layer(x)[:, span]], FORWARD_TOLERANCE)
