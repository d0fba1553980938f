"""Uncertainty of a paired difference, where rows of one cluster are not independent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from torch import Tensor

FEW_CLUSTERS = 30
_RESAMPLES = 4000


class Gain(NamedTuple):
    """A paired difference, with its 95% interval."""

    gain: float
    gain_low: float
    gain_high: float

    def columns(self, name: str = "gain") -> dict[str, float]:
        return dict(zip((name, f"{name}_low", f"{name}_high"), self, strict=True))


def accuracy_lead(
    logits: Float[Tensor, "row option"],
    over: Float[Tensor, "row option"],
    labels: Int[Tensor, " row"],
    clusters: Sequence[int],
    seed: int,
) -> Gain:
    if logits.equal(over):  # one method against itself: there is nothing to be unsure of
        return Gain(0.0, 0.0, 0.0)
    ours, theirs = ((own.argmax(-1) == labels).double() for own in (logits, over))
    return paired_interval((ours - theirs).numpy(), clusters, seed)


def _totals(differences: ArrayLike, clusters: Sequence[int]) -> tuple[NDArray, NDArray]:
    _, cluster_of, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    return np.bincount(cluster_of, np.asarray(differences, dtype=float)), sizes


def paired_interval(differences: ArrayLike, clusters: Sequence[int], seed: int = 0) -> Gain:
    """The mean of differences in [−1, 1], and its 95% interval from resampling whole clusters.

    A percentile bootstrap is too narrow for few clusters, so it is stretched about the mean by
    the ratio of Student's interval to the normal one. The stretch fades as clusters grow.
    It also cannot draw an outcome that it has not seen, though up to 3/n of all clusters may
    have one, so each side is at least that long.
    """
    sums, sizes = _totals(differences, clusters)
    mean, count = float(sums.sum() / sizes.sum()), len(sums)
    if count < 2:
        return Gain(mean, -1.0, 1.0)
    rng = np.random.default_rng(seed)
    draws = (rng.integers(count, size=(_RESAMPLES // 8, count)) for _ in range(8))  # bounds memory
    means = np.concatenate([sums[draw].sum(1) / sizes[draw].sum(1) for draw in draws])
    stretch = np.sqrt(count / (count - 1)) * stats.t.ppf(0.975, count - 1) / stats.norm.ppf(0.975)
    below, above = (stretch * np.abs(np.quantile(means, [0.025, 0.975]) - mean)).clip(3 / count)
    return Gain(mean, float(max(mean - below, -1)), float(min(mean + above, 1)))


def standard_error(differences: ArrayLike, clusters: Sequence[int]) -> float:
    """The cluster-robust standard error of the mean."""
    sums, sizes = _totals(differences, clusters)
    deviations = sums - sizes * sums.sum() / sizes.sum()
    correction = len(sums) / max(len(sums) - 1, 1)
    return float(np.sqrt(correction * np.square(deviations).sum()) / sizes.sum())
