"""Fit a temperature that makes a classifier as sure as it is right.

Penalties are tried in steps of ten, and each step changes a probe's confidence far more than its
choices. KLD would show those steps as if they were the model's.
"""

import math

import torch
from jaxtyping import Float, Int
from scipy.optimize import minimize_scalar
from torch import Tensor

_WIDEST = math.log(100)


def fit_temperature(logits: Float[Tensor, "row option"], labels: Int[Tensor, " row"]) -> float:
    """Return the divisor of the logits, from 0.01 to 100, that gives the lowest cross-entropy.

    As in Platt scaling, labels are smoothed by Laplace's rule; otherwise a probe that makes no
    mistake on these rows would be made infinitely sure.
    """
    valid, rows = logits > -torch.inf, len(labels)
    counts = rows * torch.eye(logits.shape[1]).double()[labels] + valid
    targets = counts / counts.sum(-1, keepdim=True)

    def loss(log_temperature: float) -> float:
        log_p = (logits.double() / math.exp(log_temperature)).log_softmax(-1)
        return -(targets * log_p)[valid].sum().item()

    best = minimize_scalar(loss, bounds=(-_WIDEST, _WIDEST), method="bounded")
    return float(f"{math.exp(best.x):.4g}")
