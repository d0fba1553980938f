"""Did the model know? The gap, split by what can account for it.

A probe that was given the answer key may have learned the task itself. So only a *witness* counts
as evidence: a way to get the answer out of the model that was fitted to none of this set's
answers.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from kappa_lens.maths.intervals import Estimate
from kappa_lens.study.scores import SUFFIXES, Control, Scores
from kappa_lens.study.verdict.phrases import CONTROL_TITLES, TITLES, Answer, opening

_MOST = 0.5  # of the gap, which witnesses must account for
_FORMAT, _BLIND_FORMAT = Control("other_format"), Control("other_format_blind")


@dataclass(frozen=True)
class GapDecomposition:
    """Of the gap between `probe` and the model. `format` names the best other way of asking."""

    scores: Scores
    probe: str
    format: str

    @cached_property
    def gap(self) -> float:
        return max(self.scores.accuracy(self.probe) - self.scores.accuracy("base"), 0)

    @cached_property
    def said(self) -> float:
        """What the model says itself when asked in that way."""
        return self._witnessed(_FORMAT, _BLIND_FORMAT)

    @cached_property
    def found_without_labels(self) -> float:
        """What a probe reads that never saw this set's answers."""
        return max((self._witnessed(p, Control("shortcut")) for p in self._keyless), default=0.0)

    @property
    def _keyless(self) -> list[str]:
        return [
            name for name in ("general_probe", "label_free_probe") if name in self.scores.logits
        ]

    @cached_property
    def teacher(self) -> Control:
        """The best that the labels give without what the model makes of the question."""
        suffix = SUFFIXES[self.probe]
        names = f"untrained_model{suffix}", f"choices_only{suffix}", "model_plus_shortcut"
        return self.scores.best(self.scores.controls(names))

    @cached_property
    def taught(self) -> float:
        """Of what no witness accounts for, as much as the teacher gains over the model."""
        lead = self.scores.accuracy(self.teacher) - self.scores.accuracy("base")
        return min(max(lead, 0), self.gap - max(self.said, self.found_without_labels))

    @property
    def activations_only(self) -> float:
        return max(self.gap - self.said - self.taught, 0)

    def record(self) -> dict[str, Any]:
        shares = ("gap", "said", "activations_only", "taught", "found_without_labels")
        names = {"probe": self.probe, "format": self.format, "taught_by": self.teacher.name}
        return names | {share: float(getattr(self, share)) for share in shares}

    def answer(self) -> Answer:
        scores, evidence = self.scores, max(self.said, self.found_without_labels)
        reason = " ".join(filter(None, [self._split(), *self._evidence()]))
        if evidence:
            return "yes" if evidence >= _MOST * self.gap else "partly", reason
        is_learned = not scores.unbeaten_guess(self.teacher) and self.taught > 0
        if is_learned and scores.gain(self.probe, self.teacher).low <= 0:
            return "no", f"The labels give about as much without the model's knowledge. {reason}"
        advice = "" if self._keyless else "; --label-free may tell"
        return "unclear", f"{reason} Nothing shows it without the answer key{advice}."

    def _witnessed(self, witness: Hashable, blind: Hashable) -> float:
        """Its lead over both the model and its blind counterpart, if that is clear; else 0.

        The lead must hold over question texts too: where a set repeats a few of them, a model
        that happens to link one to its answer is right every time.
        """
        scores = self.scores
        texts = pd.factorize(pd.Series([p.question.text for p in scores.rows.prompts]))[0].tolist()
        by_text = replace(scores, rows=replace(scores.rows, clusters=texts))
        leads: list[Estimate] = [scores.gain(witness, other) for other in ("base", blind)]
        if scores.unbeaten_guess(witness) or not by_text.gain(witness, blind).low > 0:
            return 0.0
        is_clear = all(lead.low > 0 for lead in leads)
        return min(self.gap, *(lead.value for lead in leads)) if is_clear else 0.0

    def _split(self) -> str:
        if not self.gap:
            return ""
        shares = self.gap, self.said, self.activations_only, self.taught
        gap, said, held, taught = (f"{100 * share:.1f}" for share in shares)
        return (
            f"Of the gap's {gap} points, the model can already say {said} in another format, only "
            f"its activations hold {held}, and the labels may have taught {taught}."
        )

    def _evidence(self) -> list[str]:
        def score(name: Hashable) -> str:
            return f"{self.scores.accuracy(name):.1%}"

        blind = "from the options alone" if self.format == "cyclic" else "under other questions"
        found = [
            f"{opening(CONTROL_TITLES[self.format])} gives {score(_FORMAT)} "
            f"({score(_BLIND_FORMAT)} {blind}), and {CONTROL_TITLES[self.teacher.name]} "
            f"{score(self.teacher)}."
        ]
        return found + [f"{opening(TITLES[name])} gets {score(name)}." for name in self._keyless]
