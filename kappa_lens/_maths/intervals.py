"""Uncertainty of a paired difference, where rows of one cluster are not independent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

FEW_CLUSTERS = 30
_RESAMPLES = 4000


class Estimate(NamedTuple):
    """A value, usually a paired difference, with its 95% interval."""

    value: float
    low: float
    high: float

    def columns(self, name: str = "gain") -> dict[str, float]:
        return dict(zip((name, f"{name}_low", f"{name}_high"), self, strict=True))

    def is_positive(self, negligible: float) -> str:
        """The one rule behind every verdict: yes, no (it is below `negligible`) or unclear."""
        if self.low > 0:
            return "yes"
        return "no" if self.high < negligible else "unclear"

    def in_points(self) -> str:
        value, low, high = (f"{100 * share:+.1f}" for share in self)
        return f"{value} points, 95% interval {low} to {high}"


def _totals(differences: ArrayLike, clusters: Sequence[int]) -> tuple[NDArray, NDArray]:
    _, cluster_of, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    return np.bincount(cluster_of, np.asarray(differences, dtype=float)), sizes


def paired_interval(differences: ArrayLike, clusters: Sequence[int], seed: int = 0) -> Estimate:
    """The mean of differences in [−1, 1], leaving out NaN, and its 95% interval."""
    known = ~np.isnan(differences := np.asarray(differences, dtype=float))
    if not known.any():
        return Estimate(np.nan, np.nan, np.nan)
    sums, sizes = _totals(differences[known], np.asarray(clusters)[known].tolist())
    count = len(sums)
    return resampled_interval(
        lambda draws: sums[draws].sum(1) / sizes[draws].sum(1), count, count, seed
    )


def share_interval(values: ArrayLike, clusters: Sequence[int], seed: int = 0) -> Estimate:
    """The same for values in [0, 1], such as whether each row is right."""
    estimate = paired_interval(values, clusters, seed)
    return estimate._replace(low=max(estimate.low, 0.0))


def resampled_interval(
    statistic: Callable[[NDArray], NDArray],
    count: int,
    fewest: int,
    seed: int,
    limits: tuple[float, float] = (-1.0, 1.0),
) -> Estimate:
    """`statistic` maps rows of drawn clusters, numbered below `count`, to one value a row.

    A percentile bootstrap is too narrow for few clusters, so it is stretched about the estimate
    by the ratio of Student's interval to the normal one. The stretch fades as clusters grow.

    Nor can it draw an outcome that it has not seen, though up to 3/n of all clusters may have
    one. So each side is at least 3/`fewest` long: the smallest sample that the statistic rests on.
    """
    estimate = float(statistic(np.arange(count)[None])[0])
    if count < 2:
        return Estimate(estimate, *limits)
    rng = np.random.default_rng(seed)
    chunks = (rng.integers(count, size=(_RESAMPLES // 8, count)) for _ in range(8))  # bounds memory
    ends = np.nanquantile(np.concatenate(list(map(statistic, chunks))), [0.025, 0.975])
    stretch = np.sqrt(count / (count - 1)) * stats.t.ppf(0.975, count - 1) / stats.norm.ppf(0.975)
    below, above = np.maximum(stretch * np.abs(ends - estimate), 3 / fewest)
    return Estimate(estimate, *np.clip([estimate - below, estimate + above], *limits).tolist())


def mean_interval(values: ArrayLike, clusters: Sequence[int]) -> Estimate:
    """The mean of unbounded values, such as logits, and Student's cluster-robust 95% interval."""
    mean, count = float(np.asarray(values).mean()), len(set(clusters))
    reach = float(stats.t.ppf(0.975, count - 1)) * standard_error(values, clusters)
    return Estimate(mean, mean - reach, mean + reach)


def standard_error(differences: ArrayLike, clusters: Sequence[int]) -> float:
    """The cluster-robust standard error of the mean."""
    sums, sizes = _totals(differences, clusters)
    deviations = sums - sizes * sums.sum() / sizes.sum()
    correction = len(sums) / max(len(sums) - 1, 1)
    return float(np.sqrt(correction * np.square(deviations).sum()) / sizes.sum())
