"""Pair each rotation of a question with the next, which differs only in the answer's slot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kappa_lens.analysis.causal.sweep import CausalSweep, right_margins
from kappa_lens.data.checks import describe_questions
from kappa_lens.data.prompts import Prompt, is_pinned
from kappa_lens.engine import Batch, Donors, Patcher
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.disk.shards import Values
from kappa_lens.utils.errors import KappaLensError, warn


@dataclass(frozen=True)
class RotationPairs:
    """Every rotation of every question. A prompt's *donor* is the next rotation."""

    sweep: CausalSweep
    prompts: Sequence[Prompt]

    @classmethod
    def of(cls, sweep: CausalSweep) -> "RotationPairs":
        """Pair the sweep's questions, leaving out those that cannot be rotated."""
        questions = [question for question in sweep.questions if not is_pinned(question)]
        if not questions:
            raise KappaLensError("Every question is pinned; this needs some that can be rotated.")
        if pinned := list(filter(is_pinned, sweep.questions)):
            warn(
                f"Options cannot be rotated in {describe_questions(pinned)}, which are left out.",
                depth=2,
            )
        engine = sweep.engine.with_format(orders=None)
        return cls(replace(sweep, engine=engine, questions=questions), engine.prompts(questions))

    def donor_row(self, row: int) -> int:
        prompt = self.prompts[row]
        following = (prompt.rotation + 1) % len(prompt.order)
        return row - prompt.rotation + following

    def run(
        self, measure: Callable[[Patcher, Donors], Values], spans: Sequence[int], description: str
    ) -> Values:
        """Gather what `measure` finds, and the "whole" change in the scores from prompt to donor.

        A score is the logit of the donor's right slot, less that of the prompt's own.
        """
        sweep = self.sweep
        names = [*sweep.names, hook_name("resid_post", sweep.probes.best_layer)]

        def readout(batch: Batch) -> Values:
            donors = Donors(batch, [self.prompts[self.donor_row(row)] for row in batch.rows], names)
            weights = right_margins(batch, donors.prompts) - right_margins(batch, batch.prompts)
            patcher = sweep.patcher(batch, weights)
            whole = patcher.scores_of(donors) - patcher.unpatched
            return measure(patcher, donors) | {"whole": whole}

        return sweep.engine.read(self.prompts, names, readout, description, spans=spans)
