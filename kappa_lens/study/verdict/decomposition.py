"""Answer "Did the model know?", by splitting the gap among what can account for it.

A probe that was given the answer key may have learned the task itself. So the only evidence is a
way to get the answer out of the model that was fitted to none of this set's answers. The manual
calls that a *witness*.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from kappa_lens.probing.kinds import Probe
from kappa_lens.study.catalogue import title_of
from kappa_lens.study.controls.combined import (
    CYCLIC,
    MODEL_PLUS_SHORTCUT,
    OTHER_FORMAT,
    OTHER_FORMAT_BLIND,
    SHORTCUT,
)
from kappa_lens.study.controls.probes import ChoicesOnly, UntrainedModel
from kappa_lens.study.methods import GENERAL_PROBE, LABEL_FREE_PROBE
from kappa_lens.study.scores import BASE, Scores
from kappa_lens.study.verdict.gap import judge_gap
from kappa_lens.study.verdict.phrases import Answer, subject

_MOST = 0.5  # of the gap, which witnesses must account for


@dataclass(frozen=True)
class GapDecomposition:
    """The parts of the gap between `probe` and the model. `format` is the best other way to ask."""

    scores: Scores
    probe: type[Probe]
    format: str

    @cached_property
    def gap(self) -> float:
        return max(self.scores.accuracy(self.probe.name) - self.scores.accuracy(BASE), 0)

    @cached_property
    def gap_verdict(self) -> str:
        """Only a gap whose verdict is "yes" is split, since the parts of noise mean nothing."""
        return judge_gap(self.scores, self.probe).answer

    @cached_property
    def said(self) -> float:
        """What the model says itself when it is asked in that way."""
        return self._clear_lead(OTHER_FORMAT.name, OTHER_FORMAT_BLIND.name)

    @cached_property
    def found_without_labels(self) -> float:
        """What a probe reads that never saw this set's answers."""
        leads = [self._clear_lead(probe, SHORTCUT.name) for probe in self._label_free_probes]
        return max(leads, default=0.0)

    @cached_property
    def taught_by(self) -> str:
        """The control that gets most from the labels, without the model's view of the question."""
        names = [
            UntrainedModel.name_for(self.probe),
            ChoicesOnly.name_for(self.probe),
            MODEL_PLUS_SHORTCUT.name,
        ]
        return self.scores.best(self.scores.among(names))

    @cached_property
    def taught(self) -> float:
        """Of what no witness accounts for, as much as that control gains over the model."""
        lead = self.scores.accuracy(self.taught_by) - self.scores.accuracy(BASE)
        return min(max(lead, 0), self.gap - max(self.said, self.found_without_labels))

    @property
    def activations_only(self) -> float:
        return max(self.gap - self.said - self.taught, 0)

    @property
    def _label_free_probes(self) -> list[str]:
        return self.scores.among([GENERAL_PROBE.name, LABEL_FREE_PROBE.name])

    def record(self) -> dict[str, Any]:
        """Return the `knew` of results.json."""
        parts = {
            "said": float(self.said),
            "activations_only": float(self.activations_only),
            "taught": float(self.taught),
            "found_without_labels": float(self.found_without_labels),
        }
        return {
            "probe": self.probe.name,
            "format": self.format,
            "taught_by": self.taught_by,
            "gap": float(self.gap),
            **(parts if self.gap_verdict == "yes" else dict.fromkeys(parts)),
        }

    def answer(self) -> Answer:
        seen = " ".join(self._describe_evidence())
        if self.gap_verdict == "no":
            return Answer("not checked", f"There is no gap to account for. {seen}")
        if self.gap_verdict == "unclear":
            return Answer("unclear", f"There is no clear gap to account for. {seen}")

        scores, evidence = self.scores, max(self.said, self.found_without_labels)
        reason = f"{self._describe_parts()} {seen}"
        if evidence:
            return Answer("yes" if evidence >= _MOST * self.gap else "partly", reason)
        is_learned = not scores.unbeaten_guess(self.taught_by) and self.taught > 0
        if is_learned and scores.gain(self.probe.name, self.taught_by).low <= 0:
            finding = "The labels give about as much without the model's knowledge."
            return Answer("no", f"{finding} {reason}")
        advice = "" if self._label_free_probes else "; --label-free may tell"
        return Answer("unclear", f"{reason} Nothing shows it without the answer key{advice}.")

    def _clear_lead(self, witness: str, blind: str) -> float:
        """Return a witness's lead over both the model and its blind counterpart, or 0 if unclear.

        The lead must hold over question texts too: where a set repeats a few of them, a model
        that happens to link one to its answer is right every time.
        """
        scores = self.scores
        texts, _ = pd.factorize(pd.Series([p.question.text for p in scores.rows.prompts]))
        by_text = replace(scores, rows=replace(scores.rows, clusters=texts.tolist()))
        if scores.unbeaten_guess(witness) or not by_text.gain(witness, blind).low > 0:
            return 0.0
        leads = [scores.gain(witness, other) for other in (BASE, blind)]
        if not all(lead.low > 0 for lead in leads):
            return 0.0
        return min(self.gap, *(lead.value for lead in leads))

    def _describe_parts(self) -> str:
        shares = self.gap, self.said, self.activations_only, self.taught
        gap, said, held, taught = (f"{100 * share:.1f}" for share in shares)
        return (
            f"Of the gap's {gap} points, the model can already say {said} in another format, only "
            f"its activations hold {held}, and the labels may have taught {taught}."
        )

    def _describe_evidence(self) -> list[str]:
        def score(name: str) -> str:
            return f"{self.scores.accuracy(name):.1%}"

        blind = "from the options alone" if self.format == CYCLIC else "under other questions"
        sentences = [
            f"{subject(self.format)} gives {score(OTHER_FORMAT.name)} "
            f"({score(OTHER_FORMAT_BLIND.name)} {blind}), and {title_of(self.taught_by)} "
            f"{score(self.taught_by)}."
        ]
        for name in self._label_free_probes:
            sentences.append(f"{subject(name)} gets {score(name)}, with none of these answers.")
        return sentences
