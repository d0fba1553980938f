"""KAPPA's closed form (Park, Pyun and Jo 2026).

    h' = h + W (Wᵀ W)⁻¹ (α·z_know + β·sign(z_know) − z_pred)

is the smallest change that gives the prediction probe W the target logits. A softmax fixes only
k − 1 directions, so Wᵀ W is singular: we solve in a basis of contrasts, and the target is met up
to a constant.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens._maths.options import centered, contrasts


def write_matrix(weight: Float[Tensor, "d option"]) -> Float[Tensor, "option d"]:
    """The map from wanted logit changes to the edit, in float64."""
    basis = contrasts(weight.shape[1])
    return basis @ torch.linalg.pinv(weight.double() @ basis, rtol=1e-5)


def write_matrices(weight: Float[Tensor, "d option"]) -> Float[Tensor, "n_options option d"]:
    """For each option count k, at index k − 2."""
    width, n_slots = weight.shape
    writes = torch.zeros(n_slots - 1, n_slots, width, dtype=torch.float64)
    for k in range(2, n_slots + 1):
        writes[k - 2, :k] = write_matrix(weight[:, :k])
    return writes


def target_logits(
    knowledge: Float[Tensor, "*row option"],
    n_options: Int[Tensor, "*#row"],
    alpha: float,
    beta: float,
) -> Float[Tensor, "*row option"]:
    knowledge = centered(knowledge, n_options)
    return alpha * knowledge + beta * knowledge.sign()
