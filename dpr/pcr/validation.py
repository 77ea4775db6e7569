"""Score corrections on the validation windows, each at its best strength."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpr.pcr.batches import NotFiniteError, Rows, Source
from dpr.pcr.correction import Correction
from dpr.pcr.moments import sum_moments


class Score(NamedTuple):
    alpha: float
    mse: float


@torch.no_grad()
def validate(
    validation: Source, corrections: Sequence[Correction], basis: Tensor | None = None
) -> tuple[float, list[Score]]:
    """Return the backbone's own MSE and each correction's score, from one pass. Their alphas must be 1.

    The error is |y|^2 - 2 alpha y.d + alpha^2 |d|^2, a parabola in alpha, which is kept within [0, 1].
    If the corrections are linear maps on a `basis`, one set of moments scores them all, where that takes
    fewer products. Moments cannot mask a gap, so a batch that has one is scored as it comes.
    """
    sums = torch.zeros(len(corrections), 2, dtype=torch.float64, device=validation.device)
    error, count = sums.new_zeros(()), 0
    by_moments = basis is not None and basis.shape[1] < sum(c.up.shape[:2].numel() for c in corrections)

    def unscored() -> Iterator[Rows]:
        nonlocal count
        for rows in validation:
            residual = rows.residual.flatten()
            error.add_(residual.square().sum())
            count += len(residual) if rows.observed is None else int(rows.observed.sum())
            if by_moments and rows.observed is None:
                yield rows
                continue
            for total, correction in zip(sums, corrections, strict=True):
                change = rows.masked(correction(rows.features, rows.scale)).flatten()
                total += torch.stack([residual @ change, change @ change])

    if moments := sum_moments(torch.empty(0) if basis is None else basis, unscored()):
        for total, correction in zip(sums, corrections, strict=True):
            gram, rhs = moments.normal_equations(correction.down @ moments.basis, correction.up)
            weights = correction.weights.double()
            total += torch.stack(
                [(weights * rhs).sum(), (weights[:, None] * gram * weights[..., None]).sum()]
            )
    if not count:
        raise ValueError("every validation target is missing")
    if not error.isfinite():
        raise NotFiniteError("the squares of the validation errors overflow; standardise the data")
    frozen, scores = error.item() / count, []
    for agreement, size in (sums / count).tolist():
        if agreement > 0 and 0 < size < torch.inf:
            alpha = min(agreement / size, 1.0)
            scores.append(Score(alpha, max(frozen - alpha * (2 * agreement - alpha * size), 0.0)))
        else:
            scores.append(Score(0.0, frozen))
    return frozen, scores
