"""From token ids to the last question's options, and the tokens at which its answer is due."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, islice
from typing import Any

from kappa_lens._locating.cues import asks_something_else, asks_to_choose, cued_offsets
from kappa_lens._locating.lists import OptionList, last_list
from kappa_lens._prompts import space_after

# In our text, each special token is one private-use character, so that no user's text is one.
_FIRST_SPECIAL = 0xF0000
_SPECIAL = re.compile("[\U000f0000-\U000ffffd]")
_UP_TO_LAST_SPECIAL = re.compile(f"(?:.*{_SPECIAL.pattern})?", re.DOTALL)


@dataclass(frozen=True)
class Cue:
    """One of `labels` is due. If it `is_early`, the model will probably open a bracket first."""

    labels: tuple[str, ...] = ()
    is_early: bool = False


@dataclass(frozen=True)
class Located:
    """`ends` are the options' last tokens. `cues` go by the token that a label is to follow."""

    labels: tuple[str, ...]
    options: tuple[str, ...]
    ends: tuple[int, ...]
    cues: Mapping[int, Cue]


@dataclass(frozen=True)
class Locator:
    """It holds what it needs of a tokenizer, because a plain Hugging Face model has none.

    Attributes:
        vocabulary: Each token's text, with NUL between them.
        header: What the chat template puts before a reply, or nothing.
        padding: The tokens that may fill a row on the right.
        symbols: Labels to look for, besides letters and numbers.
        prefixes: Texts that announce the answer, besides the usual ones.
    """

    vocabulary: str = field(repr=False)
    header: str
    padding: Sequence[int]
    symbols: Sequence[str]
    prefixes: Sequence[str]

    @classmethod
    def of(
        cls, tokenizer: Any, header: Sequence[int], symbols: Sequence[str], prefix: str
    ) -> "Locator":
        pieces = _decode_each(tokenizer)
        special = [id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special]
        for number, token in enumerate(special):
            pieces[token] = chr(_FIRST_SPECIAL + number)
        # lm-evaluation-harness pads with 0, whatever the tokenizer says.
        padding = sorted({0, tokenizer.pad_token_id or 0, tokenizer.eos_token_id or 0})
        opening = "".join(pieces[token] for token in header).strip()
        # A character that takes several tokens is unreadable piece by piece, but always alike.
        spelt = "".join(pieces[n] for n in tokenizer.encode(prefix, add_special_tokens=False))
        return cls("\0".join(pieces), opening, padding, list(symbols), sorted({prefix, spelt}))

    @property
    def pieces(self) -> list[str]:
        return _split(self.vocabulary)

    def spellings(self, label: str) -> list[int]:
        """The tokens that give this label, with or without a space or a bracket before it."""
        token_of = _tokens_by_piece(self.vocabulary)
        spelt = (before + label for before in ("", " ", "(", " ("))
        return [token_of[text] for text in spelt if text in token_of]

    def find(self, tokens: Sequence[int]) -> Located | None:
        """None unless the last question has labelled options, and a label is or was due."""
        length, known = len(tokens), self.pieces
        while length and tokens[length - 1] in self.padding:
            length -= 1
        pieces = [known[token] if token in range(len(known)) else "" for token in tokens[:length]]
        text = "".join(pieces)
        start, end, reply_start = self._last_turn(text)
        if not (found := last_list(text[start:end], tuple(self.symbols))):
            return None
        if not (offsets := self._due(text, start, end, reply_start, found)):
            return None
        bounds = list(accumulate(map(len, pieces)))
        spans = [(start + first, start + stop) for first, stop in found.spans]
        positions = [bisect_right(bounds, offset) - 1 for offset in offsets]
        return Located(
            found.labels,
            tuple(text[first:stop] for first, stop in spans),
            tuple(bisect_right(bounds, stop - 1) for _, stop in spans),
            {n: Cue(found.labels, self._is_early(text[: bounds[n]], found)) for n in positions},
        )

    def last_cue(self, tokens: Sequence[int]) -> Cue:
        """For what is to follow the last token. It has no labels where none is due."""
        found = self.find(tokens)
        return found.cues.get(len(tokens) - 1, Cue()) if found else Cue()

    def _is_early(self, text: str, found: OptionList) -> bool:
        """Whether the labels' bracket is still to come after `text`, in a token of its own."""
        if not found.bracket or text.rstrip().endswith(("(", "[", *map(str.strip, self.prefixes))):
            return False
        joined = space_after(text) + found.bracket + found.labels[0]
        return joined not in _tokens_by_piece(self.vocabulary)

    def _last_turn(self, text: str) -> tuple[int, int, int | None]:
        """Where the user's last turn starts and ends, and where a chat's reply to it starts."""
        end, reply_start = len(text), None
        if self.header and self.header in text:
            end = text.rindex(self.header)
            reply_start = end + len(self.header)
        after_special = _UP_TO_LAST_SPECIAL.match(text, 0, end)
        assert after_special is not None
        earlier_reply = text.rfind(self.header, 0, end) if self.header else 0
        return max(after_special.end(), earlier_reply), end, reply_start

    def _due(
        self, text: str, start: int, end: int, reply_start: int | None, found: OptionList
    ) -> list[int]:
        """The offsets in `text` at which a label is due."""
        before, list_end = text[start : start + found.start], start + found.end
        is_choice = asks_to_choose(before, text[list_end : end if reply_start else 0], found.labels)
        if reply_start is not None:
            if asks_something_else(text[list_end:end]) or _SPECIAL.search(text, reply_start):
                return []
            cued = cued_offsets(text[reply_start:], found.labels, self.prefixes, is_choice)
            return [reply_start + offset for offset in cued]
        # With no turns to go by, a question ends at its first answer, or at another question.
        reply = text[list_end:].lstrip(".,;")
        is_choice &= bool(re.search(r"\w", reply))  # or a bracket may begin one more option
        cued = islice(cued_offsets(reply, found.labels, self.prefixes, is_choice), 1)
        return [len(text) - len(reply) + n for n in cued if not asks_something_else(reply[:n])]


@lru_cache(maxsize=8)
def _split(vocabulary: str) -> list[str]:
    return vocabulary.split("\0")


@lru_cache(maxsize=1)
def _tokens_by_piece(vocabulary: str) -> dict[str, int]:
    return {piece: token for token, piece in enumerate(_split(vocabulary))}


def _decode_each(tokenizer: Any) -> list[str]:
    # After another token, because SentencePiece drops a lone token's leading space.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    rows = [anchor, *([*anchor, token] for token in range(max(tokenizer.get_vocab().values()) + 1))]
    first, *texts = tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
    return [text[len(first) :].replace("\0", "\ufffd") for text in texts]
