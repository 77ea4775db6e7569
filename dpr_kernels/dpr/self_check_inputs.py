"""The fixed calls on which a GPU kernel checks itself."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dpr_kernels.dispatch.op import Sample
from dpr_kernels.dpr.operands import Options, Params
from dpr_kernels.dpr.reference import reference

# Sequences and their length: several tiles that end inside sequences, and sequences shorter than a strip.
_BATCHES = ((23, 37), (300, 1))
# Rounding may swap two patterns whose cosines are closer than this share of their spread, d_c ** -0.5.
_CLEAR_LEAD = 0.1


def samples(sizes: tuple, options: Options, present: Sequence[bool]) -> Iterator[Sample]:
    """Everything is of order 1: at a layer's initial values a wrong kernel would pass."""
    channels, context, patterns, widths = sizes
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        values = scale * torch.randn(shape, generator=generator, device="cpu", dtype=torch.float64)
        return values.bfloat16().double()  # which every dtype holds, so `counted` stays true of them

    features, has_conv_biases = len(widths) * channels, len(present) == 9 + 2 * len(widths)
    params = Params(
        [draw(channels, 1, width, scale=width**-0.5) for width in widths],
        [draw(channels, scale=0.3) for _ in widths if has_conv_biases],
        draw(context, features, scale=features**-0.5),
        draw(context, scale=0.3) if present[-5] else None,
        draw(patterns, context),
        draw(patterns, channels),
        3 + draw(1, scale=0),
        0.75 + draw(1, scale=0),
    )
    for sequences, length in _BATCHES:
        x = draw(sequences, options.history + length, channels)
        mask = draw(*x.shape[:2]) > -0.8 if present[1] else None
        counted = None
        if (k := options.top_k) and k < patterns:
            weights = reference(x, mask, params, options._replace(top_k=None))[1].sort(descending=True).values
            lead = (weights[..., k - 1] / weights[..., k]).log() / params.tau
            counted = ~(lead < _CLEAR_LEAD * context**-0.5)  # a padded token's lead is NaN
        yield Sample((x, mask, None, *params.flat()), counted)
