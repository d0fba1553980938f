"""Follow each sequence from pass to pass, and plan where an edit acts in each pass."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.edits.hooks.cache_memory import TrackedSequence
from kappa_lens.edits.hooks.calls import Call
from kappa_lens.edits.hooks.edited_model import EditedModel
from kappa_lens.edits.hooks.placement import (
    FILL_INSIDE,
    Placement,
    continues_a_reply,
    find_prompt_end,
    prompt_length,
)
from kappa_lens.edits.option_lists import wording
from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.edits.option_lists.scorer import OptionScorer
from kappa_lens.edits.option_lists.transcript import UNSEEN, Transcript
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.fingerprint import fingerprint

if TYPE_CHECKING:  # an edit makes its own hooks, so its module imports this one
    from kappa_lens.edits.base import Edit

_NO_IDS = "The model was given embeddings (inputs_embeds or start_at_layer)"


@dataclass
class PassPlan:
    """What an edit does in one forward pass.

    Attributes:
        sequences: Each row's sequence, up to the end of this pass.
        past: The position of the pass's first token.
        spans: Each row's tokens to edit, counted from that first token.
        state: The `state` of `Edit.shift`.
        is_scored: Whether the edit's option scorer has read this pass's tokens.
    """

    sequences: list[TrackedSequence]
    past: int
    spans: list[range]
    state: dict[str, Tensor] = field(default_factory=dict)
    is_scored: bool = False

    def add_scores(self, scores: Float[Tensor, "row new 2"]) -> None:
        """Keep the scores of this pass's tokens with their sequences."""
        for sequence, new in zip(self.sequences, scores.tolist(), strict=True):
            sequence.scores[self.past :] = new
        self.is_scored = True


