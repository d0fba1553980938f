"""Parse JSON, and the lists and mappings that Python or NumPy have printed into a cell."""

import ast
import json
import re
import warnings
from typing import Any

from kappa_lens.data.loaders.table import BadRowError, Record

_LONGEST_PYTHON_LITERAL = 100_000
# A quoted string, and the space after it if another string follows with no comma between.
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s++(?=['"]))?""")
_DTYPE = re.compile(r"(?<=\]),\s*+dtype=[\w<']+(?=\))")


class _TypedFloat(float):
    """A number that prints as it was typed, so that an option 1.50 keeps its zero."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _record_from_pairs(pairs: list[tuple[str, Any]]) -> Record:
    """Build a record, with an error in place of a key that has two different values."""
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if record[key] != value:
                record[key] = BadRowError(f"the key {key!r} appears twice")
    return record


parse_json = json.JSONDecoder(
    object_pairs_hook=_record_from_pairs, parse_float=_TypedFloat, strict=False
).decode


def parse_literal(value: Any) -> Any:
    """Parse a list or a mapping that was saved as text, and return anything else as it is."""
    if not isinstance(value, str) or value[:1] + value[-1:] not in ("[]", "{}", "()"):
        return value
    try:
        return parse_json(value)
    except (ValueError, RecursionError):
        is_label = value[0] == "(" and "," not in value
        if is_label or len(value) > _LONGEST_PYTHON_LITERAL:
            return value
    try:
        with warnings.catch_warnings(action="ignore"):
            return _to_json_types(ast.literal_eval(_numpy_to_python(value)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return value


def _numpy_to_python(text: str) -> str:
    # NumPy leaves out the commas, and Python would then join the strings into one.
    text = _STRING.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    return _DTYPE.sub("", text).replace(": array([", ": ([")


def _to_json_types(value: Any) -> Any:
    if isinstance(value, set):
        raise TypeError("a set has no order")
    if isinstance(value, dict):
        return {str(key): _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item) for item in value]
    return value
