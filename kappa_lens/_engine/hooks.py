"""The hooks that apply an edit in a user's own calls, by following each sequence's tokens."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kappa_lens._engine import places
from kappa_lens._engine.caches import Row
from kappa_lens._engine.calls import Call
from kappa_lens._engine.places import FILL_INSIDE, Placing
from kappa_lens._engine.steering import (
    Counts,
    ReadsOptions,
    Residual,
    State,
    Steering,
    apply_edit,
    visited,
)
from kappa_lens._engine.subjects import Subject
from kappa_lens._errors import KappaLensError
from kappa_lens._locating import wording
from kappa_lens._locating.transcript import PADDING, UNSEEN, Located, Transcript
from kappa_lens._origin import Origin
from kappa_lens._resources.fingerprint import fingerprint

Log = list[dict[str, Any]]
Logits = Float[Tensor, "batch position vocabulary"]


@dataclass
class _Plan:
    """What an edit does in one pass. `spans` has each row's positions, among the pass's own."""

    rows: list[Row]
    past: int
    spans: list[range]
    state: State = field(default_factory=dict)
    has_read: bool = False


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
        self.edit, self.origin = edit, origin
        self._placing, self._n_options, self._log = placing, n_options, log
        self._reader = edit if isinstance(edit, ReadsOptions) and edit.layers else None
        self.writes_logits = bool(self._reader and not self._reader.in_stream)
        self.layers = [] if self.writes_logits else visited(edit)
        self.has_acted: bool | None = None
        # Under this name its rows stay with a cache, also from one `with` block to the next.
        self._key: Hashable = type(edit).__name__, placing.at, placing.start
        if self._reader:
            self.layers = sorted({self._reader.read_layer, *self.layers})
            self._key = self._key, self._reader.read_layer, fingerprint(self._reader._vectors)

    def on_residual(self, subject: Subject, layer: int, residual: Residual) -> Residual:
        call = subject.current_call(residual)
        if layer < call.first_layer:
            return residual
        self.require_reached(subject)
        if (plan := call.plans.get(self)) is None:
            plan = call.plans[self] = self._plan(subject, call, *residual.shape[:2])
        if self._reader and layer == self._reader.read_layer:
            scores = (
                residual.detach().float() @ self._reader._vectors.to(residual.device)
            ).tolist()
            for row, new in zip(plan.rows, scores, strict=True):
                row.scores[plan.past :] = new
            plan.has_read = True
        if self.writes_logits or layer not in visited(self.edit):
            return residual
        return (
            self._write_answers(plan, layer, residual)
            if self._reader
            else self._write(plan, layer, residual)
        )

    def require_reached(self, subject: Subject) -> None:
        call = subject.watcher.call
        if call and self.layers and call.first_layer > self.layers[0]:
            raise KappaLensError(
                f"start_at_layer={call.first_layer} skips layer {self.layers[0]}, which the edit "
                "needs; start no later than that, or make this call without the edit."
            )

    def on_logits(self, subject: Subject, logits: Logits) -> Logits:
        """These are the unembedding's, before any scale or soft cap."""
        call, reader = subject.current_call(), self._reader
        assert reader is not None
        self.require_reached(subject)
        plan = call.plans.get(self)
        new = len(plan.rows[0]) - plan.past if plan else 0
        kept = list(range(new))[-logits.shape[1] :] if call.kept is None else call.kept.tolist()
        place_of = {offset % max(new, 1): place for place, offset in enumerate(kept)}
        edited, (scale, cap) = logits, subject.logit_scale_and_cap
        for number, offset, question, scores in self._answers(plan, place_of):
            before = scale * logits[number, place_of[offset]].double()
            before = before if cap == math.inf else cap * (before / cap).tanh()
            labels, after = reader._choose(before, question, scores, cap, logits.dtype)
            after = after if cap == math.inf else cap * (after / cap).atanh()
            edited = logits.clone() if edited is logits else edited
            edited[number, place_of[offset], labels] = (after / scale).to(logits.dtype)
            self._record(number, plan.past + offset, question, scores, 0.0)  # type: ignore[union-attr]
        return edited

    def tokens_to_refill(self, call: Call) -> Int[Tensor, "batch count"] | None:
        """Where a cache's end was edited, and this pass shows that it was only a prefix."""
        rows = call.memory.rows.get(self._key, [])
        if call.tokens is None or not any(row.is_guess for row in rows) or call.past < 1:
            return None
        rows = self._rows_of(call, len(call.tokens), rows[0].transcript)
        guessed = [
            row.answer
            for row, new in zip(rows, call.tokens.tolist(), strict=True)
            if row.is_guess and row.answer is not None
            if not places.continues_a_reply(call, row, new)
        ]
        if not guessed:
            return None
        first = max(min(guessed) + 1 - self.edit.span, 0)
        tokens = torch.tensor([row.transcript.tokens[first:] for row in rows])
        return None if (tokens == UNSEEN).any() else tokens.clamp(min=0)

    def _rows_of(self, call: Call, batch: int, like: Transcript) -> list[Row]:
        """As they were before this pass."""
        rows = call.memory.rows.get(self._key, [])
        if len(rows) != batch:  # one prefix may have been repeated for a whole batch
            blank = Row(Transcript(like.locator))
            rows = [(rows[0] if len(rows) == 1 else blank).copy() for _ in range(batch)]
        prompts = call.generation.tokens if call.generation else None
        for number, row in enumerate(rows):
            if prompts is not None and len(row) < call.past <= prompts.shape[1]:
                known = prompts[number * len(prompts) // batch, len(row) : call.past]
                row.transcript.extend(known.tolist())
            row.resize(abs(call.past))
        call.memory.rows[self._key] = rows
        return rows

    def _plan(self, subject: Subject, call: Call, batch: int, new: int) -> _Plan:
        self._require_placeable(call, batch)
        locator = self._reader._locator if self._reader else subject.locator
        past, rows = abs(call.past), self._rows_of(call, batch, Transcript(locator))
        padding = {*locator.padding, *subject.padding}
        spans = []
        for row, tokens in zip(
            rows, self._placing.new_tokens(call, batch, new, padding), strict=True
        ):
            is_reply = places.continues_a_reply(call, row, tokens)
            row.transcript.extend(tokens)
            span = self._span(call, row, past, is_reply)
            spans.append(range(max(span.start - past, 0), min(span.stop - past, new)))
            if self._reader:
                _require_seen(row, past)
            elif spans[-1] and self._n_options is None and (not is_reply or row.n_options is None):
                row.n_options = self._count_options(subject, call, row)
        self.has_acted = self.has_acted or any(spans)
        return _Plan(rows, past, spans)

    def _require_placeable(self, call: Call, batch: int) -> None:
        is_named = self._placing.named(1) is not None
        if call.tokens is None and self._reader:
            raise KappaLensError(
                "The model was given embeddings (inputs_embeds or start_at_layer) and no token "
                "ids, so the edit cannot find the options; pass token ids, and change the "
                "embeddings in a hook."
            )
        has_mask = call.mask is not None or self._placing.mask is not None
        if call.tokens is None and batch > 1 and not (is_named or has_mask or call.generation):
            raise KappaLensError(
                "The model was given embeddings (inputs_embeds or start_at_layer) and no mask, so "
                "the edit cannot tell padding from text; pass attention_mask= or at=."
            )
        if call.past < 0 and is_named:
            raise KappaLensError(
                f"This recurrent state does not say how many tokens it holds; {FILL_INSIDE}."
            )

    def _span(self, call: Call, row: Row, past: int, is_reply: bool) -> range:
        """The row's positions to edit, some of which may lie in other passes."""
        span = self._placing.named(self.edit.span)
        if self.writes_logits:
            return range(past, len(row)) if span is None else span
        if span is None:
            answer = None if is_reply else places.find_answer(call, row)
            if answer is None:
                return range(0)
            span = range(max(answer + 1 - self.edit.span, 0), answer + 1)
            is_missed = answer < past
        else:
            is_missed = False
            row.answer = row.answer or (len(row) - 1 if span.start < len(row) else None)
        if is_missed or (span.start < past and row.scores[span.start] is None):
            raise KappaLensError(
                f"Position {span.start}, where the edit belongs, went into the cache without it; "
                f"{FILL_INSIDE}, and pass at= if it is more than a prefix."
            )
        row.scores += [[]] * (len(row) - len(row.scores))
        is_split = past < span.stop and (span.start < past or span.start < len(row) < span.stop)
        if is_split and self._placing.start is None and not self.edit._is_tokenwise:
            raise KappaLensError(
                f"This edit needs its {self.edit.span} tokens in one pass, but a cache or a chunk "
                "ends among them; feed more of the prompt's end at once."
            )
        return span

    def _count_options(self, subject: Subject, call: Call, row: Row) -> int:
        length = min(places.prompt_length(call, row), len(row))
        if (at := self._placing.at) is not None:
            length = min(at + 1, len(row))
        if count := row.transcript.count_options(length):
            return count
        usual = self.origin.get("n_options", 2)
        fitted = {usual, *(self.origin.get(f"{end}_options", usual) for end in ("fewest", "most"))}
        is_unread = UNSEEN in row.transcript.tokens or not subject.locator.vocabulary
        if is_unread and len(fitted) > 1:
            raise KappaLensError(
                "The edit cannot count the question's options, because it cannot read the prompt "
                "(embeddings, a cache filled without it, or a model with no tokenizer); pass "
                "n_options=."
            )
        return usual

    def _counts(self, plan: _Plan) -> Counts:
        if self._n_options is None:
            return torch.tensor([row.n_options or 0 for row in plan.rows])
        given, batch = len(self._n_options), len(plan.rows)
        if batch % given:  # beams and samples repeat each prompt
            raise KappaLensError(f"n_options has {given} counts for {batch} rows.")
        return self._n_options.repeat_interleave(batch // given)

    def _write(self, plan: _Plan, layer: int, residual: Residual) -> Residual:
        numbers = [number for number, span in enumerate(plan.spans) if span]
        if not numbers:
            return residual
        width = max(map(len, plan.spans))
        # A prompt that is shorter than the span repeats its first position.
        ends = torch.tensor([[plan.spans[number].stop] for number in numbers])
        index = torch.tensor(numbers)[:, None], (ends + torch.arange(-width, 0)).clamp(min=0)
        chosen = residual[index].float()
        changed = apply_edit(self.edit, layer, chosen, self._counts(plan)[numbers], plan.state)
        return residual if changed is chosen else residual.index_put(index, changed.to(residual))

    def _write_answers(self, plan: _Plan, layer: int, residual: Residual) -> Residual:
        assert self._reader is not None
        if not (answers := self._answers(plan, range(residual.shape[1]))):
            return residual
        numbers, offsets, questions, scores = map(list, zip(*answers, strict=True))
        state = self._reader._first_state(questions, pad_sequence(scores, batch_first=True))
        index = torch.tensor(numbers), torch.tensor(offsets)
        before, counts = residual[index].float()[:, None], torch.tensor(list(map(len, scores)))
        after = apply_edit(self.edit, layer, before, counts, state)
        norms = ((after - before).norm(dim=-1) / before.norm(dim=-1))[:, 0].tolist()
        for (number, offset, *read), norm in zip(answers, norms, strict=True):
            self._record(number, plan.past + offset, *read, norm)  # type: ignore[call-arg]
        return residual.index_put(index, after[:, 0].to(residual))

    def _answers(self, plan: _Plan | None, among: Any) -> list[tuple[int, int, Located, Tensor]]:
        """Each row and offset at which a label is due, with the question and its scores."""
        reader, answers = self._reader, []
        assert reader is not None
        if plan is None or not plan.has_read:
            raise KappaLensError(f"Layer {reader.read_layer} was not read; attach all of hooks().")
        for number, (row, span) in enumerate(zip(plan.rows, plan.spans, strict=True)):
            for offset in filter(span.__contains__, among):
                if row.transcript.tokens[plan.past + offset] == PADDING:
                    continue
                question = reader._question_at(row.transcript, plan.past + offset)
                if isinstance(question, Located):
                    answers.append((number, offset, question, _option_scores(row, question)))
        return answers

    def _record(
        self, row: int, position: int, question: Located, scores: Tensor, norm: float
    ) -> None:
        if self._log is not None:
            self._log.append(
                {
                    "row": row,
                    "position": position,
                    "choice": question.labels[int(scores.argmax())],
                    "labels": list(question.labels),
                    "options": list(question.options),
                    "option_positions": list(question.ends),
                    "scores": (scores - scores.mean()).tolist(),
                    "probabilities": scores.softmax(-1).tolist(),
                    "edit_norm": norm,
                }
            )


def _option_scores(row: Row, question: Located) -> Float[Tensor, " option"]:
    pairs = [(row.scores[end], row.scores[end + 1]) for end in question.ends]
    if not all(at_end and after for at_end, after in pairs):
        raise KappaLensError(f"The options went into the cache without the edit; {FILL_INSIDE}.")
    return torch.tensor([at_end[0] + after[1] for at_end, after in pairs])  # type: ignore[index]


def _require_seen(row: Row, past: int) -> None:
    """Asked once, in the first pass after some tokens went into the cache unseen."""
    tokens = row.transcript.tokens
    if past and tokens[past - 1] == UNSEEN:
        last = max(n for n in range(past - 1, len(row)) if tokens[n] != PADDING)
        if row.transcript.question_at(last) in (wording.NO_LIST, wording.NOT_A_QUESTION):
            raise KappaLensError(
                f"The cache was filled without the edit, and may hold a question; {FILL_INSIDE}."
            )
