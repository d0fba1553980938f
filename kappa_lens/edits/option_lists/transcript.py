"""Follow one sequence's tokens as they arrive, and find the question that is open after each.

What holds after a token depends on that token and earlier ones alone. A token costs the same
whatever the length of the context, because only the last `_WINDOW` are ever searched.
"""

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from kappa_lens.edits.option_lists import wording
from kappa_lens.edits.option_lists.lists import OptionList, last_list
from kappa_lens.edits.option_lists.locator import SPECIAL, Locator

PADDING, UNSEEN = -1, -2  # an unseen token went into a cache while the edit was off
_WINDOW = 2048
_UP_TO_LAST_SPECIAL = re.compile(f"(?:.*{SPECIAL.pattern})?", re.DOTALL)


@dataclass(frozen=True)
class FoundQuestion:
    """A question's options. `ends` are their last tokens, and `stem` is the text before them."""

    labels: tuple[str, ...]
    options: tuple[str, ...]
    ends: tuple[int, ...]
    kinds: frozenset[str]
    stem: str
    is_asked: bool  # or else only the reply can show that it is a question
    awaits_answer: bool  # whether a label may come first in the reply


class _State(NamedTuple):
    """What is known after one token.

    The reply runs on from the `anchor`: a chat's header, or else the last line break or colon. The
    text up to an anchor is searched only when some position asks for it.
    """

    anchor: int | None = None
    since_anchor: str = ""
    in_chat_reply: bool = False
    tail: str = ""  # enough of the text to see a chat's header