class SequenceTracker:
    """Follows the sequences that one edit is applied to.

    `n_options` is what the caller passed, or None to count the options in each prompt.
    """

    def __init__(
        self,
        edit: "Edit",
        scorer: OptionScorer | None,
        placement: Placement,
        n_options: Int[Tensor, " row"] | None,
    ) -> None:
        self._edit = edit
        self._scorer = scorer
        self._placement = placement
        self._n_options = n_options
        # Under this key the sequences stay with a cache, also from one `with` block to the next.
        reader = scorer and (scorer.layer, edit.writes_logits, fingerprint(scorer.vectors))
        self._key: Hashable = type(edit).__name__, placement.at, placement.start, reader

    def plan(self, target: EditedModel, call: Call, n_rows: int, n_new: int) -> PassPlan:
        """Add the pass's `n_new` tokens to each sequence, and decide which of them to edit."""
        self._require_placeable(call, n_rows)
        locator = self._scorer.locator if self._scorer else target.locator
        sequences = self._sequences_before(call, n_rows, locator)
        padding = {*locator.padding, *target.padding}
        arriving = self._placement.new_tokens(call, n_rows, n_new, padding)

        spans = []
        for sequence, tokens in zip(sequences, arriving, strict=True):
            is_reply = continues_a_reply(call, sequence, tokens)
            sequence.transcript.extend(tokens)
            positions = self._positions_to_edit(call, sequence, is_reply)
            span = range(
                max(positions.start - call.past, 0), min(positions.stop - call.past, n_new)
            )
            spans.append(span)
            is_counted = self._n_options is not None or (is_reply and sequence.n_options)
            if self._scorer:
                _require_seen(sequence, call.past)
            elif span and not is_counted:
                sequence.n_options = self._count_options(call, sequence)
        return PassPlan(sequences, call.past, spans)

    def n_options(self, plan: PassPlan) -> Int[Tensor, " row"]:
        """Return each row's number of options."""
        if self._n_options is None:
            return torch.tensor([sequence.n_options or 0 for sequence in plan.sequences])
        n_given, n_rows = len(self._n_options), len(plan.sequences)
        if n_rows % n_given:  # beams and samples repeat each prompt
            raise KappaLensError(f"n_options has {n_given} counts for {n_rows} rows.")
        return self._n_options.repeat_interleave(n_rows // n_given)

    def tokens_to_refill(self, call: Call) -> Int[Tensor, "row count"] | None:
        """Return the cache's last tokens, if they were edited but turn out to end only a prefix."""
        known = call.memory.sequences.get(self._key, [])
        if call.tokens is None or not any(sequence.is_guess for sequence in known):
            return None
        sequences = self._sequences_before(call, len(call.tokens), known[0].transcript.locator)
        misplaced = [
            sequence.edited_from
            for sequence, new in zip(sequences, call.tokens.tolist(), strict=True)
            if sequence.is_guess and sequence.edited_from is not None
            if not continues_a_reply(call, sequence, new)
        ]
        if not misplaced:
            return None
        first = min(misplaced)
        tokens = torch.tensor([sequence.transcript.tokens[first:] for sequence in sequences])
        return None if (tokens == UNSEEN).any() else tokens.clamp(min=0)

    def _sequences_before(self, call: Call, n_rows: int, locator: Locator) -> list[TrackedSequence]:
        """Return each row's sequence as it was before this pass."""
        sequences = call.memory.sequences.get(self._key, [])
        if len(sequences) != n_rows:  # one prefix may have been repeated for a whole batch
            shared = sequences[0] if len(sequences) == 1 else TrackedSequence(Transcript(locator))
            sequences = [shared.copy() for _ in range(n_rows)]
        prompts = call.generation.tokens if call.generation else None
        for row, sequence in enumerate(sequences):
            if prompts is not None and len(sequence) < call.past <= prompts.shape[1]:
                prompt = prompts[row * len(prompts) // n_rows]
                sequence.transcript.extend(prompt[len(sequence) : call.past].tolist())
            sequence.resize(call.past)
        call.memory.sequences[self._key] = sequences
        return sequences

    def _require_placeable(self, call: Call, n_rows: int) -> None:
        is_explicit = self._placement.explicit_positions(1) is not None
        if call.tokens is None and self._scorer:
            raise KappaLensError(
                f"{_NO_IDS} and no token ids, so the edit cannot find the options; pass token ids, "
                "and change the embeddings in a hook."
            )
        has_mask = call.mask is not None or self._placement.mask is not None
        if call.tokens is None and n_rows > 1 and not (is_explicit or has_mask or call.generation):
            raise KappaLensError(
                f"{_NO_IDS} and no mask, so the edit cannot tell padding from text; pass "
                "attention_mask= or at=."
            )
        if is_explicit and not call.knows_past:
            raise KappaLensError(
                f"This recurrent state does not say how many tokens it holds; {FILL_INSIDE}."
            )

    def _positions_to_edit(self, call: Call, sequence: TrackedSequence, is_reply: bool) -> range:
        """Return the sequence's positions to edit, some of which may lie in other passes."""
        edit, past, length = self._edit, call.past, len(sequence)
        positions = self._placement.explicit_positions(edit.span)
        if edit.writes_logits:  # any token may come before a label
            return range(past, length) if positions is None else positions
        if positions is None:
            last = None if is_reply else find_prompt_end(call, sequence)
            if last is None:
                return range(0)
            positions = range(max(last + 1 - edit.span, 0), last + 1)

        if past <= positions.start < length:
            sequence.edited_from = positions.start
        elif positions.start < past and sequence.edited_from != positions.start:
            raise KappaLensError(
                f"Position {positions.start}, where the edit belongs, went into the cache without "
                f"it; {FILL_INSIDE}, and pass at= with the position of the prompt's last token."
            )

        began_earlier = positions.start < past < positions.stop
        ends_later = positions.start < length < positions.stop
        needs_one_pass = self._placement.start is None and not edit._is_tokenwise
        if needs_one_pass and (began_earlier or ends_later):
            raise KappaLensError(
                f"This edit needs its {edit.span} tokens in one pass, but a cache or a chunk "
                "ends among them; feed more of the prompt's end at once."
            )
        return positions

    def _count_options(self, call: Call, sequence: TrackedSequence) -> int:
        """Count the prompt's options. A text with none counts as the commonest kind in training."""
        at, transcript, origin = self._placement.at, sequence.transcript, self._edit.origin
        length = prompt_length(call, sequence) if at is None else at + 1
        if count := transcript.count_options(min(length, len(sequence))):
            return count
        usual = origin.get("n_options", 2)
        extremes = {origin.get("fewest_options", usual), origin.get("most_options", usual)}
        is_unreadable = UNSEEN in transcript.tokens or not transcript.locator.vocabulary
        if is_unreadable and extremes != {usual}:
            raise KappaLensError(
                "The edit cannot count the question's options, because it cannot read the prompt "
                "(embeddings, a cache filled without it, or a model with no tokenizer); pass "
                "n_options=."
            )
        return usual


def _require_seen(sequence: TrackedSequence, past: int) -> None:
    """Refuse a cache that was filled without the edit, if it may hold the question.

    This is checked once, in the first pass after those tokens.
    """
    transcript = sequence.transcript
    if not past or transcript.tokens[past - 1] != UNSEEN:
        return
    last = transcript.unpadded_length(len(transcript)) - 1
    if transcript.question_at(last) in (wording.NO_LIST, wording.NOT_A_QUESTION):
        raise KappaLensError(
            f"The cache was filled without the edit, and may hold a question; {FILL_INSIDE}."
        )
