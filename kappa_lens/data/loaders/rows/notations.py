"""Match one answer to an option, in each notation: as a letter, a text, a number or flags."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache, partial
from string import ascii_lowercase
from typing import Any, NamedTuple

from kappa_lens.data.loaders.table import BadRowError
from kappa_lens.data.loaders.text.cells import as_flag, as_text, is_blank, short_repr
from kappa_lens.data.loaders.text.labels import LABEL_PREFIX, Label, Options
from kappa_lens.data.loaders.text.literals import parse_literal
from kappa_lens.data.loaders.text.names import named
from kappa_lens.data.questions import normalise_text

SEVERAL_ANSWERS = "it has several right answers, which is unsupported"
# As in "Option B" and "The answer is B", once the spaces are gone.
_LEADING_WORDS = re.compile(r"^(?:(?:the)?(?:correct)?answeris|option|choice|answer|ans):?\(?")
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(\.0+)?(e\+?0+)?")


class Answer(NamedTuple):
    """An answer's cell, and the label or number in it, which is worked out only once."""

    value: Any
    token: str

    @classmethod
    def parse(cls, value: Any) -> "Answer":
        text = as_text(_unwrap(value))
        return cls(value, _normalise_label(text) if len(text) < 100 else "")

    @property
    def number(self) -> int | None:
        return _parse_number(self.token)


class Notation(NamedTuple):
    description: str
    match: Callable[[Answer, Options], int | None]  # Gives the right option's index, or None.


def _match_letter(answer: Answer, options: Options) -> int | None:
    labels = [_normalise_label(label) for label in options.labels]
    if answer.token and labels.count(answer.token) == 1:
        return labels.index(answer.token)
    # Letters count by position only where the source has not given the options letters itself.
    letters = list(ascii_lowercase[: len(options.texts)])
    if not set(letters).isdisjoint(labels):
        letters = labels
    letter = _LEADING_WORDS.sub("", answer.token)
    if letter.isalpha() and letters.count(letter) == 1:
        return letters.index(letter)
    prefix = LABEL_PREFIX.match(as_text(answer.value))
    if prefix:  # As in "B) Paris", where the label and the text must agree.
        label = Label.from_match(prefix).name.lower()
        same_text = _options_with_text(prefix.string[prefix.end() :], options.texts)
        for known in (labels, letters):
            if label in known and known.index(label) in same_text:
                return known.index(label)
    return None


def _match_text(answer: Answer, options: Options) -> int | None:
    indices = _options_with_text(as_text(answer.value), options.texts)
    if indices:
        return indices[0] if len(indices) == 1 else None
    inner = _unwrap(answer.value)
    if isinstance(inner, list):
        return _match_spellings(inner, options)
    if inner is not answer.value:
        indices = _options_with_text(as_text(inner), options.texts)
    return indices[0] if len(indices) == 1 else None


def _match_spellings(spellings: list[Any], options: Options) -> int | None:
    """Match a list of accepted replies, such as ["B", "dog"], if all name the same option."""
    indices: set[int | None] = set()
    for spelling in spellings:
        if not isinstance(spelling, str) or as_flag(spelling) is not None:
            return None
        by_letter = _match_letter(Answer.parse(spelling), options)
        indices.update(_options_with_text(spelling, options.texts) or [by_letter])
    return indices.pop() if len(indices) == 1 else None


def _match_number(answer: Answer, options: Options, start: int) -> int | None:
    number = answer.number
    if number is None or not 0 <= number - start < len(options.texts):
        return None
    return number - start


def _match_flags(answer: Answer, options: Options) -> int | None:
    values = parse_literal(answer.value)
    if not isinstance(values, list) or len(values) < len(options.texts):
        return None
    flags = [as_flag(value) for value in values]
    if None in flags or flags.count(True) != 1 or flags.index(True) >= len(options.texts):
        return None
    return flags.index(True)


# Where two notations agree on every row, the earlier one is reported.
NOTATIONS = {
    "letter": Notation("letters or the options' own labels", _match_letter),
    "text": Notation("the options' texts", _match_text),
    "from-0": Notation("numbers that count from 0", partial(_match_number, start=0)),
    "from-1": Notation("numbers that count from 1", partial(_match_number, start=1)),
    "flags": Notation("a flag on each option", _match_flags),
}


def names_an_option(value: Any, options: Options) -> bool:
    """Return whether a value matches an option in any notation."""
    answer = Answer.parse(value)
    return any(notation.match(answer, options) is not None for notation in NOTATIONS.values())


def unmatched_answer_error(value: Any, options: Options, notation: str | None) -> BadRowError:
    """Say why an answer names no option. `notation` is that of the other rows, if any matched."""
    if isinstance(value, BadRowError):
        return value
    if is_blank(value):
        return BadRowError("it has no answer")
    parsed = parse_literal(value)
    if isinstance(parsed, list) and len(parsed) > 1:
        if all(as_flag(item) is False for item in parsed):
            return BadRowError("no option is marked as right")
        return BadRowError(SEVERAL_ANSWERS)
    text = as_text(value).strip()
    if len(_options_with_text(text, options.texts)) > 1:
        return BadRowError(f"the answer {short_repr(value)} matches several options")
    parts = _split_answers(text)
    if len(parts) > 1 and all(names_an_option(part, options) for part in parts[:26]):
        return BadRowError(f"{SEVERAL_ANSWERS} ({short_repr(value)})")
    cause = f"the answer {short_repr(value)} is outside its {len(options.texts)} options"
    if notation:
        cause += f" (the other answers are {NOTATIONS[notation].description})"
    return BadRowError(cause)


def _split_answers(text: str) -> list[str]:
    """Split "A, C", "A C" or "AC" into single answers."""
    parts = re.split(r"[,;|/&+\n]| and ", text[:2000])
    if len(parts) > 1:
        return parts
    return list(text) if re.fullmatch("[A-Z]{2,6}", text) else text.split()


def _unwrap(value: Any) -> Any:
    """Return the one answer inside ["B"] or {"label": "B"}."""
    value = parse_literal(value)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict):
        keys = named("option label", value) + named("option text", value)
        return value[keys[0]] if keys else None
    return value


@lru_cache(maxsize=4096)
def _normalise_label(label: str) -> str:
    """Return "b" for "(B)", and "option2" for "Option 2"."""
    text = re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", label).casefold())
    return text.lstrip("([").rstrip(")].:")


@lru_cache(maxsize=4096)
def _parse_number(token: str) -> int | None:
    match = _WHOLE_NUMBER.fullmatch(_LEADING_WORDS.sub("", token))
    return int(match[1]) if match else None


def _options_with_text(answer: str, texts: list[str]) -> list[int]:
    """List the options that equal the answer, or failing that, do so but for case and spacing."""
    if answer in texts:
        return [index for index, text in enumerate(texts) if text == answer]
    for normalise in (str.strip, _normalise_text):
        wanted = normalise(answer)
        if not wanted:
            continue
        if indices := [index for index, text in enumerate(texts) if normalise(text) == wanted]:
            return indices
    return []


def _normalise_text(text: str) -> str:
    text = normalise_text(unicodedata.normalize("NFC", text))
    # A spreadsheet or a DataFrame turns 1.50 into 1.5, and 2 into 2.0.
    is_decimal = "." in text and text.replace(".", "", 1).lstrip("-").isdecimal()
    return text.rstrip("0").removesuffix(".") if is_decimal else text
