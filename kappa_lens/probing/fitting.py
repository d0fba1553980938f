"""Fit a probe's weights at every layer, with its L2 penalty chosen on validation."""

from collections.abc import Iterator, Sequence

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from kappa_lens.maths.mlp import MlpProbe, fit_mlp
from kappa_lens.maths.options import centered_features, slot_mask
from kappa_lens.maths.softmax import (
    PENALTIES,
    Examples,
    LinearProbe,
    fit_shared,
    fit_softmax,
)
from kappa_lens.probing.activations import Activations, require_answers
from kappa_lens.utils.progress import progress_bar

_FEATURES_A_FIT = 2**22  # values; layers are fitted together up to this, which bounds memory


def by_site(values: Float[Tensor, "prompt *head d"]) -> Float[Tensor, "site prompt d"]:
    """Put one layer's sites first. A layer is one site, or one for each head."""
    return rearrange(values, "prompt ... d -> (...) prompt d")


def fit_layers(
    train: Activations,
    validation: Activations,
    targets: Sequence[str],
    penalties: Sequence[float] = PENALTIES,
    progress: bool = False,
) -> tuple[LinearProbe, Float[Tensor, "site target"], Float[Tensor, "site target"]]:
    """Fit a linear probe for each target at each site, and return them with losses and penalties.

    A target is "knowledge" for the right option, "choice" for the model's, or "distribution" for
    the model's probabilities. The probes are indexed [layer, *head, target].
    """
    fits = [
        train._site.fit(fit_softmax, *examples, penalties=penalties)
        for examples in _chunks(train, validation, targets, progress)
    ]
    weight, bias, losses, chosen = map(torch.cat, zip(*fits, strict=True))
    return _by_layer(weight, bias, train), losses, chosen


def for_target(probes: LinearProbe, target: int) -> LinearProbe:
    """Pick one target's probes from those of `fit_layers`."""
    weight, bias = probes.weight[..., target, :, :], probes.bias[..., target, :]
    return LinearProbe(weight.contiguous(), bias.contiguous(), probes.layers)


def fit_mlp_layers(train: Activations, validation: Activations, progress: bool = False) -> MlpProbe:
    """Fit a knowledge probe with a hidden layer at each site, indexed [layer, *head]."""
    fits = [
        train._site.fit(fit_mlp, *examples)
        for examples in _chunks(train, validation, ["knowledge"], progress)
    ]
    hidden_weight, hidden_bias, weight, bias, _ = map(torch.cat, zip(*fits, strict=True))
    return MlpProbe(_by_layer(hidden_weight, hidden_bias, train), _by_layer(weight, bias, train))


def fit_option_layers(
    train: Activations, validation: Activations, progress: bool = False
) -> tuple[Float[Tensor, "layer d"], Float[Tensor, " layer"]]:
    """Fit one vector a layer that scores each option, and return them with their penalties."""
    vectors, penalties = [], []
    for layer in progress_bar(train.layers, "Fitting the option probe", disable=not progress):
        fitted = option_examples(train.option_layer(layer), train)
        tuned = option_examples(validation.option_layer(layer), validation)
        vector, _, penalty = train._site.fit(fit_shared, fitted, tuned)
        vectors.append(vector)
        penalties.append(penalty)
    return torch.cat(vectors), torch.cat(penalties)


def option_examples(by_option: Float[Tensor, "prompt option d"], rows: Activations) -> Examples:
    """Lay out each option's features as `fit_shared` takes them, to learn the rows' answers."""
    require_answers(rows)
    n_slots = rows.option_logits.shape[1]
    # What a prompt's options share cancels in the softmax, and would only swell the scale.
    differences = centered_features(by_option, rows.n_options)
    features = rearrange(differences, "prompt option d -> 1 (option prompt) d")
    answers = torch.eye(n_slots)[rows.answers]
    return Examples(features, answers[None], slot_mask(rows.n_options, n_slots)[None])


def _chunks(
    train: Activations, validation: Activations, targets: Sequence[str], progress: bool
) -> Iterator[tuple[Examples, Examples]]:
    """Yield a few layers at a time, so that the whole need not fit in memory."""
    step = max(1, _FEATURES_A_FIT // train.layer(train.layers[0]).numel())

    def examples(rows: Activations, layers: Sequence[int]) -> Examples:
        features = torch.cat([by_site(rows.layer(layer)) for layer in layers])
        return Examples(features, *_targets(rows, targets))

    firsts = range(0, train.n_layers, step)
    for first in progress_bar(firsts, "Fitting probes", disable=not progress):
        layers = train.layers[first : first + step]
        yield examples(train, layers), examples(validation, layers)


def _targets(rows: Activations, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Return the distribution that each probe learns, and a mask of the slots that are in use."""
    require_answers(rows)
    logits = rows.option_logits
    one_hot = torch.eye(logits.shape[1])
    known = {
        "knowledge": (one_hot[rows.answers], rows.n_answers),
        "choice": (one_hot[logits.argmax(-1)], rows.n_options),
        "distribution": (logits.softmax(-1), rows.n_options),
    }
    targets, counts = zip(*(known[name] for name in names), strict=True)
    return torch.stack(targets), slot_mask(torch.stack(counts), logits.shape[1])


def _by_layer(weight: Tensor, bias: Tensor, rows: Activations) -> LinearProbe:
    sites = rows.shape[1:-1]
    return LinearProbe(weight.unflatten(0, sites), bias.unflatten(0, sites), rows._layers)