class Transcript:
    """One sequence's tokens, which are decoded and searched only on request."""

    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self.tokens: list[int] = []
        self._pieces: list[str] = []
        self._states: list[_State] = []
        self._searched: tuple[int, FoundQuestion | str, str] | None = None  # the latest anchor's

    def __len__(self) -> int:
        return len(self.tokens)

    def copy(self) -> "Transcript":
        other = Transcript(self.locator)
        other.tokens = self.tokens[:]
        other._pieces = self._pieces[:]
        other._states = self._states[:]
        other._searched = self._searched
        return other

    def cut(self, length: int) -> None:
        del self.tokens[length:], self._pieces[length:], self._states[length:]
        if self._searched and self._searched[0] >= length:
            self._searched = None

    def extend(self, tokens: Iterable[int]) -> "Transcript":
        self.tokens += tokens
        return self

    def unpadded_length(self, length: int) -> int:
        """Return `length`, less the padding that ends the first `length` tokens."""
        while 1 < length <= len(self) and self.tokens[length - 1] == PADDING:
            length -= 1
        return length

    def question_at(self, position: int) -> FoundQuestion | str:
        """Return the question whose label may directly follow that token, or why there is none."""
        self._read_through(position)
        anchor, since_anchor, in_chat_reply, _ = self._states[position]
        if anchor is None:
            return wording.NO_LIST
        if not self._searched or self._searched[0] != anchor:
            search = self._in_last_turn if in_chat_reply else self._in_plain_text
            self._searched = anchor, *search(anchor + 1)
        _, question, reply = self._searched
        if isinstance(question, str):
            return question
        reply += since_anchor
        if reply.strip() in self._answer_prefixes:
            return question
        if not (in_chat_reply or question.awaits_answer or re.search(r"\w\w|[:：={]", reply)):
            return wording.NO_REPLY  # one more option may follow
        if not (question.is_asked or wording.opens_an_answer(reply, question.stem)):
            return wording.NOT_A_QUESTION
        return wording.reason_from_reply(reply, question.labels, question.options) or question

    def count_options(self, length: int) -> int | None:
        """Count the options of the last list with the fitted symbols in `length` tokens."""
        symbols = tuple(self.locator.symbols)
        found = last_list(SPECIAL.sub("\n", self._window(length)[0]), symbols, first=symbols[0])
        return len(found.labels) if found else None

    def end_of_prefix(self, length: int) -> int | None:
        """Find the token that ends the fitted answer prefix, if only the answer's line follows."""
        text, start, bounds = self._window(length)
        symbols = tuple(self.locator.symbols)
        written = text.rstrip()
        if SPECIAL.match(written[-1:]):  # a turn's end
            written = written[:-1].rstrip()
        line_start = written.rfind("\n") + 1
        line = written[line_start:]
        label = "|".join(map(re.escape, symbols))
        for prefix in self._answer_prefixes:
            # After a bracket, whatever comes is the answer.
            answer = "" if prefix.endswith(("(", "[")) else rf"(?= ?(?:{label})\b| ?\Z)"
            if (match := re.search(re.escape(prefix) + answer, line)) is None:
                continue
            end = line_start + match.end()
            if not text[end:].strip():
                return length - 1
            is_this_turn = not SPECIAL.search(line, match.end())
            if is_this_turn and last_list(SPECIAL.sub("\n", text[:end]), symbols):
                return start + bisect_right(bounds, end) - 1
        return None

    @property
    def _answer_prefixes(self) -> list[str]:
        return [prefix.strip() for prefix in self.locator.prefixes if prefix.strip()]

    def _window(self, length: int) -> tuple[str, int, list[int]]:
        """Return the text before `length`, its first token, and where in it each token ends."""
        self._decode_through(length - 1)
        start = max(length - _WINDOW, 0)
        pieces = self._pieces[start:length]
        return "".join(pieces), start, list(accumulate(map(len, pieces)))

    def _decode_through(self, position: int) -> None:
        """Decode tokens up to `position`. A character in several tokens goes with the last."""
        known, partial = self.locator.pieces, self.locator.token_bytes
        for index in range(len(self._pieces), position + 1):
            token = self.tokens[index]
            if str(token) not in partial:
                self._pieces.append(known[token] if 0 <= token < len(known) else "")
                continue
            earlier = self.tokens[max(index - 3, 0) : index]
            before = b"".join(bytes.fromhex(partial.get(str(other), "20")) for other in earlier)
            decoder = codecs.getincrementaldecoder("utf-8")("ignore")
            decoder.decode(before)
            self._pieces.append(decoder.decode(bytes.fromhex(partial[str(token)])))

    def _read_through(self, position: int) -> None:
        self._decode_through(position)
        for index in range(len(self._states), position + 1):
            self._states.append(self._after(index, self._states[-1] if index else _State()))

    def _after(self, index: int, state: _State) -> _State:
        header, piece = self.locator.header, self._pieces[index]
        recent = state.tail + piece
        tail = recent[max(len(recent) - len(header) + 1, 0) :]
        if header and header in recent:
            return _State(index, "", True, tail)
        is_special = bool(SPECIAL.match(piece))
        ends_turn = self.tokens[index] in self.locator.padding or header.startswith(piece)
        if is_special and (ends_turn or not state.in_chat_reply):
            return _State(tail=tail)
        if not state.in_chat_reply and re.search("[\n:：]", piece):
            return _State(index, "", False, tail)
        since_anchor = (state.since_anchor + piece)[: wording.LONGEST_LEAD_IN + 1]
        return _State(state.anchor, since_anchor, state.in_chat_reply, tail)

    def _in_last_turn(self, length: int) -> tuple[FoundQuestion | str, str]:
        """Find the question in the user's last turn, and the start of the reply."""
        text, start, bounds = self._window(length)
        text, _, reply = text.rpartition(self.locator.header)
        turn_start = self._turn_start(text)
        request = text[turn_start:]
        if (found := last_list(request, tuple(self.locator.symbols))) is None:
            return wording.NO_LIST, reply
        return self._located(request, found, start, [n - turn_start for n in bounds]), reply

    def _in_plain_text(self, length: int) -> tuple[FoundQuestion | str, str]:
        """Find the question in a text without turns, whose last line is taken for the reply."""
        text, start, bounds = self._window(length)
        turn_start, symbols = self._turn_start(text), tuple(self.locator.symbols)
        text = text[turn_start:]
        reply_start = text.rfind("\n") + 1
        if on_this_line := last_list(text[reply_start:], symbols):
            reply_start += on_this_line.end
        request, reply = text[:reply_start], text[reply_start:].lstrip(".,;")
        if (found := last_list(request, symbols)) is None:
            return wording.NO_LIST, reply
        options = [request[first:stop] for first, stop in found.spans]
        if reason := wording.reason_from_closing(request[found.end :], found.labels, options):
            return reason, reply
        return self._located(request, found, start, [n - turn_start for n in bounds]), reply

    def _turn_start(self, text: str) -> int:
        after_special = _UP_TO_LAST_SPECIAL.match(text)
        assert after_special is not None
        header = self.locator.header
        return max(after_special.end(), text.rfind(header) if header else 0)

    def _located(
        self, request: str, found: OptionList, first_token: int, bounds: list[int]
    ) -> FoundQuestion | str:
        """Check that a list holds a question's options, and find their last tokens.

        `bounds` has the end of each token in `request`, from `first_token` on.
        """
        labels, stem, closing = found.labels, request[: found.start], request[found.end :]
        options = tuple(request[first:stop] for first, stop in found.spans)
        # A list with other labels is part of the question, such as numbered statements.
        if earlier := last_list(stem, tuple(self.locator.symbols), first=labels[0]):
            earlier_options = [stem[first:stop] for first, stop in earlier.spans]
            stem = stem[earlier.end :]
            if not wording.is_answered(stem, earlier.labels, earlier_options):
                return wording.SEVERAL_LISTS
        if reason := wording.reason_from_list(stem, closing, labels, options):
            return reason
        return FoundQuestion(
            labels,
            options,
            ends=tuple(first_token + bisect_right(bounds, stop - 1) for _, stop in found.spans),
            kinds=wording.kinds_of(stem, closing, options),
            stem=stem,
            is_asked=wording.is_asked(stem, closing, labels),
            awaits_answer=bool(re.search(r"\w", closing)),
        )
