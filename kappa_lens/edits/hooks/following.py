"""Follows each sequence from pass to pass, and plans where an edit acts in each."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from torch import Tensor

from kappa_lens.data.origin import Origin
from kappa_lens.edits.hooks import places
from kappa_lens.edits.hooks.caches import Row
from kappa_lens.edits.hooks.calls import Call
from kappa_lens.edits.hooks.edited_model import EditedModel
from kappa_lens.edits.hooks.places import FILL_INSIDE, Placing
from kappa_lens.edits.option_lists import wording
from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.edits.option_lists.transcript import PADDING, UNSEEN, Transcript
from kappa_lens.edits.steering import Counts, ReadsOptions, State, Steering
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.fingerprint import fingerprint

_NO_IDS = "The model was given embeddings (inputs_embeds or start_at_layer)"


@dataclass
class Plan:
    """What an edit does in one pass.

    Attributes:
        rows: Each sequence, up to the end of this pass.
        past: The position of the pass's first token.
        spans: Each row's tokens to edit, counted from there.
        state: For `Edit.shift`.
        has_read: Whether the reader has scored this pass's tokens.
    """

    rows: list[Row]
    past: int
    spans: list[range]
    state: State = field(default_factory=dict)
    has_read: bool = False


class Follower:
    """`n_options` is the caller's, or None to count them in each prompt."""

    def __init__(
        self, edit: Steering, origin: Origin, placing: Placing, n_options: Counts | None
    ) -> None:
        self._edit, self._origin, self._placing, self._n_options = edit, origin, placing, n_options
        self._reader = edit if isinstance(edit, ReadsOptions) else None
        # Under this name its rows stay with a cache, also from one `with` block to the next.
        self._key: Hashable = type(edit).__name__, placing.at, placing.start
        if reader := self._reader:
            self._key = self._key, reader.read_layer, reader.in_stream, fingerprint(reader._vectors)

    def plan(self, target: EditedModel, call: Call, batch: int, new: int) -> Plan:
        self._require_placeable(call, batch)
        locator = self._reader._locator if self._reader else target.locator
        rows, spans = self._rows(call, batch, locator), []
        arriving = self._placing.new_tokens(call, batch, new, {*locator.padding, *target.padding})
        for row, tokens in zip(rows, arriving, strict=True):
            is_reply = places.continues_a_reply(call, row, tokens)
            row.transcript.extend(tokens)
            span = self._span(call, row, is_reply)
            spans.append(range(max(span.start - call.past, 0), min(span.stop - call.past, new)))
            if self._reader:
                _require_seen(row, call.past)
            elif spans[-1] and self._n_options is None and not (is_reply and row.n_options):
                row.n_options = self._count_options(call, row)
        return Plan(rows, call.past, spans)

    def n_options(self, plan: Plan) -> Counts:
        """One a row."""
        if self._n_options is None:
            return torch.tensor([row.n_options or 0 for row in plan.rows])
        given, batch = len(self._n_options), len(plan.rows)
        if batch % given:  # beams and samples repeat each prompt
            raise KappaLensError(f"n_options has {given} counts for {batch} rows.")
        return self._n_options.repeat_interleave(batch // given)

    def tokens_to_refill(self, call: Call) -> Int[Tensor, "batch count"] | None:
        """The cache's last tokens, where those were edited but turn out to end only a prefix."""
        rows = call.memory.rows.get(self._key, [])
        if call.tokens is None or not any(row.is_guess for row in rows):
            return None
        rows = self._rows(call, len(call.tokens), rows[0].transcript.locator)
        misplaced = [
            row.edited_from
            for row, new in zip(rows, call.tokens.tolist(), strict=True)
            if row.is_guess and row.edited_from is not None
            if not places.continues_a_reply(call, row, new)
        ]
        if not misplaced:
            return None
        tokens = torch.tensor([row.transcript.tokens[min(misplaced) :] for row in rows])
        return None if (tokens == UNSEEN).any() else tokens.clamp(min=0)

    def _rows(self, call: Call, batch: int, locator: Locator) -> list[Row]:
        """As they were before this pass."""
        rows = call.memory.rows.get(self._key, [])
        if len(rows) != batch:  # one prefix may have been repeated for a whole batch
            shared = rows[0] if len(rows) == 1 else Row(Transcript(locator))
            rows = [shared.copy() for _ in range(batch)]
        prompts = call.generation.tokens if call.generation else None
        for number, row in enumerate(rows):
            if prompts is not None and len(row) < call.past <= prompts.shape[1]:
                prompt = prompts[number * len(prompts) // batch]
                row.transcript.extend(prompt[len(row) : call.past].tolist())
            row.resize(call.past)
        call.memory.rows[self._key] = rows
        return rows

    def _require_placeable(self, call: Call, batch: int) -> None:
        is_named = self._placing.named(1) is not None
        if call.tokens is None and self._reader:
            raise KappaLensError(
                f"{_NO_IDS} and no token ids, so the edit cannot find the options; pass token ids, "
                "and change the embeddings in a hook."
            )
        has_mask = call.mask is not None or self._placing.mask is not None
        if call.tokens is None and batch > 1 and not (is_named or has_mask or call.generation):
            raise KappaLensError(
                f"{_NO_IDS} and no mask, so the edit cannot tell padding from text; pass "
                "attention_mask= or at=."
            )
        if is_named and not call.knows_past:
            raise KappaLensError(
                f"This recurrent state does not say how many tokens it holds; {FILL_INSIDE}."
            )

    def _span(self, call: Call, row: Row, is_reply: bool) -> range:
        """The row's positions to edit, some of which may lie in other passes."""
        span, past = self._placing.named(self._edit.span), call.past
        if self._reader and not self._reader.in_stream:  # any token may come before a label
            return range(past, len(row)) if span is None else span
        if span is None:
            if is_reply or (answer := places.find_answer(call, row)) is None:
                return range(0)
            span = range(max(answer + 1 - self._edit.span, 0), answer + 1)
        if past <= span.start < len(row):
            row.edited_from = span.start
        elif span.start < past and row.edited_from != span.start:
            raise KappaLensError(
                f"Position {span.start}, where the edit belongs, went into the cache without it; "
                f"{FILL_INSIDE}, and pass at= with the position of the prompt's last token."
            )
        is_split = past < span.stop and (span.start < past or span.start < len(row) < span.stop)
        if is_split and self._placing.start is None and not self._edit._is_tokenwise:
            raise KappaLensError(
                f"This edit needs its {self._edit.span} tokens in one pass, but a cache or a chunk "
                "ends among them; feed more of the prompt's end at once."
            )
        return span

    def _count_options(self, call: Call, row: Row) -> int:
        """A text with no list of options counts as the commonest kind in training."""
        at, transcript = self._placing.at, row.transcript
        length = places.prompt_length(call, row) if at is None else at + 1
        if count := transcript.count_options(min(length, len(row))):
            return count
        usual = self._origin.get("n_options", 2)
        varied = any(
            self._origin.get(k, usual) != usual for k in ("fewest_options", "most_options")
        )
        if varied and (UNSEEN in transcript.tokens or not transcript.locator.vocabulary):
            raise KappaLensError(
                "The edit cannot count the question's options, because it cannot read the prompt "
                "(embeddings, a cache filled without it, or a model with no tokenizer); pass "
                "n_options=."
            )
        return usual


def _require_seen(row: Row, past: int) -> None:
    """Asked once, in the first pass after some tokens went into the cache unseen."""
    tokens = row.transcript.tokens
    if past and tokens[past - 1] == UNSEEN:
        last = max(n for n in range(past - 1, len(row)) if tokens[n] != PADDING)
        if row.transcript.question_at(last) in (wording.NO_LIST, wording.NOT_A_QUESTION):
            raise KappaLensError(
                f"The cache was filled without the edit, and may hold a question; {FILL_INSIDE}."
            )
