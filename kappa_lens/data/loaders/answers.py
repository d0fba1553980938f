"""How the answers are encoded, decided from whole columns and refused where it is in doubt."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from string import ascii_lowercase
from typing import Any

from kappa_lens.data.loaders.labels import LABEL_PREFIX
from kappa_lens.data.loaders.names import named
from kappa_lens.data.loaders.options import as_mark, parsed_literal
from kappa_lens.data.loaders.table import (
    BadRowError,
    Options,
    Overrides,
    as_text,
    is_blank,
    most,
    shown,
)
from kappa_lens.utils.errors import KappaLensError

MEANINGS = {
    "letter": "letters or the options' own labels",
    "text": "the options' texts",
    "from-0": "numbers that count from 0",
    "from-1": "numbers that count from 1",
    "flags": "a flag on each option",
}
SEVERAL = "it has several right answers, which is unsupported"
_NOUN = re.compile(r"^(?:option|choice|answer|ans):?")


@dataclass(frozen=True)
class Key:
    """One reading of one column: each row's right option, or None where it does not fit."""

    column: str
    reading: str
    places: list[int | None]

    @cached_property
    def fits(self) -> int:
        return len(self.places) - self.places.count(None)

    def conflict(self, other: "Key") -> int | None:
        """The first row that both can read and that they read differently."""
        pairs = enumerate(zip(self.places, other.places, strict=True))
        return next((i for i, (a, b) in pairs if a != b and None not in (a, b)), None)

    def alone(self, other: "Key") -> list[int]:
        """The rows that only this reading fits."""
        pairs = enumerate(zip(self.places, other.places, strict=True))
        return [i for i, (a, b) in pairs if a is not None and b is None]


@dataclass
class AnswerColumns:
    """Every column of one table that may hold the answers."""

    table: str
    row_numbers: list[int]
    options: list[Options]
    values: dict[str, list[Any]]
    notes: list[str]

    def possible_keys(self, overrides: Overrides) -> list[Key]:
        """The readings that nothing rules out, best first. Several mean that they differ."""
        by_column = {column: self._readings(column, overrides) for column in self.values}
        ranked = sorted(by_column.values(), key=lambda keys: -keys[0].fits)
        # A column that mostly names no option is something else, such as a worked solution.
        usable = [keys for keys in ranked if 2 * keys[0].fits > len(self.options)] or ranked[:1]
        agreed = [
            key
            for key in usable[0]
            if all(any(key.conflict(other) is None for other in keys) for keys in usable[1:])
        ]
        if not agreed:
            first = usable[0][0]
            other, row = next(
                (k, row) for k, *_ in usable[1:] if (row := first.conflict(k)) is not None
            )
            raise KappaLensError(
                f"{self.table}, row {self.row_numbers[row]}: {first.column!r} and {other.column!r} "
                "give different answers; choose one with --column answer=NAME."
            )
        return agreed

    def names_options(self, column: str) -> bool:
        """Whether most of a column's cells can be read as one of their row's options."""
        return most(
            any(read(value, _token(value), options) is not None for read in _READERS.values())
            for value, options in zip(self.values[column], self.options, strict=True)
            if not is_blank(value)
        )

    def _readings(self, column: str, overrides: Overrides) -> list[Key]:
        values = self.values[column]
        tokens = [_token(value) for value in values]
        keys = [
            Key(column, reading, list(map(read, values, tokens, self.options)))
            for reading, read in _READERS.items()
            if overrides.answers_are in (None, reading) or reading == "flags"
        ]
        best = max(keys, key=lambda key: key.fits)
        rivals = [key for key in keys if best.conflict(key) is not None]
        if best.reading == "letter":  # Labels that the source itself gives outrank counting.
            rivals = [k for k in rivals if k.reading == "text" or k.alone(best)]
        rivals = [key for key in rivals if not self._rules_out(best, key, overrides.skip_invalid)]
        if best.reading.startswith("from-") and not overrides.answers_are:
            numbers = sum(_number(token) is not None for token in tokens)
            if 2 * best.fits < numbers:  # Values such as prices, a few of which happen to be small.
                return [key for key in keys if key.reading == "text"]
        return [best, *rivals]

    def _rules_out(self, best: Key, rival: Key, skipping: bool) -> bool:
        support, doubt = len(best.alone(rival)), len(rival.alone(best))
        # Many rows that fit only the rival suggest two files joined. Skipping them would hide
        # that the rest of the second file is misread.
        if support < max(1, 3 * doubt) or (skipping and doubt > max(2, len(self.options) / 50)):
            return False
        if 5 * support < sum(1 / len(options.texts) for options in self.options):
            self.notes.append(
                f"{self.table}: {best.column!r} was read as {MEANINGS[best.reading]}, but only "
                f"{self._rows(best.alone(rival))} speaks against {MEANINGS[rival.reading]}; "
                "confirm with --answers-are."
            )
        return True

    def ambiguity(self, keys: list[Key]) -> KappaLensError:
        first, second = keys[:2]
        misfits = [
            f"{key.reading} does not fit {self._rows(rows)}"
            for key, other in ((first, second), (second, first))
            if (rows := other.alone(key))
        ]
        return KappaLensError(
            f"{self.table}: the answers in {first.column!r} are ambiguous: they could be "
            f"{' or '.join(MEANINGS[key.reading] for key in keys)}"
            + (f" ({'; '.join(misfits)})" if misfits else "")
            + f". Give {' or '.join(f'--answers-are {key.reading}' for key in keys)}."
        )

    def _rows(self, rows: list[int]) -> str:
        listed = ", ".join(f"row {self.row_numbers[row]}" for row in rows[:5])
        return listed + (f" and {len(rows) - 5} more" if len(rows) > 5 else "")


