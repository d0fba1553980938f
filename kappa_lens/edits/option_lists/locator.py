"""Turn token ids into text and back, for edits that must find a question in a user's call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from kappa_lens.utils.adapters import padding_ids

# In our text, each special token is one private-use character, so that no user's text is one.
_FIRST_SPECIAL = 0xF0000
SPECIAL = re.compile("[\U000f0000-\U000ffffd]")
_VOCABULARIES: WeakKeyDictionary[Any, tuple[int, str, dict[str, str]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Locator:
    """The parts of a tokenizer that an edit carries, since a plain model comes with none.

    Attributes:
        vocabulary: Each token's text, with NUL between them.
        header: What the chat template puts before a reply, or nothing.
        padding: The tokens that may fill a row on the right.
        symbols: Labels to look for, besides letters and numbers.
        prefixes: The answer prefix of the prompts that the edit was fitted in.
        token_bytes: The bytes of each token that holds part of a character, in hexadecimal.
    """

    vocabulary: str = field(repr=False)
    header: str
    padding: Sequence[int] = field(hash=False)
    symbols: Sequence[str] = field(hash=False)
    prefixes: Sequence[str] = field(hash=False)
    token_bytes: dict[str, str] = field(default_factory=dict, repr=False, hash=False)

    @classmethod
    def of(
        cls, tokenizer: Any, header: Sequence[int], symbols: Sequence[str], prefix: str
    ) -> "Locator":
        vocabulary, token_bytes = _vocabulary_of(tokenizer)
        pieces = _split(vocabulary)
        opening = "".join(pieces[token] for token in header).strip()
        return cls(
            vocabulary, opening, padding_ids(tokenizer), list(symbols), [prefix], token_bytes
        )

    @property
    def pieces(self) -> list[str]:
        return _split(self.vocabulary)

    def spellings(self, label: str) -> list[int]:
        """List the tokens that give this label, with or without a space or bracket before it."""
        forms = _forms(self.vocabulary, label)
        usual = ((before, "") for before in ("", " ", "(", " ("))
        return [forms[form] for form in usual if form in forms]

    def label_tokens(self, labels: Sequence[str]) -> list[list[int]]:
        """List a token for each label, in every form that they share: "A", " A", "(A" and so on."""
        forms = [_forms(self.vocabulary, label) for label in labels]
        shared = [form for form in forms[0] if all(form in other for other in forms)]
        return [[tokens[form] for tokens in forms] for form in shared]


@lru_cache(maxsize=8)
def _split(vocabulary: str) -> list[str]:
    return vocabulary.split("\0")


@lru_cache(maxsize=512)
def _forms(vocabulary: str, label: str) -> dict[tuple[str, str], int]:
    """Find a label's tokens, by the punctuation before and after it."""
    pattern = re.compile(rf"([^\w\n]{{0,3}}){re.escape(label)}([^\w\n]{{0,2}})")
    pieces = enumerate(_split(vocabulary))
    found = ((pattern.fullmatch(piece), token) for token, piece in pieces if label in piece)
    return {(match[1], match[2]): token for match, token in found if match}


def _vocabulary_of(tokenizer: Any) -> tuple[str, dict[str, str]]:
    """Decode a tokenizer's whole vocabulary, once for as long as it gains no tokens."""
    size, known = len(tokenizer), _VOCABULARIES.get(tokenizer)
    if known is None or known[0] != size:
        pieces = _decode_each(tokenizer)
        special = [id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special]
        for number, token in enumerate(special):
            pieces[token] = chr(_FIRST_SPECIAL + number)
        known = size, "\0".join(pieces), _partial_characters(tokenizer, pieces)
        _VOCABULARIES[tokenizer] = known
    return known[1:]


def _decode_each(tokenizer: Any) -> list[str]:
    # After another token, because SentencePiece drops a lone token's leading space.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    rows = [anchor, *([*anchor, token] for token in range(max(tokenizer.get_vocab().values()) + 1))]
    first, *texts = tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
    return [text[len(first) :].replace("\0", "\ufffd") for text in texts]


def _partial_characters(tokenizer: Any, pieces: Sequence[str]) -> dict[str, str]:
    """Find the bytes of each token that holds only part of a character.

    Small vocabularies spell most of the world's characters in several tokens.
    """
    tokens = [token for token, piece in enumerate(pieces) if "\ufffd" in piece]
    byte_of, found = _byte_alphabet(), {}
    for token, name in zip(tokens, tokenizer.convert_ids_to_tokens(tokens), strict=True):
        if fallback := re.fullmatch("<0x(..)>", name):  # SentencePiece
            found[str(token)] = fallback[1]
        elif all(letter in byte_of for letter in name):  # byte-level BPE
            found[str(token)] = bytes(byte_of[letter] for letter in name).hex()
    return found


def _byte_alphabet() -> dict[str, int]:
    """Map the characters of byte-level BPE to the bytes that they stand for.

    A printable byte is written as itself, and the others are numbered from 256.
    """
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}
