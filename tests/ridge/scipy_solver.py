"""The same problem, solved by SciPy."""

import itertools
import math

import numpy as np
from scipy.optimize import nnls


def by_scipy(features, target, k):
    """Non-negative least squares on each k experts. Scaled to sum to 1, its solution is the simplex's."""
    best = math.inf, None
    for support in map(list, itertools.combinations(range(len(features)), k)):
        gaps = (features[support] - target).T
        unit = np.linalg.norm(gaps, axis=0).min()
        u = nnls(np.vstack([gaps / unit, np.ones(k)]), np.append(np.zeros(len(gaps)), 1))[0]
        w = np.zeros(len(features))
        w[support] = u / u.sum()
        best = min(best, (np.square(w @ features - target).sum(), w), key=lambda pair: pair[0])
    return best