def choose_keys(tables: Sequence[AnswerColumns], overrides: Overrides) -> list[Key]:
    """One key a table. A split too small to settle the matter follows the other splits."""
    possible = [table.possible_keys(overrides) for table in tables]
    settled = {
        keys[0].reading: table.table
        for table, keys in zip(tables, possible, strict=True)
        if len(keys) == 1 and keys[0].fits
    }
    if "from-0" in settled and "from-1" in settled:
        raise KappaLensError(
            f"The answers count from 0 in {settled['from-0']} but from 1 in {settled['from-1']}; "
            "make them agree, or give --answers-are."
        )
    chosen = []
    for table, keys in zip(tables, possible, strict=True):
        following = [key for key in keys if key.reading in settled and key.fits == keys[0].fits]
        if len(keys) > 1 and len(following) != 1:
            raise table.ambiguity(keys)
        chosen.append(following[0] if len(keys) > 1 else keys[0])
    return chosen


def misfit(value: Any, options: Options, key: Key) -> BadRowError:
    """Why an answer names no option."""
    if isinstance(value, BadRowError):
        return value
    if is_blank(value):
        return BadRowError("it has no answer")
    parsed, text = parsed_literal(value), as_text(value).strip()
    if isinstance(parsed, list) and len(parsed) > 1:
        if all(as_mark(item) is False for item in parsed):
            return BadRowError("no option is marked as right")
        return BadRowError(SEVERAL)
    if len(_matching(text, options.texts)) > 1:
        return BadRowError(f"the answer {shown(value)} matches several options")
    parts = re.split(r"[,;|/&+\n]| and ", text[:2000])
    if len(parts) == 1:
        parts = list(text) if re.fullmatch("[A-Z]{2,6}", text) else text.split()
    readers = _READERS.values()
    if len(parts) > 1 and all(
        any(read(part, _token(part), options) is not None for read in readers)
        for part in parts[:26]
    ):
        return BadRowError(f"{SEVERAL} ({shown(value)})")
    others = f" (the other answers are {MEANINGS[key.reading]})" if key.fits else ""
    return BadRowError(
        f"the answer {shown(value)} is outside its {len(options.texts)} options{others}"
    )


def _single(value: Any) -> Any:
    """The one answer inside ["B"] or {"label": "B"}."""
    value = parsed_literal(value)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict):
        keys = named("option label", value) + named("option text", value)
        return value[keys[0]] if keys else None
    return value


def _token(value: Any) -> str:
    text = as_text(_single(value))
    return _bare(text) if len(text) < 100 else ""


@lru_cache(maxsize=4096)
def _bare(label: str) -> str:
    """ "b" for "(B)", and "option2" for "Option 2"."""
    text = re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", label).casefold())
    return text.lstrip("([").rstrip(")].:")


def _by_letter(value: Any, token: str, options: Options) -> int | None:
    labels = [_bare(label) for label in options.labels]
    # Letters count by position only where the source has not given the options letters itself.
    letters = list(ascii_lowercase[: len(options.texts)])
    if not set(letters).isdisjoint(labels):
        letters = labels
    if token and labels.count(token) == 1:
        return labels.index(token)
    if (letter := _NOUN.sub("", token)).isalpha() and letters.count(letter) == 1:
        return letters.index(letter)
    if isinstance(value, str) and (prefix := LABEL_PREFIX.match(value)):  # As in "B) Paris".
        label, places = _bare(prefix[0]), _matching(value[prefix.end() :], options.texts)
        for known in (labels, letters):
            if label in known and known.index(label) in places:
                return known.index(label)
    return None


@lru_cache(maxsize=4096)
def _number(token: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,18})(\.0+)?(e\+?0+)?", _NOUN.sub("", token))
    return int(match[1]) if match else None


def _counting_from(start: int) -> Callable[[Any, str, Options], int | None]:
    def by_number(value: Any, token: str, options: Options) -> int | None:
        number = _number(token)
        if number is None or not 0 <= number - start < len(options.texts):
            return None
        return number - start

    return by_number


def _by_text(value: Any, token: str, options: Options) -> int | None:
    places = _matching(as_text(value), options.texts)
    if not places and (inner := _single(value)) is not value:
        places = _matching(as_text(inner), options.texts)
    return places[0] if len(places) == 1 else None


def _matching(answer: str, texts: list[str]) -> list[int]:
    """The options equal to the answer, or failing that, equal but for case and spacing."""
    if answer in texts:
        return [i for i, text in enumerate(texts) if text == answer]
    for form in (str.strip, _loose):
        wanted = form(answer)
        if wanted and (places := [i for i, text in enumerate(texts) if form(text) == wanted]):
            return places
    return []


def _loose(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")
    # A spreadsheet or a DataFrame turns 1.50 into 1.5, and 2 into 2.0.
    is_decimal = "." in text and text.replace(".", "", 1).lstrip("-").isdecimal()
    return text.rstrip("0").removesuffix(".") if is_decimal else text


def _by_flags(value: Any, token: str, options: Options) -> int | None:
    value = parsed_literal(value)
    if not isinstance(value, list) or len(value) < len(options.texts):
        return None
    marks = [as_mark(item) for item in value]
    if None in marks or marks.count(True) != 1 or marks.index(True) >= len(options.texts):
        return None
    return marks.index(True)


# Where two readings agree on every row, the earlier one is reported.
_READERS = {
    "letter": _by_letter,
    "text": _by_text,
    "from-0": _counting_from(0),
    "from-1": _counting_from(1),
    "flags": _by_flags,
}
