"""The option probe: one vector a layer, which scores each option at the option's own last token.

It has no slots, so neither the symbols nor the number of options enter.
"""

from collections.abc import Sequence

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from kappa_lens.maths.options import Logits, accuracy, centered, masked, slot_mask
from kappa_lens.maths.softmax import Examples, fit_on, fit_shared
from kappa_lens.probing.activations import Activations, require_answers
from kappa_lens.utils.progress import progress_bar


def fit_option_probe(
    train: Activations, validation: Activations, progress: bool = False
) -> tuple[Float[Tensor, "layer d"], pd.DataFrame]:
    """The vectors, and each one's accuracy, loss and chosen penalty on validation."""
    vectors, records = [], []
    for layer in progress_bar(
        range(train.n_layers), "Fitting the option probe", disable=not progress
    ):
        fitted, tuned = (option_examples(r.option_layer(layer), r) for r in (train, validation))
        vector, loss, penalty = fit_on(train._device, fit_shared, fitted, tuned)
        vectors.append(vector[0].cpu())
        logits = score_options(vectors[-1], validation, layer)
        records.append(
            {
                "option_accuracy": accuracy(logits, validation.answers),
                "option_loss": loss.item(),
                "option_penalty": float(f"{penalty.item():.3g}"),
            }
        )
    return torch.stack(vectors), pd.DataFrame(records)


def score_options(vector: Float[Tensor, " d"], rows: Activations, layer: int) -> Logits:
    return masked(centered(rows.option_layer(layer) @ vector, rows.n_options), rows.n_options)


def best_option_layer(validation: pd.DataFrame, among: Sequence[int] | None = None) -> int:
    """By loss, which tells layers apart on fewer questions than accuracy does."""
    losses = validation["option_loss"]
    return int((losses if among is None else losses.iloc[list(among)]).idxmin())


def option_examples(by_option: Float[Tensor, "prompt option d"], rows: Activations) -> Examples:
    """What `fit_shared` takes, to learn the rows' answers from each option's features."""
    require_answers(rows)
    n_slots = rows.option_logits.shape[1]
    # What a prompt's options share cancels in the softmax, and would only swell the scale.
    differences = centered(by_option.mT, rows.n_options[:, None])
    features = rearrange(differences, "prompt d option -> (option prompt) d")
    parts = features, torch.eye(n_slots)[rows.answers], slot_mask(rows.n_options, n_slots)
    return Examples(*(part[None] for part in parts))
