"""`python -m tests.release.awkward_calls COUNT` makes that many seeded calls of each op, on the CPU.

The sanitizers are the judges here; the contract checks the values.
"""

import random
import sys

import torch

from dpr_kernels import fused_dpr, sparse_ridge_solve
from dpr_kernels.ridge.operands import count_supports
from dpr_kernels.runtime import cpu
from tests.contract.layouts import LAYOUTS, with_incoming
from tests.dpr_calls import HALF_TYPES, make_call, named_tensors, run, with_tensors
from tests.ridge import problems

draw = random.Random(0)


def size(most):
    """Any size, with small ones and the edges of vectors and tiles favoured."""
    edges = [edge + step for edge in (4, 8, 16, 32, 64, 96, 128, 192, 256) for step in (-1, 0, 1)]
    return min(most, draw.choice([1, draw.randint(1, 8), draw.randint(1, most), draw.choice(edges)]))


def coin(chance=0.5):
    return draw.random() < chance


def expanded(tensor):
    return tensor[tuple(slice(1 if coin() else None) for _ in tensor.shape)].clone().expand(tensor.shape)


def any_layout(tensor):
    """A clone ends where its allocation does, so it shows the smallest overrun."""
    return draw.choice([*LAYOUTS, expanded])(tensor) if coin() else tensor.clone()


def dpr_call():
    dtypes = [torch.float32, *HALF_TYPES]
    length, channels, context, patterns = size(260), size(600), size(140), size(40)
    widths = [size(70 if coin(0.1) else 15) for _ in range(draw.choice([1, 1, 2, 2, 3, 8]))]
    work_per_token = channels * (len(widths) * context + patterns + sum(widths)) + 50 * (context + patterns)
    tokens = max(1, min(600, 4_000_000 // work_per_token))
    shape = size(max(1, tokens // length)), min(length, tokens), channels
    if coin(0.004):  # more tokens than a thread takes in one part
        shape, widths, context, patterns = (2, 33_001, 2), [2], 2, 2
    elif coin(0.012):  # weights that the threads share, with few tokens or many
        shape, widths, context = (
            (draw.choice([1, 4, 11]), 37, draw.choice([131, 517])),
            [size(5), 1],
            draw.choice([253, 256]),
        )
    options = {"biases": coin(0.8), "causal": coin(), "return_routing": coin()}
    options |= {"masked": coin(0.3), "top_k": size(patterns) if coin(0.3) else None}
    call = make_call(shape, widths, context, patterns, **options)
    if options["causal"] and max(widths) > 1 and coin():
        call["state"] = torch.ones(shape[0], max(widths) - 1, shape[2])
    elif shape[0] == 1 and coin():
        starts = sorted(draw.randint(0, shape[1]) for _ in range(size(300) - 1))
        call["cu_seqlens"] = torch.tensor([0, *starts, shape[1]]).to(draw.choice([torch.int32, torch.int64]))
    trained = draw.choice([0, 0.2, 0.8, 1, 1])
    tensors = [any_layout(tensor.detach().to(draw.choice(dtypes))) for tensor in named_tensors(call).values()]
    if "state" in call:  # the last tensor, which must have x's dtype
        tensors[-1] = tensors[-1].to(tensors[0].dtype)
    return with_tensors(call, [tensor.requires_grad_(coin(trained)) for tensor in tensors])


def ridge_call():
    experts = size(130 if coin() else 14)
    k = size(max(k for k in range(1, experts + 1) if count_supports(experts, k) < 20_000))
    count = size(max(2, 10_000 // (count_supports(experts, k) + experts**2)))
    dtypes = [torch.float32, torch.float64]
    call = problems.make_call((count,), experts, k, seed=draw.randrange(1000))
    if experts >= 5 and coin(0.2):
        chosen = draw.sample(list(problems.hard_problems(experts).items()), min(count, 10))
        call["gram"], call["rhs"] = problems.stacked(dict(chosen))
    dtype = draw.choice(dtypes)
    tensors = {"gram": call["gram"].to(dtype), "rhs": call["rhs"].to(dtype)}
    if coin():
        tensors["ridge"] = call["ridge"][: len(call["rhs"])].to(draw.choice(dtypes))
    if coin(0.2):
        poisoned = draw.choice(list(tensors.values())).detach().view(-1)
        poisoned[draw.randrange(len(poisoned))] = draw.choice([torch.nan, torch.inf, -1e30, 3e38])
    return {name: any_layout(t.detach()).requires_grad_(coin(0.8)) for name, t in tensors.items()} | {"k": k}


if __name__ == "__main__":
    cpu.KEPT_FLOATS = 0  # a kept workspace would hide overruns, and keep the last call's poisoned gaps
    cpu.bf16_products = True  # builds and CPUs without them take no notice
    ops = (dpr_call, run, fused_dpr), (ridge_call, problems.run, sparse_ridge_solve)
    for draw_call, forward_and_backward, op in ops * int(sys.argv[1]):
        torch.set_num_threads(1)
        call = draw_call()
        torch.set_num_threads(draw.choice([1, 1, 2, 3, 7]))
        forward_and_backward(call, "cpu", with_incoming(any_layout)(op))
