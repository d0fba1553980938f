"""Measure principal angles and CKA between subspaces of the activations, in float64."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from kappa_lens.maths.intervals import cluster_sums, drawn_counts, resampled_ends
from kappa_lens.maths.options import contrasts


def orthonormal(directions: Float[Tensor, "d n"]) -> Float[Tensor, "d rank"]:
    """Return a basis of the columns' span, without directions that are only float32 rounding."""
    left, singular, _ = torch.linalg.svd(directions.double(), full_matrices=False)
    return left[:, singular > 1e-5 * singular[0]]


def readout_basis(weight: Float[Tensor, "d option"], n_options: int) -> Float[Tensor, "d rank"]:
    """Return the k − 1 directions that a softmax over the first k = `n_options` columns reads."""
    return orthonormal(weight[:, :n_options].double() @ contrasts(n_options))


def principal_angles(
    first: Float[Tensor, "d a"], second: Float[Tensor, "d b"]
) -> Float[Tensor, " angle"]:
    """Return the principal angles between two orthonormal bases, in degrees, smallest first."""
    return torch.linalg.svdvals(first.T @ second).clamp(max=1).arccos().rad2deg()


def linear_cka(first: Float[Tensor, "row a"], second: Float[Tensor, "row b"]) -> float:
    """Return the linear centred kernel alignment (Kornblith et al. 2019)."""
    first, second = first - first.mean(0), second - second.mean(0)
    shared = (first.T @ second).square().sum()
    return (shared / ((first.T @ first).norm() * (second.T @ second).norm())).clamp(max=1).item()


def cka_band(
    first: Float[Tensor, "row a"],
    second: Float[Tensor, "row b"],
    clusters: Sequence[int],
    seed: int,
) -> tuple[float, float]:
    """Return the 95% interval of `linear_cka`, by resampling each cluster's sums and products."""
    if not first.numel() or not second.numel():
        return math.nan, math.nan
    rank = first.shape[1]
    both = torch.cat([first, second], 1)
    centred = (both - both.mean(0)).numpy()
    sums, sizes = cluster_sums(centred, clusters)
    products, _ = cluster_sums(centred[:, :, None] * centred[:, None], clusters)

    def cka(draws: NDArray) -> NDArray:
        counts = drawn_counts(draws)
        totals = counts @ sums
        rows = (counts @ sizes)[:, None, None]
        scatter = np.tensordot(counts, products, 1) - totals[:, :, None] * totals[:, None] / rows
        blocks = scatter[:, :rank, rank:], scatter[:, :rank, :rank], scatter[:, rank:, rank:]
        shared, own, other = (np.square(block).sum((1, 2)) for block in blocks)
        with np.errstate(invalid="ignore", divide="ignore"):  # a draw without any spread
            return shared / np.sqrt(own * other)

    _, low, high = resampled_ends(cka, len(sizes), seed, 0, (0, 1))
    return float(low), float(high)


def compare(
    first: Float[Tensor, "d a"], second: Float[Tensor, "d b"], activations: Float[Tensor, "row d"]
) -> tuple[float, float]:
    """Return the mean principal angle, and the CKA of the activations projected on each basis.

    Both are NaN where a basis is empty, as a probe's is on constant activations.
    """
    if not first.numel() or not second.numel():
        return math.nan, math.nan
    activations = activations.double()
    angle = principal_angles(first, second).mean().item()
    return angle, linear_cka(activations @ first, activations @ second)
