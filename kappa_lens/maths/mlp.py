"""A probe with one hidden layer, fitted at many sites at once."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import gelu

from kappa_lens.maths.softmax import Examples, LinearProbe, cross_entropy, standardiser

HIDDEN = 64
PENALTY = 0.01
_STEPS, _PATIENCE, _RATE = 400, 50, 0.003


@dataclass(frozen=True)
class MlpProbe:
    """`logits = output(gelu(hidden(activation)))` in raw coordinates. Index it to pick a layer."""

    hidden: LinearProbe
    output: LinearProbe

    def __getitem__(self, site: int | tuple[int, ...]) -> "MlpProbe":
        return MlpProbe(self.hidden[site], self.output[site])

    @property
    def shape(self) -> torch.Size:
        return self.hidden.shape[:-1] + self.output.shape[-1:]

    def logits(
        self, activation: Float[Tensor, "*row d"], n_options: Int[Tensor, "*#row"] | None = None
    ) -> Float[Tensor, "*row option"]:
        return self.output.logits(gelu(self.hidden.logits(activation)), n_options)


@torch.inference_mode(False)
@torch.enable_grad()
def fit_mlp(train: Examples, validation: Examples) -> tuple[MlpProbe, Float[Tensor, " site"]]:
    """For one target. Each site keeps its step with the lowest validation loss, also returned."""
    mean, scale = standardiser(train.features)
    fitting, tuning = ((rows.features - mean) * scale for rows in (train, validation))
    train = replace(train, targets=train.targets.clone())  # they may be inference tensors
    sites, _, width = fitting.shape
    n_slots, generator = train.targets.shape[-1], torch.Generator().manual_seed(0)
    # Every site starts alike, so a probe does not depend on which are fitted with it.
    starts = (
        torch.randn(width, HIDDEN, generator=generator) * 0.1 / width**0.5,
        torch.zeros(1, HIDDEN),
        torch.randn(HIDDEN, n_slots, generator=generator) / HIDDEN**0.5,
        torch.zeros(1, n_slots),
    )
    weights = [start.to(fitting).repeat(sites, 1, 1).requires_grad_() for start in starts]

    def loss(features: Tensor, rows: Examples) -> Float[Tensor, " site"]:
        logits = gelu(features @ weights[0] + weights[1]) @ weights[2] + weights[3]
        return cross_entropy(logits.mT[:, None, None], rows).flatten()

    optimiser = torch.optim.Adam(weights, _RATE, weight_decay=PENALTY)
    best = [weight.detach().clone() for weight in weights]
    lowest, waited = fitting.new_full([sites], torch.inf), fitting.new_zeros(sites)
    for _ in range(_STEPS):
        optimiser.zero_grad()
        loss(fitting, train).sum().backward()
        optimiser.step()
        with torch.no_grad():
            better = ((now := loss(tuning, validation)) < lowest) & (waited < _PATIENCE)
            lowest, waited = now.where(better, lowest), (waited + 1) * ~better
            for kept, weight in zip(best, weights, strict=True):
                kept[better] = weight[better]
        if waited.min() >= _PATIENCE:
            break
    first = best[0] * scale.mT
    offset = (best[1] - mean.double() @ first.double()).to(first)
    return MlpProbe(LinearProbe(first, offset[:, 0]), LinearProbe(best[2], best[3][:, 0])), lowest
