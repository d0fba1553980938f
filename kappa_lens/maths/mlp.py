"""Fit a probe with one hidden layer, at many sites at once."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import gelu

from kappa_lens.maths.softmax import Examples, LinearProbe, cross_entropy, standardiser

HIDDEN = 64
PENALTY = 0.01
_STEPS = 400
_PATIENCE = 50
_LEARNING_RATE = 0.003


@dataclass(frozen=True)
class MlpProbe:
    """A probe with one hidden layer. Index it to pick a layer of the model.

    It computes `logits = output(gelu(hidden(activation)))` in raw coordinates.
    """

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
        """Apply the probe. With `n_options`, slots past a row's last option hold −inf."""
        return self.output.logits(gelu(self.hidden.logits(activation)), n_options)


@torch.inference_mode(False)
@torch.enable_grad()
def fit_mlp(train: Examples, validation: Examples) -> tuple[MlpProbe, Float[Tensor, " site"]]:
    """Fit a probe for one target at each site, and return it with its validation loss.

    Each site keeps the weights of its step with the lowest validation loss.
    """
    mean, scale = standardiser(train.features)
    fitting, tuning = ((rows.features - mean) * scale for rows in (train, validation))
    train = replace(train, targets=train.targets.clone())  # they may be inference tensors
    sites, _, width = fitting.shape
    n_slots = train.targets.shape[-1]
    generator = torch.Generator().manual_seed(0)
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

    optimiser = torch.optim.Adam(weights, _LEARNING_RATE, weight_decay=PENALTY)
    best = [weight.detach().clone() for weight in weights]
    lowest = fitting.new_full([sites], torch.inf)
    waited = fitting.new_zeros(sites)  # steps since each site last improved
    for _ in range(_STEPS):
        optimiser.zero_grad()
        loss(fitting, train).sum().backward()
        optimiser.step()
        with torch.no_grad():
            current = loss(tuning, validation)
            better = (current < lowest) & (waited < _PATIENCE)
            lowest = current.where(better, lowest)
            waited = (waited + 1) * ~better
            for kept, weight in zip(best, weights, strict=True):
                kept[better] = weight[better]
        if waited.min() >= _PATIENCE:
            break

    # Fold the standardisation into the hidden layer.
    hidden_weight, hidden_bias, output_weight, output_bias = best
    hidden_weight = hidden_weight * scale.mT
    hidden_bias = (hidden_bias - mean.double() @ hidden_weight.double()).to(hidden_weight)
    hidden = LinearProbe(hidden_weight, hidden_bias[:, 0])
    output = LinearProbe(output_weight, output_bias[:, 0])
    return MlpProbe(hidden, output), lowest
