"""Measure how well a score picks out the wrong answers."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from kappa_lens.maths.intervals import Estimate, resampled_interval

COVERAGES = np.arange(1, 21) / 20


def auroc(scores: ArrayLike, wrong: ArrayLike, clusters: Sequence[int], seed: int) -> Estimate:
    """Estimate the chance that a wrong answer scores above a right one, with its 95% interval."""
    statistic = _Auroc(scores, wrong, clusters)
    return resampled_interval(statistic, len(set(clusters)), statistic.fewest, seed, (0, 1))


def auroc_lead(
    scores: ArrayLike, over: ArrayLike, wrong: ArrayLike, clusters: Sequence[int], seed: int
) -> Estimate:
    """Estimate how far the AUROC of `scores` exceeds that of `over`, with a paired interval."""
    ours, theirs = _Auroc(scores, wrong, clusters), _Auroc(over, wrong, clusters)
    return resampled_interval(
        lambda draws: ours(draws) - theirs(draws), len(set(clusters)), ours.fewest, seed
    )


class _Auroc:
    """Computes AUROC for many draws of clusters at once. Ties count half."""

    def __init__(self, scores: ArrayLike, wrong: ArrayLike, clusters: Sequence[int]) -> None:
        _, cluster_of = np.unique(clusters, return_inverse=True)
        _, rank_of = np.unique(scores, return_inverse=True)
        wrong = np.asarray(wrong, dtype=float)
        kinds = wrong, 1 - wrong
        self._by_rank = [csr_array((kind, (cluster_of, rank_of))) for kind in kinds]
        # The clusters that hold the rarer kind of answer.
        self.fewest = min(len(set(cluster_of[kind > 0])) for kind in kinds)

    def __call__(self, draws: NDArray) -> NDArray:
        parts = np.array_split(draws, math.ceil(len(draws) / 16))  # to bound the memory
        return np.concatenate([self._of(part) for part in parts])

    def _of(self, draws: NDArray) -> NDArray:
        counts = np.stack([np.bincount(draw, minlength=len(draw)) for draw in draws])
        wrong, right = (counts @ table for table in self._by_rank)
        ordered = (wrong * (right.cumsum(1) - right / 2)).sum(1)
        with np.errstate(invalid="ignore"):  # a draw may hold only one kind of answer
            return ordered / (wrong.sum(1) * right.sum(1))


def accuracy_by_coverage(scores: ArrayLike, wrong: ArrayLike) -> NDArray:
    """Return the accuracy on the rows with the lowest scores, at each share in `COVERAGES`.

    Rows that tie are taken in equal parts, so their order does not matter.
    """
    _, ranks, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    right = np.bincount(ranks, 1 - np.asarray(wrong, dtype=float))
    answered = COVERAGES * sizes.sum()
    return np.interp(answered, [0, *sizes.cumsum()], [0, *right.cumsum()]) / answered
