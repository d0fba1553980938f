"""Score methods on the same rows: accuracy, AGR, KLD and paired intervals.

A probe, an edit, a baseline and a control are all methods here, each with one `Result`.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompts import questions_of
from kappa_lens.edits.base import Candidate
from kappa_lens.engine import Outcome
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
from kappa_lens.probing.kinds import KnowledgeProbe

BASE = "base"  # the unedited model
# Two ways to answer that read nothing. A method that beats neither has found nothing.
CHANCE, COMMONEST_SLOT = "chance", "commonest_slot"
TOO_MANY_SEEN = 0.1  # the share of test questions, seen in fitting, that spoils a finding

Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True)
class Result:
    """How one method did on some rows.

    Attributes:
        correct: 1 or 0 for each row, or the share of right draws for a method that has several.
            It is NaN where no answer is known, and everywhere if the method overflowed.
        logits: Over the options. A method of several draws has none.
        candidate: The edit or rescoring that gave them.
        outcome: What else the model did under an edit.
        validation_logits: The same method's on the validation rows, for later choices.
        stands_for: For the best of several methods, the name of the one that validation chose.
    """

    correct: Float[Tensor, " prompt"]
    logits: Logits | None = None
    candidate: Candidate | None = None
    outcome: Outcome | None = None
    validation_logits: Logits | None = None
    stands_for: str | None = None

    @classmethod
    def of(cls, logits: Logits, rows: Activations, **details: Any) -> "Result":
        return cls(is_right(logits, rows.answers), logits, **details)

    @property
    def accuracy(self) -> float:
        return self.correct.nanmean().item()

    @property
    def settings(self) -> Mapping[str, Any]:
        return {} if self.candidate is None else self.candidate.settings

    @property
    def size(self) -> float:
        """The edit's norm over the residual's, summed over its layers."""
        return self.outcome.edit_norms.sum(-1).mean().item() if self.outcome else 0.0

    def side_effects(self) -> dict[str, Any]:
        if self.outcome is None:
            return {"edit_norm": None, "option_mass": None}
        return {"edit_norm": self.size, "option_mass": self.outcome.option_mass.mean().item()}


@dataclass(frozen=True)
class Scores:
    """Some rows, and each method's result on them.

    Attributes:
        rows: With their answers and clusters.
        results: By method.
        seed: Seeds the intervals.
        reference: The method that AGR and KLD compare with.
        temperature: That of the reference, for KLD: one, or one a row.
        n_seen: How many of the questions were fitted on, themselves or through their group.
    """

    rows: Activations
    results: Mapping[Any, Result]
    seed: int
    reference: str = KnowledgeProbe.name
    temperature: float | Float[Tensor, "prompt 1"] = 1.0
    n_seen: int = 0

    @classmethod
    def of(
        cls, rows: Activations, logits: Mapping[Any, Logits], seed: int, **details: Any
    ) -> "Scores":
        """Score methods of which only the logits are known."""
        results = {name: Result.of(own, rows) for name, own in logits.items()}
        return cls(rows, results, seed, **details)

    def with_results(self, results: Mapping[str, Result]) -> "Scores":
        return replace(self, results={**self.results, **results})

    @cached_property
    def logits(self) -> dict[Any, Logits]:
        """By method, for those that have any."""
        pairs = self.results.items()
        return {name: result.logits for name, result in pairs if result.logits is not None}

    @cached_property
    def correct(self) -> dict[Any, Float[Tensor, " prompt"]]:
        """By method, and for the two guesses."""
        answers, n_options = self.rows.answers, self.rows.n_options
        slot = commonest_slot(answers, n_options, self.rows.option_logits.shape[1])
        chance = n_options.double().reciprocal()
        if self.has_answers:
            chance[answers < 0] = torch.nan
        guesses = {CHANCE: chance, COMMONEST_SLOT: is_right(slot, answers)}
        return guesses | {name: result.correct for name, result in self.results.items()}

    @property
    def has_answers(self) -> bool:
        return bool((self.rows.answers >= 0).any())

    @property
    def n_questions(self) -> int:
        return len(questions_of(self.rows.prompts))

    @property
    def seen_share(self) -> float:
        return self.n_seen / self.n_questions

    def among(self, names: Iterable[str]) -> list[str]:
        """List those of the methods that were run."""
        return [name for name in names if name in self.results]

    def best(self, names: Iterable[Name]) -> Name:
        """Return the most accurate of the methods, and the first of any that tie."""
        return max(names, key=self.accuracy)

    def overflows(self, name: Hashable) -> int:
        """Count the rows on which the method gave no finite logits."""
        return int((~has_choice(self.logits[name])).sum())

    def accuracy(self, name: Hashable) -> float:
        return self.correct[name].nanmean().item()

    def closeness(self, name: Hashable) -> dict[str, float]:
        """Return the method's AGR and KLD."""
        logits, reference = self.logits[name], self.logits[self.reference]
        calibrated = reference / self.temperature
        return {"agr": agreement(logits, reference), "kld": divergence(logits, calibrated)}

    def margins(self, name: Hashable) -> Float[Tensor, " prompt"]:
        """Return the right option's logit, less the options' mean."""
        rows = self.rows
        weights = margin_weights(rows.answers, rows.n_options, rows.option_logits.shape[1])
        return weighted(self.logits[name], weights).double()

    def gain(self, name: Hashable, over: Hashable = BASE) -> Estimate:
        """Estimate the paired difference in accuracy."""
        return self._lead(name, over, self.correct[name] - self.correct[over])

    def agreement_gain(self, name: Hashable, over: Hashable = BASE) -> Estimate:
        """Estimate the paired difference in AGR."""
        wanted = self.logits[self.reference].argmax(-1)
        ours, theirs = is_right(self.logits[name], wanted), is_right(self.logits[over], wanted)
        return self._lead(name, over, ours - theirs)

    def margin_gain(self, name: Hashable, over: Hashable) -> Estimate:
        """Estimate the paired difference in margins."""
        differences = self.margins(name) - self.margins(over)
        return mean_interval(differences.numpy(), self.rows.clusters)

    def unbeaten_guess(self, name: Hashable) -> str | None:
        """Return a guess that the method does not clearly beat, if there is one."""
        for guess in (CHANCE, COMMONEST_SLOT):
            if not self.gain(name, guess).low > 0:
                return guess
        return None

    def _lead(self, name: Hashable, over: Hashable, differences: Tensor) -> Estimate:
        is_itself = {name, over} <= set(self.logits) and self.logits[name].equal(self.logits[over])
        if is_itself and not differences.isnan().all():  # no sample could tell them apart
            return Estimate(0.0, 0.0, 0.0)
        return paired_interval(differences.numpy(), self.rows.clusters, self.seed)
