"""Apply any edit to the activations of a user's own calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kappa_lens.edits.hooks.cache_memory import TrackedSequence
from kappa_lens.edits.hooks.calls import Call
from kappa_lens.edits.hooks.edited_model import EditedModel
from kappa_lens.edits.hooks.placement import FILL_INSIDE, Placement
from kappa_lens.edits.hooks.tracking import PassPlan, SequenceTracker
from kappa_lens.edits.option_lists.transcript import PADDING, FoundQuestion
from kappa_lens.utils.errors import KappaLensError

if TYPE_CHECKING:  # an edit makes its own hooks, so its module imports this one
    from kappa_lens.edits.base import Edit

Log = list[dict[str, Any]]
Residuals = Float[Tensor, "batch position d_model"]
Logits = Float[Tensor, "batch position vocabulary"]


@dataclass(frozen=True)
class _AnswerSite:
    """A token that a question's label may follow. `offset` counts from the pass's first token."""

    row: int
    offset: int
    question: FoundQuestion
    scores: Float[Tensor, " option"]


class EditHooks:
    """The hook functions of one edit: `on_residual` and `on_logits`.

    Attributes:
        layers: The layers whose output the edit needs.
        has_acted: Whether any pass held the edit's place; None before the first pass.
    """

    def __init__(
        self,
        edit: "Edit",
        placement: Placement,
        n_options: Int[Tensor, " row"] | None = None,
        log: Log | None = None,
    ) -> None:
        self.edit = edit
        self._log = log
        self._scorer = edit.option_scorer if edit.layers else None
        self._shifted_layers = [] if edit.writes_logits else edit.visited_layers()
        self.tracker = SequenceTracker(edit, self._scorer, placement, n_options)
        scored_layers = [self._scorer.layer] if self._scorer else []
        self.layers = sorted({*self._shifted_layers, *scored_layers})
        self.has_acted: bool | None = None

    def on_residual(self, target: EditedModel, layer: int, residual: Residuals) -> Residuals:
        """Read or edit the output of `layer`."""
        self.require_reached(target)
        call = target.current_call(residual)
        if self not in call.plans:
            n_rows, n_new = residual.shape[:2]
            call.plans[self] = self.tracker.plan(target, call, n_rows, n_new)
            self.has_acted = self.has_acted or any(call.plans[self].spans)
        plan = call.plans[self]

        if self._scorer and layer == self._scorer.layer:
            plan.add_scores(self._scorer.score_tokens(residual.detach()))
        if layer not in self._shifted_layers:
            return residual
        if self._scorer:
            return self._shift_answer_sites(self._scored_plan(call), layer, residual)
        return self._shift_spans(plan, layer, residual)

    def on_logits(self, target: EditedModel, logits: Logits) -> Logits:
        """Edit the unembedding's output, which has not yet been scaled or soft-capped."""
        call = target.current_call()
        plan = self._scored_plan(call)
        offsets = _offsets_with_logits(call, plan, n_logits=logits.shape[1])
        sites = self._answer_sites(plan, offsets)
        if not sites:
            return logits

        transform = target.logit_transform
        edited = logits.clone()
        for site in sites:
            column = offsets.index(site.offset)
            final_logits = transform(logits[site.row, column].double())
            labels, values = self.edit.label_logits(
                final_logits, site.question, site.scores, cap=transform.cap, dtype=logits.dtype
            )
            edited[site.row, column, labels] = transform.inverse(values).to(logits.dtype)
            self._record(plan, site, norm=0.0)
        return edited

    def require_reached(self, target: EditedModel) -> None:
        """Refuse a pass that starts after the first layer that the edit needs."""
        call = target.watcher.call
        if call and call.first_layer > self.layers[0]:
            raise KappaLensError(
                f"start_at_layer={call.first_layer} skips layer {self.layers[0]}, which the edit "
                "needs; start no later than that, or make this call without the edit."
            )

    def _shift_spans(self, plan: PassPlan, layer: int, residual: Residuals) -> Residuals:
        rows = [row for row, span in enumerate(plan.spans) if span]
        if not rows:
            return residual
        ends = torch.tensor([[plan.spans[row].stop] for row in rows])
        widest = max(map(len, plan.spans))
        # A prompt that is shorter than the span repeats its first position.
        offsets = (ends + torch.arange(-widest, 0)).clamp(min=0)
        index = torch.tensor(rows)[:, None], offsets

        before = residual[index].float()
        n_options = self.tracker.n_options(plan)[rows]
        after = self.edit.edited_residual(layer, before, n_options, plan.state)
        return residual if after is before else _replaced(residual, index, after)

    def _shift_answer_sites(self, plan: PassPlan, layer: int, residual: Residuals) -> Residuals:
        sites = self._answer_sites(plan, range(residual.shape[1]))
        if not sites:
            return residual
        scores = pad_sequence([site.scores for site in sites], batch_first=True)
        state = self.edit.initial_state([site.question for site in sites], scores)
        n_options = torch.tensor([len(site.scores) for site in sites])
        rows = torch.tensor([site.row for site in sites])
        offsets = torch.tensor([site.offset for site in sites])

        before = residual[rows, offsets].float()
        after = self.edit.edited_residual(layer, before[:, None], n_options, state)[:, 0]
        norms = (after - before).norm(dim=-1) / before.norm(dim=-1)
        for site, norm in zip(sites, norms.tolist(), strict=True):
            self._record(plan, site, norm)
        return _replaced(residual, (rows, offsets), after)

    def _scored_plan(self, call: Call) -> PassPlan:
        """Return this pass's plan, whose tokens must have been scored by now."""
        assert self._scorer is not None
        plan = call.plans.get(self)
        if plan is None or not plan.is_scored:
            raise KappaLensError(
                f"Layer {self._scorer.layer} was not read; attach all of hooks(), and call the "
                "model from its tokens, without start_at_layer."
            )
        return plan

    def _answer_sites(self, plan: PassPlan, offsets: Iterable[int]) -> list[_AnswerSite]:
        """Find the tokens among `offsets` at which the edit answers a question."""
        sites = []
        for row, (sequence, span) in enumerate(zip(plan.sequences, plan.spans, strict=True)):
            for offset in offsets:
                position = plan.past + offset
                if offset not in span or sequence.transcript.tokens[position] == PADDING:
                    continue
                question = self.edit.screen(sequence.transcript.question_at(position))
                if isinstance(question, FoundQuestion):
                    scores = _option_scores(sequence, question)
                    sites.append(_AnswerSite(row, offset, question, scores))
        return sites

    def _record(self, plan: PassPlan, site: _AnswerSite, norm: float) -> None:
        if self._log is None:
            return
        question, scores = site.question, site.scores
        record = {
            "row": site.row,
            "position": plan.past + site.offset,
            "choice": question.labels[int(scores.argmax())],
            "labels": list(question.labels),
            "options": list(question.options),
            "option_positions": list(question.ends),
            "scores": (scores - scores.mean()).tolist(),
            "probabilities": scores.softmax(-1).tolist(),
            "edit_norm": norm,
        }
        self._log.append(record)


def _offsets_with_logits(call: Call, plan: PassPlan, n_logits: int) -> Sequence[int]:
    """Say which of the pass's tokens get logits, since a caller may ask for only some."""
    offsets = range(len(plan.sequences[0]) - plan.past)
    if call.kept is None:
        return offsets[-n_logits:]
    return [offsets[index] for index in call.kept]


def _replaced(residual: Residuals, index: tuple[Tensor, ...], values: Tensor) -> Residuals:
    edited = residual.clone()
    edited[index] = values.to(residual.dtype)
    return edited


def _option_scores(sequence: TrackedSequence, question: FoundQuestion) -> Float[Tensor, " option"]:
    scores = []
    for end in question.ends:
        at_end, at_next = sequence.scores[end : end + 2]
        if at_end is None or at_next is None:
            raise KappaLensError(
                f"The options went into the cache without the edit; {FILL_INSIDE}."
            )
        scores.append(at_end[0] + at_next[1])
    return torch.tensor(scores)
