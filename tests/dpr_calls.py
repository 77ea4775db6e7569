"""Random DPR calls, and the comparison of a back end with the fp64 reference."""

import warnings

import torch
import torch.nn.functional as F

from dpr_kernels import fused_dpr

OTHER_PARAMETERS = ("proj_weight", "proj_bias", "centroids", "basis", "tau", "gamma")
LAYOUT_TENSORS = ("mask", "cu_seqlens")
HALF_TYPES = (torch.float16, torch.bfloat16)
FORWARD_TOLERANCE = 1e-5
BACKWARD_TOLERANCE = 1e-4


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

    if options.pop("masked", False):  # padding on either side, and holes
        options["mask"] = (torch.rand(shape[:-1], generator=torch.Generator().manual_seed(2)) < 0.7).to(
            device
        )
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
    """All but the mask and the boundaries."""
    found = {}
    for name, value in call.items():
        if isinstance(value, list):
            found |= {f"{name}[{i}]": tensor for i, tensor in enumerate(value)}
        elif isinstance(value, torch.Tensor) and name not in LAYOUT_TENSORS:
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

    return {name: value if name in LAYOUT_TENSORS else leaf(value) for name, value in call.items()}


def only_training(call, *names):
    """A copy of the call in which only the named tensors need a gradient."""
    call = map_tensors(call, torch.clone)
    tensors = named_tensors(call)
    assert set(names) <= set(tensors)
    for name, tensor in tensors.items():
        tensor.requires_grad_(name in names)
    return call


def with_tensors(call, tensors):
    """The call with its tensors replaced, in the order of `named_tensors`."""
    remaining = iter(tensors)

    def replace(value):
        if isinstance(value, list):
            return [next(remaining) for _ in value]
        return next(remaining) if isinstance(value, torch.Tensor) else value

    return {name: value if name in LAYOUT_TENSORS else replace(value) for name, value in call.items()}


def as_function(call, backend):
    """The call as a function of its tensors alone, and those tensors."""

    def function(*tensors):
        return fused_dpr(**with_tensors(call, tensors), backend=backend)

    return function, tuple(named_tensors(call).values())


def operands(call, causal=False, return_routing=False, history=0):
    """The arguments that each of `torch.ops.dpr_kernels`' DPR ops starts with."""
    tensors = call["x"], call.get("mask"), call.get("cu_seqlens"), call["conv_weights"], call["conv_biases"]
    options = causal, call.get("top_k"), return_routing, history, None
    return *tensors, *(call[name] for name in OTHER_PARAMETERS), *options


class Layer(torch.nn.Module):
    """A module that owns a copy of a call's parameters."""

    def __init__(self, call, backend):
        super().__init__()
        call = map_tensors(call, torch.clone)
        self.weights = torch.nn.ParameterList(call.pop("conv_weights"))
        self.biases = torch.nn.ParameterList(call.pop("conv_biases"))
        self.others = torch.nn.ParameterList(call.pop(name) for name in OTHER_PARAMETERS)
        del call["x"]
        self.options = call | {"backend": backend}

    def forward(self, x):
        return fused_dpr(x, self.weights, self.biases, *list(self.others), **self.options)


def eager(x, conv_weights, conv_biases, proj_weight, proj_bias, centroids, basis, tau, gamma, **options):
    """The paper's layer, with Conv1d and wholly in x's dtype. It shares no code with the package."""

    def cast(value):
        return value.to(x.dtype) if isinstance(value, torch.Tensor) else value

    real = (
        torch.ones_like(x[..., :1], dtype=torch.bool)
        if options.get("mask") is None
        else options["mask"][..., None]
    )
    channels_first = x.masked_fill(~real, 0).reshape(-1, *x.shape[-2:]).transpose(1, 2)
    branches = []
    for weight, bias in zip(conv_weights, conv_biases or [None] * len(conv_weights), strict=True):
        channels, _, width = weight.shape
        causal = options.get("causal", False)
        padded = F.pad(channels_first, (width - 1, 0)) if causal else channels_first
        padding = "valid" if causal else "same"
        with warnings.catch_warnings(action="ignore"):  # that "same" padding copies, for an even width
            branches.append(F.conv1d(padded, cast(weight), cast(bias), padding=padding, groups=channels))
    context = F.gelu(F.linear(torch.cat(branches, 1).transpose(1, 2), cast(proj_weight), cast(proj_bias)))
    logits = cast(tau) * (F.normalize(context, dim=-1) @ F.normalize(cast(centroids), dim=-1).T)
    if options.get("top_k"):
        kth_best = logits.sort(descending=True).values[..., options["top_k"] - 1, None]
        logits = logits.masked_fill(logits < kth_best, -torch.inf)
    routing = logits.softmax(-1).reshape(*x.shape[:-1], -1) * real
    y = x * (1 + cast(gamma) * (routing @ cast(basis)))
    return (y, routing) if options.get("return_routing") else y


def run(call, backend, op=fused_dpr, seed=1):
    """The outputs and every gradient, by name, for seeded incoming gradients."""
    result = op(**call, backend=backend)
    outputs = dict(zip(("y", "routing"), result if isinstance(result, tuple) else (result,), strict=False))
    generator = torch.Generator().manual_seed(seed)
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


