"""Replay a batch under edits, several of them in one call to the model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from jaxtyping import Float
from torch import Tensor

from kappa_lens.edits.base import Edit, State
from kappa_lens.edits.option_lists.transcript import FoundQuestion
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.replay.accumulator import ReplayAccumulator
from kappa_lens.engine.replay.intervention import Intervention, Tail
from kappa_lens.engine.replay.options import FoundOptions, OptionFinder
from kappa_lens.engine.replay.outcome import FollowUp, Outcome
from kappa_lens.probing.activations import hook_name

Logits = Float[Tensor, "prompt vocabulary"]


class ReplayedEdit:
    """An edit in one replay: replay its `interventions`, then pass the logits to `final_logits`.

    `checked` is as in `Edit.edited_residual`.

    Attributes:
        norms: For each edited layer so far, the change at the last token as a share of the
            residual's norm.
    """

    def __init__(
        self, edit: Edit, batch: Batch, finder: OptionFinder, checked: bool = True
    ) -> None:
        self.norms: list[Float[Tensor, " prompt"]] = []
        self._edit = edit
        self._batch = batch
        self._checked = checked
        self._state: State = {}
        self._scorer = edit.option_scorer if edit.layers else None
        if self._scorer:
            self._found = finder.find(self._scorer)
            self._questions = list(map(edit.screen, self._found.questions))
            self._score(self._found)

    def interventions(self, patched_span: int = 0) -> list[Intervention]:
        """List what the edit does at each layer.

        If other interventions change the last `patched_span` tokens, it reads any options among
        those again.
        """
        edit, interventions = self._edit, []
        if self._scorer and patched_span:
            name = hook_name("resid_post", self._scorer.layer)
            interventions.append(Intervention(name, patched_span, self._reread, only_reads=True))
        for layer in edit.visited_layers():
            name, step = hook_name("resid_post", layer), partial(self._step, layer)
            only_reads = layer not in edit.layers
            interventions.append(Intervention(name, edit.span, step, only_reads))
        return interventions

    def final_logits(self, logits: Logits) -> Logits:
        """Let the edit choose among the labels, if that is how it writes."""
        if not (self._scorer and self._edit.writes_logits):
            return logits
        cap = self._batch.model.lens.finish.cap
        edited = logits.clone()
        for row, question in enumerate(self._questions):
            if isinstance(question, FoundQuestion):
                scores = self._scores[row, : len(question.ends)]
                labels, values = self._edit.label_logits(
                    logits[row], question, scores, cap=cap, dtype=logits.dtype
                )
                edited[row, labels] = values.to(edited)
        return edited

    def _score(self, found: FoundOptions) -> None:
        assert self._scorer is not None
        self._scores = self._scorer.score_options(found.residuals)
        self._state = self._edit.initial_state(self._questions, self._scores)

    def _reread(self, tail: Tail) -> None:
        self._score(self._found.reread(tail, self._batch.lengths))

    def _step(self, layer: int, before: Tail) -> Tail:
        n_options = self._batch.n_options
        after = self._edit.edited_residual(layer, before, n_options, self._state, self._checked)
        if layer in self._edit.layers:
            change = (after - before)[:, -1].norm(dim=-1)
            self.norms.append(change / before[:, -1].norm(dim=-1))
        return after


def replay_edits(
    batch: Batch, edits: Sequence[Edit], follow_up: FollowUp | None = None, paired: bool = False
) -> dict[str, Tensor]:
    """Return the edits' outcomes, stacked. `Engine.steer` describes the arguments."""
    paired = paired and not batch.rounds_alike
    finder = OptionFinder(batch)
    outcomes: list[Outcome] = []
    while edits:  # a second round is for the edits that follow up
        accumulator = ReplayAccumulator(batch.outcome, batch.option_ids, len(edits), paired)
        for indices in accumulator.calls(_group_into_calls(batch, edits)):
            checked = accumulator.is_retrying
            replayed = [ReplayedEdit(edits[index], batch, finder, checked) for index in indices]
            copies = [edit.interventions() for edit in replayed]
            logits = batch.replay(copies)
            unedited = batch.replay(list(map(_disabled, copies))) if paired else logits
            for copy, (index, edit) in enumerate(zip(indices, replayed, strict=True)):
                accumulator.add(index, edit.final_logits(logits[copy]), unedited[copy], edit.norms)
        outcomes += accumulator.outcomes
        edits = follow_up(accumulator.outcomes, batch.prompts) if follow_up else []
        follow_up = None
    return Outcome.stack(outcomes)


def _group_into_calls(batch: Batch, edits: Sequence[Edit]) -> Iterator[list[int]]:
    """Yield the numbers of edits that can share a call, as they start at one layer and token."""
    alike = defaultdict(list)
    for index, edit in enumerate(edits):
        if edit.layers:
            alike[min(edit.layers), edit.span].append(index)
    for (_, span), indices in alike.items():
        step = batch.max_copies(span)
        for start in range(0, len(indices), step):
            yield indices[start : start + step]


def _disabled(interventions: Sequence[Intervention]) -> list[Intervention]:
    return [intervention.disabled() for intervention in interventions]
