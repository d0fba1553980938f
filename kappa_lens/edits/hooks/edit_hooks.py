"""The hooks that apply any edit in a user's own calls."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kappa_lens.data.origin import Origin
from kappa_lens.edits.hooks.caches import Row
from kappa_lens.edits.hooks.edited_model import EditedModel
from kappa_lens.edits.hooks.following import Follower, Plan
from kappa_lens.edits.hooks.places import FILL_INSIDE, Placing
from kappa_lens.edits.option_lists.transcript import PADDING, Located
from kappa_lens.edits.steering import Counts, ReadsOptions, Residual, Steering, apply_edit, visited
from kappa_lens.utils.errors import KappaLensError

Log = list[dict[str, Any]]
Logits = Float[Tensor, "batch position vocabulary"]


@dataclass(frozen=True)
class _Answer:
    """A label may follow the token at `offset` among the pass's own."""

    row: int
    offset: int
    question: Located
    scores: Float[Tensor, " option"]


class EditHooks:
    """One edit and its place. `on_residual` and `on_logits` are the hooks themselves.

    Attributes:
        layers: Those whose output it needs.
        writes_logits: Whether it also needs the unembedding's.
        has_acted: Whether any pass held its place; None before the first.
    """

    def __init__(
        self,
        edit: Steering,
        origin: Origin,
        placing: Placing,
        n_options: Counts | None = None,
        log: Log | None = None,
    ) -> None:
        self.origin, self.follower = origin, Follower(edit, origin, placing, n_options)
        self._edit, self._log = edit, log
        self._reader = edit if isinstance(edit, ReadsOptions) and edit.layers else None
        self.writes_logits = bool(self._reader and not self._reader.in_stream)
        self._shifted = [] if self.writes_logits else visited(edit)
        self.layers = sorted({*self._shifted, *([self._reader.read_layer] if self._reader else [])})
        self.has_acted: bool | None = None

    def on_residual(self, target: EditedModel, layer: int, residual: Residual) -> Residual:
        self.require_reached(target)
        call, (batch, new) = target.current_call(residual), residual.shape[:2]
        if (plan := call.plans.get(self)) is None:
            plan = call.plans[self] = self.follower.plan(target, call, batch, new)
            self.has_acted = self.has_acted or any(plan.spans)
        if self._reader and layer == self._reader.read_layer:
            _read(self._reader, plan, residual)
        if layer not in self._shifted:
            return residual
        if self._reader:
            return self._shift_answers(self._reader, plan, layer, residual)
        return self._shift(plan, layer, residual)

    def on_logits(self, target: EditedModel, logits: Logits) -> Logits:
        """These are the unembedding's, before any scale or soft cap."""
        call, reader = target.current_call(), self._reader
        assert reader is not None
        plan = _after_reading(reader, call.plans.get(self))
        # A caller may have asked for the logits of only some tokens.
        offsets = range(len(plan.rows[0]) - plan.past)
        kept = offsets[-logits.shape[1] :] if call.kept is None else [offsets[n] for n in call.kept]
        edited, (scale, cap) = logits, target.logit_scale_and_cap
        for answer in _answers(reader, plan, kept):
            row, column = answer.row, kept.index(answer.offset)
            before = _capped(scale * logits[row, column].double(), cap)
            labels, after = reader._choose(
                before, answer.question, answer.scores, cap, logits.dtype
            )
            edited = logits.clone() if edited is logits else edited
            edited[row, column, labels] = (_uncapped(after, cap) / scale).to(logits.dtype)
            self._record(plan, answer, norm=0.0)
        return edited

    def require_reached(self, target: EditedModel) -> None:
        call = target.watcher.call
        if call and call.first_layer > self.layers[0]:
            raise KappaLensError(
                f"start_at_layer={call.first_layer} skips layer {self.layers[0]}, which the edit "
                "needs; start no later than that, or make this call without the edit."
            )

    def _shift(self, plan: Plan, layer: int, residual: Residual) -> Residual:
        if not (rows := [row for row, span in enumerate(plan.spans) if span]):
            return residual
        # A prompt that is shorter than the span repeats its first position.
        ends = torch.tensor([[plan.spans[row].stop] for row in rows])
        offsets = (ends + torch.arange(-max(map(len, plan.spans)), 0)).clamp(min=0)
        index = torch.tensor(rows)[:, None], offsets
        before, counts = residual[index].float(), self.follower.n_options(plan)[rows]
        after = apply_edit(self._edit, layer, before, counts, plan.state)
        return residual if after is before else _replaced(residual, index, after)

    def _shift_answers(
        self, reader: ReadsOptions, plan: Plan, layer: int, residual: Residual
    ) -> Residual:
        answers = _answers(reader, _after_reading(reader, plan), range(residual.shape[1]))
        if not answers:
            return residual
        scores = pad_sequence([answer.scores for answer in answers], batch_first=True)
        state = reader._first_state([answer.question for answer in answers], scores)
        index = tuple(torch.tensor([[answer.row, answer.offset] for answer in answers]).T)
        counts = torch.tensor([len(answer.scores) for answer in answers])
        before = residual[index].float()
        after = apply_edit(reader, layer, before[:, None], counts, state)[:, 0]
        norms = (after - before).norm(dim=-1) / before.norm(dim=-1)
        for answer, norm in zip(answers, norms.tolist(), strict=True):
            self._record(plan, answer, norm)
        return _replaced(residual, index, after)

    def _record(self, plan: Plan, answer: _Answer, norm: float) -> None:
        if self._log is None:
            return
        question, scores = answer.question, answer.scores
        record = {
            "row": answer.row,
            "position": plan.past + answer.offset,
            "choice": question.labels[int(scores.argmax())],
            "labels": list(question.labels),
            "options": list(question.options),
            "option_positions": list(question.ends),
            "scores": (scores - scores.mean()).tolist(),
            "probabilities": scores.softmax(-1).tolist(),
            "edit_norm": norm,
        }
        self._log.append(record)


