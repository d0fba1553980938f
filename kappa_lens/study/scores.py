"""The one scorer: some rows, and each method's logits on them."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompts import questions_of
from kappa_lens.maths.intervals import Estimate, mean_interval, paired_interval
from kappa_lens.maths.options import (
    Logits,
    agreement,
    commonest_slot,
    divergence,
    has_choice,
    is_right,
    margin_weights,
    weighted,
)
from kappa_lens.probing.activations import Activations

TOO_MANY_SEEN = 0.1  # the share of test questions, seen in fitting, that spoils a finding

SUFFIXES = {"knowledge_probe": "", "mlp_probe": "_mlp", "option_probe": "_option"}  # of controls
# The controls that never see the question.
BLIND = (*(f"choices_only{end}" for end in SUFFIXES.values()), "bag_of_words", "longest_option")

Name = TypeVar("Name", bound=Hashable)


class Control(NamedTuple):
    """A control's key among the scores, which the name of a user's method cannot clash with."""

    name: str


class Guess(Enum):
    """Ways to answer that read nothing. A method that beats neither has found nothing."""

    CHANCE = "chance"
    SLOT = "always picking the commonest slot"


@dataclass(frozen=True)
class Scores:
    """A score is NaN where no answer is known, or where its method overflowed on any row.

    Attributes:
        rows: With their answers and clusters.
        logits: By method. The unedited model is "base".
        seed: Seeds the intervals.
        reference: The method that AGR and KLD compare with.
        temperature: That of the reference, for KLD: one, or one a row.
        n_seen: How many of the questions were fitted on, themselves or through their kin.
        averaged: For methods of several draws, the share of draws that are right on each row.
    """

    rows: Activations
    logits: Mapping[Any, Logits]
    seed: int
    reference: str = "knowledge_probe"
    n_seen: int = 0
    averaged: Mapping[Any, Float[Tensor, " prompt"]] = field(default_factory=dict)
    temperature: float | Float[Tensor, "prompt 1"] = 1.0

    @cached_property
    def correct(self) -> dict[Hashable, Float[Tensor, " prompt"]]:
        """Of every method and `Guess`."""
        answers, n_options = self.rows.answers, self.rows.n_options
        slot = commonest_slot(answers, n_options, self.rows.option_logits.shape[1])
        chance = n_options.double().reciprocal()
        if self.has_answers:
            chance[answers < 0] = torch.nan
        logits = {**self.logits, Guess.SLOT: slot}
        right = {name: is_right(values, answers) for name, values in logits.items()}
        return {**right, **self.averaged, Guess.CHANCE: chance}

    @property
    def has_answers(self) -> bool:
        return bool((self.rows.answers >= 0).any())

    @property
    def n_questions(self) -> int:
        return len(questions_of(self.rows.prompts))

    @property
    def seen_share(self) -> float:
        return self.n_seen / self.n_questions

    def controls(self, names: Iterable[str]) -> list[Control]:
        """Those of them that were run."""
        return [Control(name) for name in names if Control(name) in self.correct]

    def overflows(self, name: Hashable) -> int:
        """The number of rows on which the method gave no finite logits."""
        return int((~has_choice(self.logits[name])).sum())

    def accuracy(self, name: Hashable) -> float:
        return self.correct[name].nanmean().item()

    def margins(self, name: Hashable) -> Float[Tensor, " prompt"]:
        """The right option's logit, less the options' mean."""
        rows = self.rows
        weights = margin_weights(rows.answers, rows.n_options, rows.option_logits.shape[1])
        return weighted(self.logits[name], weights).double()

    def margin_gain(self, name: Hashable, over: Hashable) -> Estimate:
        return mean_interval((self.margins(name) - self.margins(over)).numpy(), self.rows.clusters)

    def best(self, names: Iterable[Name]) -> Name:
        return max(names, key=self.accuracy)

    def closeness(self, name: Hashable) -> dict[str, float]:
        """AGR and KLD."""
        logits, reference = self.logits[name], self.logits[self.reference]
        calibrated = reference / self.temperature
        return {"agr": agreement(logits, reference), "kld": divergence(logits, calibrated)}

    def gain(self, name: Hashable, over: Hashable = "base") -> Estimate:
        return self._lead(name, over, self.correct[name] - self.correct[over])

    def agreement_gain(self, name: Hashable, over: Hashable = "base") -> Estimate:
        wanted = self.logits[self.reference].argmax(-1)
        ours, theirs = is_right(self.logits[name], wanted), is_right(self.logits[over], wanted)
        return self._lead(name, over, ours - theirs)

    def unbeaten_guess(self, name: Hashable) -> Guess | None:
        return next((guess for guess in Guess if not self.gain(name, guess).low > 0), None)

    def _lead(self, name: Hashable, over: Hashable, differences: Tensor) -> Estimate:
        is_itself = {name, over} <= set(self.logits) and self.logits[name].equal(self.logits[over])
        if is_itself and not differences.isnan().all():  # no sample could tell them apart
            return Estimate(0.0, 0.0, 0.0)
        return paired_interval(differences.numpy(), self.rows.clusters, self.seed)
