"""Fit the portable edit's reader: a linear score of each option's last token and the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.maths.options import Logits, centered_features, masked, slot_mask
from kappa_lens.maths.softmax import Examples, fit_shared
from kappa_lens.probing.fit_site import FitSite
from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.progress import progress_bar

_DEPTHS = (0.45, 0.52, 0.6, 0.67, 0.75, 0.83)  # where options are read best, as shares of depth
_PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_AXES = 128  # principal axes, with which the solver needs about a sixth of the steps
_MOST_REPEATS = 4


def reading_layers(depth: int) -> list[int]:
    """List the layers among which validation chooses."""
    return sorted({round(share * (depth - 1)) for share in _DEPTHS})


@dataclass(frozen=True)
class OptionTokens:
    """Some prompts, with `Engine.at_options` of them at `layers`."""

    prompts: Sequence[Prompt]
    layers: Sequence[int]
    residuals: ActivationStore
    option_logits: Logits

    def __len__(self) -> int:
        return len(self.prompts)

    def select(self, rows: Sequence[int]) -> "OptionTokens":
        prompts, logits = [self.prompts[row] for row in rows], self.option_logits[list(rows)]
        return replace(
            self, prompts=prompts, residuals=self.residuals.select(rows), option_logits=logits
        )

    def split(self, name: str) -> "OptionTokens":
        return self.select([n for n, p in enumerate(self.prompts) if p.question.split == name])

    @property
    def n_options(self) -> Int[Tensor, " prompt"]:
        return torch.tensor([len(prompt.option_ids) for prompt in self.prompts], dtype=torch.long)

    @property
    def answers(self) -> Int[Tensor, " prompt"]:
        return torch.tensor([prompt.answer for prompt in self.prompts], dtype=torch.long)

    def features(self, layer: int) -> Float[Tensor, "prompt option both_tokens"]:
        """Return both tokens' residuals, less the options' mean, which cancels in the softmax."""
        both = self.residuals.layer(self.layers.index(layer)).flatten(2)
        return centered_features(both, self.n_options)


@dataclass(frozen=True)
class OptionReader:
    layer: int
    vectors: Float[Tensor, "2 d_model"]  # for the option's last token, and for the next

    @classmethod
    def of(cls, edit: PortableKappa) -> "OptionReader":
        return cls(edit.read_layer, edit.option_scorer.vectors.T)

    def scores(self, rows: OptionTokens) -> Logits:
        return masked(rows.features(self.layer) @ self.vectors.flatten(), rows.n_options)


def fit_reader(
    train: Sequence[OptionTokens],
    validation: Sequence[OptionTokens],
    site: FitSite,
    progress: bool = False,
) -> OptionReader:
    """Fit one reader for all the sets. Validation loss chooses its layer and penalty."""
    n_slots = max(int(rows.n_options.max()) for rows in (*train, *validation))
    found = []
    for layer in progress_bar(train[0].layers, "Fitting the reader", disable=not progress):
        fitted, tuned = _examples(train, layer, n_slots), _examples(validation, layer, n_slots)
        vector, loss, _ = site.fit(fit_shared, fitted, tuned, penalties=_PENALTIES, n_axes=_AXES)
        found.append((loss.item(), OptionReader(layer, vector[0].view(2, -1))))
        del fitted, tuned  # or two layers' features would be in memory at once
    return min(found, key=lambda pair: pair[0])[1]


def repeats_of(sizes: Sequence[int]) -> list[int]:
    """Say how often to count each set's rows, so that a large set does not drown the others.

    There is a limit, since a very small set would otherwise decide everything by chance.
    """
    return [min(round(max(sizes) / max(size, 1)), _MOST_REPEATS) for size in sizes]


def _examples(sets: Sequence[OptionTokens], layer: int, n_slots: int) -> Examples:
    features, answers, n_options = [], [], []
    for rows, repeats in zip(sets, repeats_of(list(map(len, sets))), strict=True):
        own = rows.features(layer)[:, :n_slots]
        own = pad(own, (0, 0, 0, n_slots - own.shape[1]))
        # Turned before they are joined, which saves a copy of them all.
        features += [rearrange(own, "prompt option d -> option prompt d")] * repeats
        answers += [rows.answers] * repeats
        n_options += [rows.n_options] * repeats
    return Examples(
        rearrange(torch.cat(features, dim=1), "option prompt d -> 1 (option prompt) d"),
        torch.eye(n_slots)[torch.cat(answers)][None],
        slot_mask(torch.cat(n_options), n_slots)[None],
    )
