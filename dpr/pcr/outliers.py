"""A quantile forecast is judged by absolute errors, so a few large ones must not decide its correction."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dpr.pcr.batches import Rows

_SAMPLE_ROWS = 8192


def with_huber_weights(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Make a row whose error is n times the median count 1 / n. A point forecast's rows pass unchanged.

    Errors are measured in the window's scale, which leaves out the series' units. The median is that of the
    first rows, so that one pass is enough.
    """
    batches, waiting, sizes = iter(batches), [], []
    for rows in batches:
        if rows.quantiles is None:
            yield rows
            continue
        waiting.append(rows)
        sizes.append(_error_sizes(rows).flatten())
        if sum(map(len, sizes)) >= _SAMPLE_ROWS:
            break
    if not waiting:
        return
    sample = torch.cat(sizes)
    median = sample[sample > 0].median()  # NaN if there is no error
    for rows in itertools.chain(waiting, batches):
        yield rows.times((median / _error_sizes(rows)).clamp(max=1).nan_to_num(1).sqrt())


def _error_sizes(rows: Rows) -> Tensor:
    """[B, C]: the root mean square over the observed steps, over the scale."""
    steps = rows.masked(torch.ones_like(rows.residual)).sum(-1)
    sizes = (rows.residual.square().sum(-1) / steps.clamp(min=1)).sqrt()
    return sizes if rows.scale is None else sizes / rows.scale
