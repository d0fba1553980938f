"""Estimate 95% intervals where the rows of one cluster are not independent."""

import warnings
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
        """Return the three numbers as the columns `name`, `name_low` and `name_high`."""
        return dict(zip((name, f"{name}_low", f"{name}_high"), self, strict=True))

    def is_positive(self, negligible: float) -> str:
        """Answer "yes", "no" (it is below `negligible`) or "unclear". Every verdict uses this."""
        if self.low > 0:
            return "yes"
        return "no" if self.high < negligible else "unclear"

    def in_points(self) -> str:
        """Describe the estimate in percentage points."""
        value, low, high = (f"{100 * share:+.1f}" for share in self)
        return f"{value} points, 95% interval {low} to {high}"


def paired_interval(differences: ArrayLike, clusters: Sequence[int], seed: int = 0) -> Estimate:
    """Estimate the mean of differences in [−1, 1], leaving out NaN, with its 95% interval."""
    differences = np.asarray(differences, dtype=float)
    known = ~np.isnan(differences)
    if not known.any():
        return Estimate(np.nan, np.nan, np.nan)
    sums, sizes = cluster_sums(differences[known], np.asarray(clusters)[known].tolist())
    count = len(sums)
    return resampled_interval(
        lambda draws: sums[draws].sum(1) / sizes[draws].sum(1), count, count, seed
    )


def share_interval(values: ArrayLike, clusters: Sequence[int], seed: int = 0) -> Estimate:
    """Estimate the mean of values in [0, 1], such as whether each row is right."""
    estimate = paired_interval(values, clusters, seed)
    return estimate._replace(low=max(estimate.low, 0.0))


def resampled_interval(
    statistic: Callable[[NDArray], NDArray],
    count: int,
    fewest: int,
    seed: int,
    limits: tuple[float, float] = (-1.0, 1.0),
) -> Estimate:
    """Estimate a statistic with its 95% interval, by a bootstrap over clusters.

    `statistic` maps rows of drawn clusters, numbered below `count`, to one value a row.

    A percentile bootstrap is too narrow for few clusters, so it is stretched about the estimate
    by the ratio of Student's interval to the normal one. The stretch fades as clusters grow.

    Nor can it draw an outcome that it has not seen, though up to 3/n of all clusters may have
    one. So each side is at least 3/`fewest` long: the smallest sample that the statistic rests on.
    """
    value, low, high = resampled_ends(statistic, count, seed, 3 / fewest, limits)
    return Estimate(float(value), float(low), float(high))


def resampled_ends(
    statistic: Callable[[NDArray], NDArray],
    count: int,
    seed: int,
    least: float,
    limits: tuple[float, float],
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the estimate and the interval's ends for a statistic with any number of columns.

    It is the bootstrap of `resampled_interval`, with each side at least `least` long.
    """
    estimate = statistic(np.arange(count)[None])[0]
    below = above = np.full_like(estimate, np.inf)
    if count > 1:
        rng = np.random.default_rng(seed)
        # In eight chunks, to bound the memory.
        chunks = (rng.integers(count, size=(_RESAMPLES // 8, count)) for _ in range(8))
        resampled = np.concatenate(list(map(statistic, chunks)))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all NaN
            ends = np.nanquantile(resampled, [0.025, 0.975], axis=0)
        student = stats.t.ppf(0.975, count - 1) / stats.norm.ppf(0.975)
        stretch = np.sqrt(count / (count - 1)) * student
        below, above = np.maximum(stretch * np.abs(ends - estimate), least)
    return estimate, np.clip(estimate - below, *limits), np.clip(estimate + above, *limits)


def drawn_counts(draws: NDArray) -> NDArray:
    """Count how often each row of draws holds each cluster, so that sums are a matrix product."""
    rows, count = draws.shape
    places = draws + count * np.arange(rows)[:, None]
    return np.bincount(places.ravel(), minlength=draws.size).reshape(rows, count).astype(float)


def cluster_sums(values: NDArray, clusters: Sequence[int]) -> tuple[NDArray, NDArray]:
    """Return the sum of each cluster's rows, and how many rows it has."""
    _, cluster_of, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), *values.shape[1:]))
    np.add.at(sums, cluster_of, values)
    return sums, sizes


def mean_bands(
    values: ArrayLike, clusters: Sequence[int], seed: int, are_shares: bool = True
) -> tuple[NDArray, NDArray]:
    """Return the ends of each column's `share_interval`, from one set of draws.

    Rows of NaN are left out. Values that are no shares may be any size from zero up, and get no
    least width.
    """
    values = np.asarray(values, dtype=float)
    known = ~np.isnan(values).all(1)
    if not known.any():
        return values[0], values[0]
    sums, sizes = cluster_sums(values[known], np.asarray(clusters)[known].tolist())

    def means(draws: NDArray) -> NDArray:
        counts = drawn_counts(draws)
        return (counts @ sums) / (counts @ sizes)[:, None]

    least, most = (3 / len(sizes), 1.0) if are_shares else (0.0, np.inf)
    return resampled_ends(means, len(sizes), seed, least, (0.0, most))[1:]


def difference_bands(
    before: NDArray,
    clusters_before: Sequence[int],
    after: NDArray,
    clusters_after: Sequence[int],
    seed: int,
    largest: float = 1.0,
) -> tuple[NDArray, NDArray, NDArray]:
    """Return each column's mean after, less its mean before, and the ends of the 95% interval.

    The two tables must hold the same clusters, in any order and with any number of rows each.
    Both are resampled by the same draws, so for matching rows this is `paired_interval`. Rows of
    NaN are left out. `largest` bounds the difference; without a bound there is no least width.
    """
    sides = []
    for values, clusters in ((before, clusters_before), (after, clusters_after)):
        known = ~np.isnan(values).all(1)
        if not known.any():
            return values[0], values[0], values[0]
        sides.append(cluster_sums(values[known], np.asarray(clusters)[known].tolist()))

    def differences(draws: NDArray) -> NDArray:
        counts = drawn_counts(draws)
        first, second = ((counts @ sums) / (counts @ sizes)[:, None] for sums, sizes in sides)
        return second - first

    count = len(sides[0][1])
    least = 3 / count if np.isfinite(largest) else 0.0
    return resampled_ends(differences, count, seed, least, (-largest, largest))


def mean_interval(values: ArrayLike, clusters: Sequence[int]) -> Estimate:
    """Estimate the mean of unbounded values, with Student's cluster-robust 95% interval."""
    mean = float(np.asarray(values).mean())
    count = len(set(clusters))
    half_width = float(stats.t.ppf(0.975, count - 1)) * standard_error(values, clusters)
    return Estimate(mean, mean - half_width, mean + half_width)


def standard_error(differences: ArrayLike, clusters: Sequence[int]) -> float:
    """Return the cluster-robust standard error of the mean."""
    sums, sizes = cluster_sums(np.asarray(differences, dtype=float), clusters)
    deviations = sums - sizes * sums.sum() / sizes.sum()
    correction = len(sums) / max(len(sums) - 1, 1)
    return float(np.sqrt(correction * np.square(deviations).sum()) / sizes.sum())
