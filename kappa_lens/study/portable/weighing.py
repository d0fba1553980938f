"""Weigh the reader against the model on validation, and find where the edit must stand back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from kappa_lens.data.splits import clusters
from kappa_lens.edits.option_lists.transcript import FoundQuestion
from kappa_lens.edits.option_lists.wording import CANNOT_TELL, NEGATED, NUMERIC
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import found_in
from kappa_lens.maths.intervals import paired_interval, standard_error
from kappa_lens.maths.options import Logits, centered, masked
from kappa_lens.study.portable.option_reader import OptionReader, OptionTokens, repeats_of

GENERAL = "the general set"
_RIDGE = 1e-3  # keeps the weights finite where validation has no mistake
_FEWEST = 10  # prompts of a kind, below which validation says nothing about it


@dataclass(frozen=True)
class Evidence:
    """What the model and the reader say of some prompts, and what an edit finds in them."""

    rows: OptionTokens
    scores: Logits
    found: Sequence[FoundQuestion | None]

    @classmethod
    def of(cls, edit: PortableKappa, rows: OptionTokens) -> "Evidence":
        reader = OptionReader.of(edit)
        found = [found_in(replace(edit, avoids=()), prompt) for prompt in rows.prompts]
        usable = [
            question
            if isinstance(question, FoundQuestion) and len(question.ends) == count
            else None
            for question, count in zip(found, rows.n_options.tolist(), strict=True)
        ]
        return cls(rows, reader.scores(rows), usable)

    def of_kind(self, kind: str) -> Bool[Tensor, " prompt"]:
        return torch.tensor(
            [q is not None and kind in q.kinds for q in self.found], dtype=torch.bool
        )

    @property
    def is_found(self) -> Bool[Tensor, " prompt"]:
        return torch.tensor([question is not None for question in self.found], dtype=torch.bool)

    @property
    def clusters(self) -> list[int]:
        return clusters([prompt.question for prompt in self.rows.prompts])

    def logits(self, edit: PortableKappa) -> Logits:
        """Return the labels' logits under the edit, up to a constant."""
        own, counts = self.rows.option_logits, self.rows.n_options
        model, reader = centered(own, counts), centered(self.scores, counts)
        mixed = edit.model_weight * model + edit.alpha * reader
        acts = [q is not None and q.kinds.isdisjoint(edit.avoids) for q in self.found]
        acts_on = torch.tensor(acts)[:, None] & bool(edit.alpha)
        return masked(mixed, counts).where(acts_on, own)

    def gains(self, edit: PortableKappa) -> Float[Tensor, " prompt"]:
        """Return +1 where the edit fixes an answer, and −1 where it breaks one."""
        edited, own = self.logits(edit).argmax(-1), self.rows.option_logits.argmax(-1)
        return (edited == self.rows.answers).double() - (own == self.rows.answers).double()


def weighed(
    edit: PortableKappa, validation: Mapping[str, OptionTokens], alphas: Sequence[float] = ()
) -> PortableKappa:
    """Give an edit its two weights, the kinds of question that it avoids, and its gains.

    It becomes empty unless it clearly helps on some set, and clearly harms none.
    """
    sets = {name: Evidence.of(edit, rows) for name, rows in validation.items()}
    # A set on which the model does worse than chance would take its weight to zero, and so throw
    # its answers away on every other question too.
    least_model_weight = 0.0
    if GENERAL in sets and len(sets) > 1:
        _, least_model_weight = _weights([sets[GENERAL]])
    alpha, model_weight = _weights(list(sets.values()), alphas, least_model_weight)
    edit = replace(edit, alpha=alpha, model_weight=model_weight, avoids=())
    edit = replace(edit, avoids=_kinds_to_avoid(edit, sets))
    gains = {name: evidence.gains(edit) for name, evidence in sets.items()}
    leads = [_lead(gains[name], evidence.clusters) for name, evidence in sets.items()]
    if max(leads) <= 1 or min(leads) < -1:
        return replace(edit, alpha=0.0, model_weight=1.0)
    record = {name: gain_record(gains[name], each.rows) for name, each in sets.items()}
    return replace(edit, validation=record)


def gain_record(gains: Float[Tensor, " prompt"], rows: Any) -> dict[str, float]:
    """Make an entry of `PortableKappa.validation`, from the gains on the prompts of `rows`."""
    questions = [prompt.question for prompt in rows.prompts]
    gain = paired_interval(gains.numpy(), clusters(questions))
    return {"questions": len({id(question) for question in questions})} | gain.columns()


def _weights(
    sets: Sequence[Evidence], alphas: Sequence[float] = (), least_model_weight: float = 0.0
) -> tuple[float, float]:
    """Fit the reader's weight and the model's, by log loss. With `alphas`, the model's is 1."""
    n_slots, parts = max(each.scores.shape[1] for each in sets), []
    for each, repeats in zip(sets, repeats_of([len(each.rows) for each in sets]), strict=True):
        counts, usual = each.rows.n_options, each.is_found & ~each.of_kind(NEGATED)
        both = torch.stack(
            [centered(z, counts) for z in (each.scores, each.rows.option_logits)], -1
        )
        both = pad(both, (0, 0, 0, n_slots - both.shape[1])).double()
        parts += [(both[usual], each.rows.answers[usual], counts[usual])] * repeats
    features, answers, counts = map(torch.cat, zip(*parts, strict=True))
    if not len(features):
        return 0.0, 1.0

    def loss(weights: Any) -> float:
        logits = masked(features @ torch.as_tensor(weights, dtype=torch.float64), counts)
        return cross_entropy(logits, answers).item() + _RIDGE / 2 * np.square(weights).sum()

    if alphas:
        return float(min(alphas, key=lambda alpha: loss([alpha, 1.0]))), 1.0
    bounds = [(0, None), (least_model_weight, None)]
    alpha, model_weight = minimize(loss, [1.0, 1.0], bounds=bounds).x
    return round(float(alpha), 3), round(float(model_weight), 3)


def _kinds_to_avoid(edit: PortableKappa, sets: Mapping[str, Evidence]) -> list[str]:
    def lead_on(kind: str, names: Sequence[str]) -> float:
        """Return the lead of acting on that kind over avoiding it, in the sets of those names."""
        wary, gains, groups = replace(edit, avoids=[kind]), [], list[Any]()
        for name in names:
            each, chosen = sets[name], sets[name].of_kind(kind)
            gains.append((each.gains(edit) - each.gains(wary))[chosen])
            groups += [(name, c) for c, holds in zip(each.clusters, chosen, strict=True) if holds]
        return _lead(torch.cat(gains), groups) if len(groups) >= _FEWEST else 0.0

    every, own = list(sets), [name for name in sets if name != GENERAL]
    acts_on = {
        # Most readers are blind to "not", so it must win here, and lose on no set.
        NEGATED: lead_on(NEGATED, every) > 1 and all(lead_on(NEGATED, [n]) >= 0 for n in every),
        NUMERIC: lead_on(NUMERIC, every) >= 0,
        # How often that option is right differs too much between sets for ours to speak for others.
        CANNOT_TELL: lead_on(CANNOT_TELL, own) > 1,
    }
    return [kind for kind, acts in acts_on.items() if not acts]


def _lead(gains: Float[Tensor, " prompt"], groups: Sequence[Any]) -> float:
    """Return the mean gain, in standard errors."""
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    error = standard_error(gains.numpy(), [numbers[group] for group in groups])
    return gains.mean().item() / max(error, 1e-9)
