"""A row's options, from whichever shape they are stored in."""

import ast
import re
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from kappa_lens.data.loaders.entities import ENTITY, is_entity
from kappa_lens.data.loaders.labels import options_in_text
from kappa_lens.data.loaders.names import named, option_series
from kappa_lens.data.loaders.records import parse_json
from kappa_lens.data.loaders.table import (
    MAX_OPTIONS,
    BadRowError,
    Options,
    as_text,
    is_blank,
    most,
    shown,
)
from kappa_lens.utils.errors import KappaLensError

_MARKS = {
    **dict.fromkeys(["1", "1.0", "true", "yes", "y", "x", "correct", "right", "✓", "✔"], True),
    **dict.fromkeys(["0", "0.0", "false", "no", "n", "", "incorrect", "wrong", "-"], False),
}
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s++(?=['"]))?""")


def as_mark(value: Any) -> bool | None:
    """Whether a flag says "right"; None for a value that is no flag."""
    if isinstance(value, list | dict | BadRowError):
        return None
    return _MARKS.get(as_text(value).strip().lower())


def checked(values: Sequence[Any], labels: Sequence[Any] = (), marks: Any = None) -> Options:
    for value in values:
        if isinstance(value, BadRowError):
            raise value
        if isinstance(value, list | dict):
            raise BadRowError(f"the option {shown(value)} is not text")
    if (labels and len(labels) != len(values)) or (marks and len(marks) != len(values)):
        raise BadRowError("its options and their labels differ in number")
    texts = [as_text(value) for value in values]
    while texts and not texts[-1].strip():  # Padding, where option counts differ.
        texts.pop()
    if len(texts) > MAX_OPTIONS:
        raise BadRowError(f"it has {len(texts)} options, over the limit of {MAX_OPTIONS}")
    if len(texts) < 2:
        raise BadRowError("it has fewer than two options")
    if not all(text.strip() for text in texts):
        # Closing the gap would change what the later letters and numbers point to.
        raise BadRowError(f"option {[text.strip() for text in texts].index('') + 1} is empty")
    return Options(texts, [as_text(label) for label in labels[: len(texts)]], marks)


def options_in_cell(value: Any, separator: str | None, has_answer: bool) -> Options:
    if isinstance(value, BadRowError):
        raise value
    if isinstance(value, str):
        if separator:
            return checked(split_cell(value, separator))
        if options := _labelled_list(value):
            return checked(*options)
    if isinstance(value, dict):
        return _from_mapping(value, has_answer)
    if not isinstance(value, list):
        raise BadRowError("it has no options" if is_blank(value) else f"{shown(value)} is no list")
    if value and all(isinstance(item, dict) for item in value):
        keys = dict.fromkeys(key for item in value[: MAX_OPTIONS + 1] for key in item)
        if len(keys) == len(value) and all(len(item) == 1 for item in value):
            return _from_mapping({k: v for item in value for k, v in item.items()}, has_answer)
        return _from_parallel({key: [item.get(key) for item in value] for key in keys}, has_answer)
    if value and all(isinstance(item, list) and len(item) == 2 for item in value):
        pairs = {as_text(key): item for key, item in value}
        if len(pairs) == len(value):
            return _from_mapping(pairs, has_answer)
    return checked(value)


def _labelled_list(text: str) -> Options | None:
    """The options of a text that holds nothing else, such as "A) cat B) dog"."""
    question, options = options_in_text(text) or ("", None)
    return None if question else options


def _from_mapping(mapping: dict[str, Any], has_answer: bool) -> Options:
    if any(isinstance(value, list) for value in mapping.values()):
        return _from_parallel({k: v for k, v in mapping.items() if isinstance(v, list)}, has_answer)
    series = option_series(mapping)
    labels = list(filter(None, series)) if len(series) == len(mapping) else []
    flags = {"0", "1", "0.0", "1.0", "true", "false"}
    # Arrow gives every row the keys of all rows, with None for those that it lacks.
    present = {key: value for key, value in mapping.items() if value is not None}
    if all(as_text(v).lower() in flags for v in present.values()) and not (labels and has_answer):
        return checked(list(present), marks=list(present.values()))
    if len(labels) != len(mapping):
        labels = list(present)
    values = [mapping[label] for label in labels]
    if values and all(isinstance(value, dict) for value in values):
        return options_in_cell([{**mapping[k], "label": k} for k in labels], None, has_answer)
    if all(isinstance(value, int | float) for value in values) and not series:
        raise BadRowError("its options have scores other than 0 and 1")
    return checked(values, labels)


def _from_parallel(lists: dict[str, list[Any]], has_answer: bool) -> Options:
    marks = [key for key in named("mark", lists) if None not in map(as_mark, lists[key])]
    texts = named("option text", lists) or named("option label", lists)
    texts = [key for key in texts if key not in marks] or texts
    if not texts:
        raise BadRowError(f"none of its options' keys {shown(list(lists))} names their text")
    marks = [key for key in marks if key != texts[0]]
    label_key = next((key for key in named("option label", lists) if key != texts[0]), "")
    labels = lists[label_key] if label_key else []
    distinct = len(set(map(as_text, labels))) == len(labels)
    flags = lists[marks[0]] if marks else None
    # Labels 0 and 1 are flags, unless they only number two options for an answer column.
    if not marks and "label" in label_key.lower() and not (distinct and has_answer):
        flags = labels if None not in map(as_mark, labels) else None
    return checked(lists[texts[0]], labels if distinct else (), flags)


def parsed_literal(value: Any) -> Any:
    """A list or mapping that was saved as text by JSON, Python or NumPy; anything else as it is."""
    if not isinstance(value, str) or value[:1] + value[-1:] not in ("[]", "{}", "()"):
        return value
    try:
        return parse_json(value)
    except (ValueError, RecursionError):
        if len(value) > 100_000 or (value[0] == "(" and "," not in value):
            return value
    # NumPy leaves out the commas, and Python would then join the strings into one.
    source = _STRING.sub(lambda match: match[1] + ("," if match[2] else ""), value)
    source = re.sub(r"(?<=\]),\s*+dtype=[\w<']+(?=\))", "", source).replace(": array([", ": ([")
    try:
        with warnings.catch_warnings(action="ignore"):
            return _plain(ast.literal_eval(source))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return value


def _plain(value: Any) -> Any:
    if isinstance(value, set):
        raise TypeError("a set has no order")
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def split_cell(text: str, separator: str) -> list[str]:
    if separator != ";":
        return [part.strip() for part in text.split(separator)]
    # The semicolon of an HTML entity, as in "caf&eacute;", separates nothing.
    inner = {match.end() - 1 for match in ENTITY.finditer(text) if is_entity(match[0])}
    cuts = [match.start() for match in re.finditer(";", text) if match.start() not in inner]
    return [text[start + 1 : end].strip() for start, end in pairwise([-1, *cuts, len(text)])]


def find_separator(values: Sequence[Any], column: str, notes: list[str]) -> str | None:
    """What separates the items in a column of texts, judged from all of its cells."""
    texts = [value.strip() for value in values if isinstance(value, str) and value.strip()]
    are_parsed = most(not isinstance(value, str) for value in values if not is_blank(value))
    if not texts or are_parsed or most(map(_labelled_list, texts[:200])):
        return None
    for separator in ("\n", "||", "|", "\t", ";", ","):
        lengths = [len(split_cell(text, separator)) for text in texts]
        if most(length == 1 for length in lengths):
            continue
        is_uneven = len(set(lengths)) > 1
        if is_uneven and separator == ",":
            raise KappaLensError(
                f"The commas in column {column!r} may separate options or be part of them; "
                "give --option-separator."
            )
        if is_uneven and separator == ";":
            notes.append(f"Column {column!r} was cut at every ';', into lists of uneven length.")
        return separator
    return None