def exact(call, op=fused_dpr, seed=1):
    return run(map_tensors(call, torch.Tensor.double), "reference", op, seed)


def sizes_of_terms(call, around=lambda op: op):
    """The gradients of tau and gamma are sums with a term for each token. This is the L2 norm of those terms.

    Such a sum can cancel to almost nothing, so its error is measured against the larger of it and this size.
    """
    sizes = {}

    def with_one_for_each_token(x, tau, gamma, **rest):
        tokens = {"tau": (x.shape[:-2].numel(), x.shape[-2], 1), "gamma": (*x.shape[:-1], 1)}
        scalars = {"tau": tau, "gamma": gamma}
        for name, scalar in scalars.items():
            if isinstance(scalar, torch.Tensor) and scalar.requires_grad:
                scalars[name] = scalar.reshape(()).expand(tokens[name])
                scalars[name].register_hook(lambda g, name=name: sizes.update({f"grad {name}": g.norm()}))
        return eager(x, **scalars, **rest)

    exact(call, around(with_one_for_each_token))
    return sizes


def relative_error(actual, expected, size_of_terms=0.0):
    difference = (actual.detach().double() - expected.detach()).norm()
    return 0.0 if difference == 0 else float(difference / max(expected.detach().norm(), size_of_terms))


def assert_close(actual, expected, tolerance=None, sizes=None):
    """Compare two results of `run`, by default at the fp32 tolerances. `sizes` is from `sizes_of_terms`."""
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert value.shape == expected[name].shape, name
        error = relative_error(value, expected[name], (sizes or {}).get(name, 0.0))
        assert error <= (tolerance or _fp32_tolerance(name)), f"{name}: relative error {error:.2e}"


def assert_all_close(actual, expected, tolerance):
    """Compare two sequences of tensors."""
    assert_close(dict(enumerate(actual)), dict(enumerate(expected)), tolerance)


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name, value in actual.items() if not torch.equal(value, expected[name])] == []


def _fp32_tolerance(name):
    return BACKWARD_TOLERANCE if name.startswith("grad") else FORWARD_TOLERANCE


def _misses(actual, expected, eagers, autocast):
    """The results that are out of tolerance, by name. `eagers` is None where all is in fp32."""
    misses = {}
    for name, value in actual.items():
        allowed = _fp32_tolerance(name)
        if eagers and (autocast or eagers["y"].dtype in HALF_TYPES or value.dtype in HALF_TYPES):
            assert eagers[name].isfinite().all(), f"eager's own {name} is not finite, so it bounds nothing"
            allowed = max(allowed, 2 * relative_error(eagers[name], expected[name]))
        error = relative_error(value, expected[name])
        if not error <= allowed:  # so that NaN misses
            misses[name] = f"relative error {error:.2e}, allowed {allowed:.2e}"
    return misses


def assert_right(call, backend, op=fused_dpr, around=lambda op: op, autocast=None):
    """Hold every output and gradient to the fp64 reference: fp32 to fixed tolerances, half types to eager.

    `op` stands in for fused_dpr on the side under test. `around(op)` wraps the op on every side.
    The op and eager both run under any `autocast` dtype, and all results then have the half types' tolerance.
    """
    tensors = named_tensors(call)
    has_half = autocast or any(tensor.dtype in HALF_TYPES for tensor in tensors.values())

    def measure(seed):
        cast = torch.autocast(call["x"].device.type, autocast) if autocast else lambda op: op
        eagers = run(call, None, cast(around(eager)), seed) if has_half else None
        return run(call, backend, cast(around(op)), seed), exact(call, around(fused_dpr), seed), eagers

    actual, expected, eagers = first = measure(1)
    dtypes = {"y": call["x"].dtype, "routing": torch.promote_types(call["x"].dtype, torch.float32)}
    dtypes |= {f"grad {name}": tensor.dtype for name, tensor in tensors.items()}
    assert {name: (value.shape, value.dtype, value.device) for name, value in actual.items()} == {
        name: (value.shape, dtypes[name], value.device) for name, value in expected.items()
    }

    misses = _misses(actual, expected, eagers, autocast)
    if misses.keys() & {"grad tau", "grad gamma"}:
        for name, size in sizes_of_terms(call, around).items():
            if relative_error(actual[name], expected[name], size) <= BACKWARD_TOLERANCE:
                misses.pop(name, None)
    if misses and all(name.startswith("grad") and actual[name].numel() < 8 for name in misses):
        # A gradient of very few numbers, such as tau's, is a sum of signed terms. By luck it may cancel to
        # almost nothing, or eager's error in it may. So it is judged again, by the same tolerance, as one
        # vector of its values for eight incoming gradients, the one that missed among them.
        sides = zip(first, *map(measure, range(2, 9)), strict=True)
        stacked = [
            side[0] and {name: torch.stack([draw[name] for draw in side]) for name in side[0]}
            for side in sides
        ]
        misses = _misses(*stacked, autocast)
    assert not misses, misses
    return actual
