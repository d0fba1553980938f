"""Divide prompts by a column of their questions, such as the category."""

from collections.abc import Hashable, Sequence
from typing import Any

import pandas as pd

from kappa_lens.data.questions import Question
from kappa_lens.probing.activations import Activations
from kappa_lens.utils.errors import KappaLensError

NO_VALUE = "(none)"
_OWN_COLUMNS = ("category", "group")

Questions = Sequence[Question]


def questions_by_row(rows: Activations, use: str) -> list[Question]:
    """List each row's question, for a `use` that cannot do without them."""
    if not rows.prompts:
        raise KappaLensError(
            f"{use} needs the questions, which your own tensors lack; use kl.collect, or measure "
            "each activations.select(rows) alone."
        )
    return [prompt.question for prompt in rows.prompts]


def rows_by_value(questions: Questions, column: str) -> dict[Hashable, list[int]]:
    """Map each value of the column, in order, to the places of the questions that have it.

    Questions without a value come last, under `NO_VALUE`.
    """
    if column not in (known := _columns(questions)):
        fix = f"use one of {', '.join(map(repr, known))}"
        if not known:
            fix = "name one with columns={'category': NAME} in load_questions"
        raise KappaLensError(f"The questions have no column {column!r}; {fix}.")
    places: dict[Any, list[int]] = {}
    for place, question in enumerate(questions):
        places.setdefault(_value(question, column), []).append(place)
    return {value: places[value] for value in sorted(places, key=_numbers_then_text)}


def joined_by_value(frames: dict[Hashable, pd.DataFrame], column: str) -> pd.DataFrame:
    """Stack each value's frame, with the value as the first column."""
    parts = []
    for value, frame in frames.items():
        name = f"source_{column}" if column in frame else column
        parts.append(frame.assign(**{name: [value] * len(frame)})[[name, *frame.columns]])
    return pd.concat(parts, ignore_index=True)


def _columns(questions: Questions) -> list[str]:
    """List the columns in which some question has a value."""
    names = dict.fromkeys([*_OWN_COLUMNS, *(name for q in questions for name in q.extra)])
    return [name for name in names if any(_value(q, name) != NO_VALUE for q in questions)]


def _value(question: Question, column: str) -> Hashable:
    value = getattr(question, column) if column in _OWN_COLUMNS else None
    if value is None:
        value = question.extra.get(column)
    if not pd.api.types.is_scalar(value):  # such as a list of tags
        return str(value)
    return NO_VALUE if pd.isna(value) or value == "" else value


def _numbers_then_text(value: Any) -> tuple[int, Any]:
    if pd.api.types.is_number(value):
        return 0, value
    return (2 if value == NO_VALUE else 1), str(value)
