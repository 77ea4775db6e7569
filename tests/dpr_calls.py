"""Random DPR calls, and the comparison of a back end with the fp64 reference."""

import torch

from dpr_kernels import fused_dpr


def make_call(shape=(3, 5, 24), widths=(3, 7), context=16, patterns=8, dtype=torch.float32, **options):
    """Keyword arguments for fused_dpr. gamma and the basis are of order 1, so that a wrong kernel shows."""
    device = options.pop("device", "cpu")
    param_dtype = options.pop("param_dtype", dtype)
    biases = options.pop("biases", True)
    generator = torch.Generator().manual_seed(options.pop("seed", 0))
    d, n = shape[-1], len(widths)

    def draw(*size, scale=1.0, mean=0.0, dtype=param_dtype):
        values = mean + scale * torch.randn(size, generator=generator)
        return values.to(device, dtype).requires_grad_()

    return {
        "x": draw(*shape, dtype=dtype),
        "conv_weights": [draw(d, 1, k, scale=k**-0.5) for k in widths],
        "conv_biases": [draw(d, scale=0.3) for _ in widths] if biases else None,
        "proj_weight": draw(context, n * d, scale=(n * d) ** -0.5),
        "proj_bias": draw(context, scale=0.3) if biases else None,
        "centroids": draw(patterns, context),
        "basis": draw(patterns, d),
        "tau": draw(1, scale=0.1, mean=3.0),
        "gamma": draw(1, scale=0.1, mean=0.8),
        **options,
    }


def named_tensors(call):
    found = {}
    for name, value in call.items():
        if isinstance(value, list):
            found |= {f"{name}[{i}]": tensor for i, tensor in enumerate(value)}
        elif isinstance(value, torch.Tensor):
            found[name] = value
    return found


def map_tensors(call, change):
    """A new call whose tensors are fresh leaves, each made by `change`."""

    def leaf(value):
        if isinstance(value, list):
            return [leaf(tensor) for tensor in value]
        if isinstance(value, torch.Tensor):
            return change(value.detach()).requires_grad_(value.requires_grad)
        return value

    return {name: leaf(value) for name, value in call.items()}


def run(call, backend, op=fused_dpr):
    """The outputs and every gradient, by name, for seeded incoming gradients."""
    result = op(**call, backend=backend)
    outputs = dict(zip(("y", "routing"), result if isinstance(result, tuple) else (result,), strict=False))
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/16 that every dtype holds exactly.
    incoming = {
        name: (torch.randint(-32, 33, out.shape, generator=generator) / 16).to(out)
        for name, out in outputs.items()
    }
    leaves = {name: t for name, t in named_tensors(call).items() if t.requires_grad}
    if not leaves:
        return outputs
    live = [name for name, out in outputs.items() if out.requires_grad]
    gradients = torch.autograd.grad(
        [outputs[name] for name in live], list(leaves.values()), [incoming[name] for name in live]
    )
    return outputs | {f"grad {name}": g for name, g in zip(leaves, gradients, strict=True)}


def exact(call):
    return run(map_tensors(call, torch.Tensor.double), "reference")


def relative_error(actual, expected):
    difference = (actual.detach().double() - expected.detach()).norm()
    return 0.0 if difference == 0 else float(difference / expected.detach().norm())
