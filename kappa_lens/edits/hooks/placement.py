"""Decide which tokens an edit is meant for. Positions count from the start of the sequence."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from kappa_lens.edits.hooks.cache_memory import TrackedSequence
from kappa_lens.edits.hooks.calls import Call
from kappa_lens.edits.option_lists.transcript import PADDING, UNSEEN
from kappa_lens.utils.errors import KappaLensError

FILL_INSIDE = "fill the cache inside the same `with edit.applied(model)` block"


@dataclass(frozen=True)
class Placement:
    """The arguments of `Edit.hooks` that say where the edit acts."""

    mask: Int[Tensor, "batch position"] | None = None
    at: int | None = None
    start: int | None = None

    def __post_init__(self) -> None:
        positions = [position for position in (self.start, self.at) if position is not None]
        if len(positions) + (self.mask is not None) > 1 or min(positions, default=0) < 0:
            raise KappaLensError(
                "at or start counts from 0 and replaces attention_mask; pass one of the three, or "
                "none for the prompt's last token."
            )
        if self.mask is not None and (self.mask.ndim != 2 or not self.mask.any(-1).all()):
            raise KappaLensError("attention_mask must be [batch, position], with no empty row.")

    def explicit_positions(self, span: int) -> range | None:
        """Return the positions that the caller gave by number, if any."""
        if self.at is not None:
            return range(max(self.at + 1 - span, 0), self.at + 1)
        return None if self.start is None else range(self.start, sys.maxsize)

    def new_tokens(
        self, call: Call, n_rows: int, n_new: int, padding: Collection[int]
    ) -> list[list[int]]:
        """List each row's tokens in this pass, with PADDING for padding and UNSEEN for no id."""
        tokens = torch.full((n_rows, n_new), UNSEEN) if call.tokens is None else call.tokens.cpu()
        mask = self._mask_for(call, n_rows, n_new)
        if mask is not None and len(mask) == n_rows and mask.shape[1] >= n_new:
            return tokens.masked_fill(mask[:, -n_new:].cpu() == 0, PADDING).tolist()
        if call.generation or n_new == 1:
            return tokens.tolist()
        return [_mark_padding(row, padding, is_alone=n_rows == 1) for row in tokens.tolist()]

    def _mask_for(self, call: Call, n_rows: int, n_new: int) -> Int[Tensor, "row position"] | None:
        """Choose between the model's mask and the edit's, which describes only the first pass."""
        if self.mask is None or call.past:
            return call.mask
        if self.mask.shape == (n_rows, n_new):
            return self.mask
        if call.generation:
            return call.mask
        raise KappaLensError(
            f"attention_mask has shape {list(self.mask.shape)} but the input has "
            f"{[n_rows, n_new]}; leave it out, since the edit sees the model's own."
        )


def _mark_padding(tokens: list[int], padding: Collection[int], is_alone: bool) -> list[int]:
    """Guess an unmasked row's padding: a run of one padding token at its end.

    A row that is alone in its batch needs none, so a single such token there is text.
    """
    length = len(tokens)
    if tokens[-1] in padding:
        while length > 1 and tokens[length - 1] == tokens[-1]:
            length -= 1
    n_padded = len(tokens) - length
    if is_alone and n_padded == 1:
        return tokens
    return tokens[:length] + [PADDING] * n_padded


def prompt_length(call: Call, sequence: TrackedSequence) -> int:
    """Return the prompt's length, without padding on the right.

    Under `generate`, part of the prompt may be still to come.
    """
    length = len(sequence)
    if call.generation:
        call.generation.length = call.generation.length or length
        length = call.generation.length
    return sequence.transcript.unpadded_length(length)


def continues_a_reply(call: Call, sequence: TrackedSequence, new: Sequence[int]) -> bool:
    """Tell whether the `new` tokens, which `sequence` does not yet hold, come after the prompt."""
    length = len(sequence)
    if call.generation:
        return call.generation.length is not None and length >= call.generation.length
    if len(new) > 1 or (sequence.prompt_end is None and sequence.edited_from is None):
        return False
    if not sequence.is_guess or sequence.prompt_end != length - 1:
        return True
    # A cache may hold all of a prompt but its last token.
    return sequence.transcript.copy().extend(new).end_of_prefix(length + 1) != length


def find_prompt_end(call: Call, sequence: TrackedSequence) -> int | None:
    """Find the prompt's last token, or return None if an earlier pass has edited it.

    Where a label already follows the fitted answer prefix, as when a harness scores a longer
    continuation, the prompt ended before that label.
    """
    length = prompt_length(call, sequence)
    if length > len(sequence):
        return length - 1
    prefix_end = sequence.transcript.end_of_prefix(length)
    is_sure = prefix_end is not None or call.generation is not None
    was_sure = sequence.prompt_end is not None and not sequence.is_guess
    if not is_sure and (call.is_refill or was_sure):
        return None
    end = length - 1 if prefix_end is None else prefix_end
    if end == sequence.prompt_end:
        return None
    if sequence.is_guess:
        raise KappaLensError(
            "This cache was filled under the edit, which took its last token for the end of the "
            "prompt; pass at= with the position of the prompt's last token, or fill the cache "
            "without the edit."
        )
    sequence.prompt_end = end
    sequence.is_guess = not is_sure
    return end
