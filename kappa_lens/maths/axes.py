"""Find the principal axes of some features, along which the probes' solver converges quickly."""

import torch
from jaxtyping import Float
from torch import Tensor


def principal_axes(
    features: Float[Tensor, "site row d"],
) -> tuple[Float[Tensor, "site d axis"], Float[Tensor, "site axis"]]:
    """Return the features' principal axes and their variances, from the smaller Gram matrix.

    The solution lies in the rows' span, so nothing is lost.
    """
    rows, width = features.shape[1:]
    gram = features @ features.mT if rows < width else features.mT @ features
    squares, vectors = torch.linalg.eigh(gram.cpu().double() if gram.is_mps else gram.double())
    real = squares > torch.finfo(features.dtype).eps * squares[:, -1:]
    squares, vectors = (squares * real).to(features), (vectors * real[:, None]).to(features)
    if rows < width:
        vectors = features.mT @ (vectors * squares.clamp(min=1e-20).rsqrt()[:, None])
    return vectors, squares / rows


def leading_axes(features: Float[Tensor, "site row d"], count: int) -> Float[Tensor, "site d axis"]:
    """Approximate the first `count` principal axes, in far less time than all of them take.

    They are orthonormal, but for those beyond the features' rank, which are zero. This is one
    step of subspace iteration from a sample of the rows, so nothing is drawn at random.
    """
    rows = features.shape[1]
    sample = features[:, torch.linspace(0, rows - 1, min(count, rows)).long()]
    mixtures, _ = principal_axes(sample @ features.mT)
    axes, _ = principal_axes(mixtures.mT @ features)
    return axes