def _replaced(residual: Residual, index: tuple[Tensor, ...], values: Tensor) -> Residual:
    edited = residual.clone()
    edited[index] = values.to(residual.dtype)
    return edited


def _read(reader: ReadsOptions, plan: Plan, residual: Residual) -> None:
    scores = residual.detach().float() @ reader._vectors.to(residual.device)
    for row, new in zip(plan.rows, scores.tolist(), strict=True):
        row.scores[plan.past :] = new
    plan.has_read = True


def _after_reading(reader: ReadsOptions, plan: Plan | None) -> Plan:
    if plan is None or not plan.has_read:
        raise KappaLensError(
            f"Layer {reader.read_layer} was not read; attach all of hooks(), and call the model "
            "from its tokens, without start_at_layer."
        )
    return plan


def _answers(reader: ReadsOptions, plan: Plan, offsets: Iterable[int]) -> list[_Answer]:
    answers = []
    for number, (row, span) in enumerate(zip(plan.rows, plan.spans, strict=True)):
        for offset in offsets:
            if offset in span and row.transcript.tokens[plan.past + offset] != PADDING:
                question = reader._question_at(row.transcript, plan.past + offset)
                if isinstance(question, Located):
                    answers.append(_Answer(number, offset, question, _scores(row, question)))
    return answers


def _scores(row: Row, question: Located) -> Float[Tensor, " option"]:
    scores = []
    for end in question.ends:
        at_end, after = row.scores[end : end + 2]
        if at_end is None or after is None:
            raise KappaLensError(
                f"The options went into the cache without the edit; {FILL_INSIDE}."
            )
        scores.append(at_end[0] + after[1])
    return torch.tensor(scores)


def _capped(logits: Tensor, cap: float) -> Tensor:
    return logits if cap == math.inf else cap * (logits / cap).tanh()


def _uncapped(logits: Tensor, cap: float) -> Tensor:
    return logits if cap == math.inf else cap * (logits / cap).atanh()
