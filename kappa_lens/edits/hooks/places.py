"""Which of a pass's tokens an edit is meant for. Positions count from the start of the sequence."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from kappa_lens.edits.hooks.caches import Row
from kappa_lens.edits.hooks.calls import Call
from kappa_lens.edits.option_lists.transcript import PADDING, UNSEEN
from kappa_lens.utils.errors import KappaLensError

FILL_INSIDE = "fill the cache inside the same `with edit.applied(model)` block"


@dataclass(frozen=True)
class Placing:
    """The caller's arguments to `Edit.hooks`."""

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

    def named(self, span: int) -> range | None:
        """The positions that the caller gave by number, if any."""
        if self.at is not None:
            return range(max(self.at + 1 - span, 0), self.at + 1)
        return None if self.start is None else range(self.start, sys.maxsize)

    def new_tokens(
        self, call: Call, batch: int, new: int, padding: Collection[int]
    ) -> list[list[int]]:
        """Each row's, with PADDING and UNSEEN for those that are no text or have no id."""
        tokens = torch.full((batch, new), UNSEEN) if call.tokens is None else call.tokens.cpu()
        mask = call.mask
        if self.mask is not None and not call.past:
            if self.mask.shape != (batch, new) and not call.generation:
                raise KappaLensError(
                    f"attention_mask has shape {list(self.mask.shape)} but the input has "
                    f"{[batch, new]}; leave it out, since the edit sees the model's own."
                )
            mask = self.mask if self.mask.shape == (batch, new) else mask
        if mask is not None and len(mask) == batch and mask.shape[1] >= new:
            return tokens.masked_fill(mask[:, -new:].cpu() == 0, PADDING).tolist()
        if call.generation or new == 1:
            return tokens.tolist()
        return [_without_padding(row, padding, is_alone=batch == 1) for row in tokens.tolist()]


def _without_padding(tokens: list[int], padding: Collection[int], is_alone: bool) -> list[int]:
    """With no mask, a row that ends in padding tokens is padded. A lone row may end in one."""
    length = len(tokens)
    while length > 1 and tokens[length - 1] in padding and tokens[length - 1] == tokens[-1]:
        length -= 1
    if is_alone and length == len(tokens) - 1:
        return tokens
    return tokens[:length] + [PADDING] * (len(tokens) - length)


def prompt_length(call: Call, row: Row) -> int:
    """Without any padding on the right. Under `generate`, part of it may be still to come."""
    length = len(row)
    if generation := call.generation:
        generation.length = generation.length or length
        length = generation.length
    while 1 < length <= len(row) and row.transcript.tokens[length - 1] == PADDING:
        length -= 1
    return length


def continues_a_reply(call: Call, row: Row, new: Sequence[int]) -> bool:
    """Whether the `new` tokens, which `row` does not yet hold, come after the prompt."""
    if call.generation:
        return call.generation.length is not None and len(row) >= call.generation.length
    if len(new) > 1 or (row.answer is None and row.edited_from is None):
        return False
    if not row.is_guess or row.answer != len(row) - 1:
        return True
    # A cache may hold all of a prompt but its last token.
    return row.transcript.copy().extend(new).end_of_prefix(len(row) + 1) != len(row)


def find_answer(call: Call, row: Row) -> int | None:
    """The prompt's last token, given a `row` that ends with some of the prompt.

    Where a label already follows the fitted answer prefix, as when a harness scores a longer
    continuation, the prompt ended before that label.
    """
    length = prompt_length(call, row)
    if length > len(row):
        return length - 1
    answer = row.transcript.end_of_prefix(length)
    is_sure = answer is not None or call.generation is not None
    if not is_sure and (call.is_refill or (row.answer is not None and not row.is_guess)):
        return None
    answer = length - 1 if answer is None else answer
    if row.is_guess and answer != row.answer:
        raise KappaLensError(
            "This cache was filled under the edit, which took its last token for the end of the "
            "prompt; pass at= with the position of the prompt's last token, or fill the cache "
            "without the edit."
        )
    if answer == row.answer:
        return None
    row.answer, row.is_guess = answer, not is_sure
    return answer
