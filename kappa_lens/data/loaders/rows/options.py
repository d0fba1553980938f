"""Parse one row's options, from whichever shape they are stored in."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from kappa_lens.data.loaders.limits import MAX_OPTIONS
from kappa_lens.data.loaders.rows.entities import ENTITY, is_entity
from kappa_lens.data.loaders.table import BadRowError
from kappa_lens.data.loaders.text.cells import as_flag, as_text, is_blank, most, short_repr
from kappa_lens.data.loaders.text.embedded_options import split_options
from kappa_lens.data.loaders.text.labels import Options
from kappa_lens.data.loaders.text.names import named, option_series
from kappa_lens.utils.errors import KappaLensError

_SEPARATORS = ("\n", "||", "|", "\t", ";", ",")
# Narrower than `as_flag`, since "yes", "no" and "x" are as often the options' texts.
_SCORES = {"0", "1", "0.0", "1.0", "true", "false"}


def make_options(
    values: Sequence[Any], labels: Sequence[Any] = (), flags: list[Any] | None = None
) -> Options:
    """Turn values into options, or raise a BadRowError that says why they are none."""
    for value in values:
        if isinstance(value, BadRowError):
            raise value
        if isinstance(value, list | dict):
            raise BadRowError(f"the option {short_repr(value)} is not text")
    if (labels and len(labels) != len(values)) or (flags and len(flags) != len(values)):
        raise BadRowError("its options and their labels differ in number")
    texts = [as_text(value) for value in values]
    while texts and is_blank(texts[-1]):  # Padding, where option counts differ.
        texts.pop()
    if len(texts) > MAX_OPTIONS:
        raise BadRowError(f"it has {len(texts)} options, over the limit of {MAX_OPTIONS}")
    if len(texts) < 2:
        raise BadRowError("it has fewer than two options")
    for number, text in enumerate(texts, 1):
        if is_blank(text):  # Closing the gap would change what later letters and numbers mean.
            raise BadRowError(f"option {number} is empty")
    return Options(texts, [as_text(label) for label in labels[: len(texts)]], flags)


def options_from_cell(value: Any, separator: str | None, has_answer: bool) -> Options:
    """Parse a cell that holds all of a row's options. `has_answer` is whether a column does."""
    if isinstance(value, BadRowError):
        raise value
    if isinstance(value, dict):
        return _from_mapping(value, has_answer)
    if isinstance(value, list):
        return _from_list(value, has_answer)
    if isinstance(value, str):
        if separator:
            return make_options(split_cell(value, separator))
        if options := _labelled_list(value):
            return make_options(options.texts, options.labels)
    raise BadRowError("it has no options" if is_blank(value) else f"{short_repr(value)} is no list")


def _labelled_list(text: str) -> Options | None:
    """Return the options of a text that holds nothing else, such as "A) cat B) dog"."""
    question, options = split_options(text) or ("", None)
    return None if question else options


def _from_list(items: list[Any], has_answer: bool) -> Options:
    """Parse a list of items like "cat", {"A": "cat"}, {"text": "cat", ...} or ["A", "cat"]."""
    if items and all(isinstance(item, dict) for item in items):
        keys = dict.fromkeys(key for item in items[: MAX_OPTIONS + 1] for key in item)
        if len(keys) == len(items) and all(len(item) == 1 for item in items):
            merged = {key: value for item in items for key, value in item.items()}
            return _from_mapping(merged, has_answer)
        lists = {key: [item.get(key) for item in items] for key in keys}
        return _from_parallel_lists(lists, has_answer)
    if items and all(isinstance(item, list) and len(item) == 2 for item in items):
        pairs = {as_text(key): value for key, value in items}
        if len(pairs) == len(items):
            return _from_mapping(pairs, has_answer)
    return make_options(items)


def _from_mapping(mapping: dict[str, Any], has_answer: bool) -> Options:
    """Parse {"A": "cat", ...}, {"cat": 0, ...}, {"A": {"text": "cat"}, ...} or parallel lists."""
    if lists := {key: value for key, value in mapping.items() if isinstance(value, list)}:
        return _from_parallel_lists(lists, has_answer)
    series = option_series(mapping)
    labels = list(filter(None, series)) if len(series) == len(mapping) else []
    # Arrow gives every row the keys of all rows, with None for those that it lacks.
    present = {key: value for key, value in mapping.items() if value is not None}
    are_scores = all(as_text(value).lower() in _SCORES for value in present.values())
    if are_scores and not (labels and has_answer):
        return make_options(list(present), flags=list(present.values()))
    if len(labels) != len(mapping):
        labels = list(present)
    values = [mapping[label] for label in labels]
    if values and all(isinstance(value, dict) for value in values):
        return _from_list([mapping[label] | {"label": label} for label in labels], has_answer)
    if all(isinstance(value, int | float) for value in values) and not series:
        raise BadRowError("its options have scores other than 0 and 1")
    return make_options(values, labels)


def _from_parallel_lists(lists: dict[str, list[Any]], has_answer: bool) -> Options:
    """Parse {"text": ["cat", ...], "label": ["A", ...], "correct": [0, ...]}."""
    flag_keys = [key for key in named("flag", lists) if _are_flags(lists[key])]
    text_keys = named("option text", lists) or named("option label", lists)
    if not text_keys:
        raise BadRowError(f"none of its options' keys {short_repr(list(lists))} names their text")
    text_key = next((key for key in text_keys if key not in flag_keys), text_keys[0])
    flag_key = next((key for key in flag_keys if key != text_key), "")
    label_key = next((key for key in named("option label", lists) if key != text_key), "")

    labels = lists[label_key] if label_key else []
    are_distinct = len(set(map(as_text, labels))) == len(labels)
    # Labels 0 and 1 are flags, unless they only number two options for an answer column.
    may_be_flags = "label" in label_key.lower() and not (are_distinct and has_answer)
    flags = None
    if flag_key:
        flags = lists[flag_key]
    elif may_be_flags and _are_flags(labels):
        flags = labels
    return make_options(lists[text_key], labels if are_distinct else (), flags)


def _are_flags(values: list[Any]) -> bool:
    return all(as_flag(value) is not None for value in values)


def split_cell(text: str, separator: str) -> list[str]:
    if separator != ";":
        return [part.strip() for part in text.split(separator)]
    # The semicolon of an HTML entity, as in "caf&eacute;", separates nothing.
    in_entities = {match.end() - 1 for match in ENTITY.finditer(text) if is_entity(match[0])}
    cuts = [match.start() for match in re.finditer(";", text) if match.start() not in in_entities]
    return [text[start + 1 : end].strip() for start, end in pairwise([-1, *cuts, len(text)])]


def find_separator(values: Sequence[Any], column: str) -> tuple[str | None, list[str]]:
    """Return what separates the items in a column's cells, judged from all, and any warning."""
    texts = [value.strip() for value in values if isinstance(value, str) and value.strip()]
    are_parsed = most(not isinstance(value, str) for value in values if not is_blank(value))
    if not texts or are_parsed or most(map(_labelled_list, texts[:200])):
        return None, []
    for separator in _SEPARATORS:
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
            return ";", [f"Column {column!r} was cut at every ';', into lists of uneven length."]
        return separator, []
    return None, []
