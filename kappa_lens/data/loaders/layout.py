"""Which column plays which role."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kappa_lens.data.loaders.cells import asks, is_numbering, is_sentence
from kappa_lens.data.loaders.columns import Layout, NoQuestionsError, TableColumns, holds_several
from kappa_lens.data.loaders.headerless import roles_by_position
from kappa_lens.data.loaders.implied import implied_options
from kappa_lens.data.loaders.labels import options_in_text
from kappa_lens.data.loaders.names import (
    is_surely_the_key,
    named,
    option_series,
    split_named,
    squash,
)
from kappa_lens.data.loaders.passages import passage_columns
from kappa_lens.data.loaders.table import Overrides, Table, as_text, most, shown
from kappa_lens.utils.errors import KappaLensError


def find_layout(table: Table, overrides: Overrides, implied_before: Sequence[str]) -> Layout:
    """Also gives the table its implied options; `implied_before` are an earlier split's."""
    if not table.records:
        cause = f" (row {table.rows[0].number}: {table.rows[0].cells})" if table.rows else ""
        raise NoQuestionsError(f"{table.name} holds no questions{cause}.")
    columns = TableColumns(table)
    given = {role: columns.resolve(names) for role, names in overrides.columns.items()}
    if not table.has_header:
        given = roles_by_position(table, given) | given
    layout: Layout = defaultdict(list, given)
    columns.taken.update(*given.values())

    def guess(role: str, names: list[str]) -> None:
        if role not in given:
            layout[role] = names
            columns.taken.update(names)

    # "Question #" has the name of a question, but is its number.
    numbered = [n for n in columns.texts("question") if most(map(is_numbering, columns.sample(n)))]
    if "question" not in given:
        guess("question", _question_column(columns, numbered))
    if not layout["question"]:
        raise columns.missing("question")

    are_implied = bool(overrides.options)
    if not (layout["options"] or layout["wrong"] or are_implied):
        listing = [options_in_text(text) for text in columns.sample(layout["question"][-1])]
        are_in_text = any(listing) and not most(found is None for found in listing)
        role, names = _option_columns(columns)
        # Beside options in the text, a wrong answer is a label and not a further option.
        if not (are_in_text and role == "wrong"):
            guess(role, names)
        are_implied = not (are_in_text or layout[role])
    guess("labels", _label_column(columns, layout["options"]))
    if "answer" not in given:
        guess("marks", _mark_columns(columns, layout["options"]))

    answers = columns.named("answer")
    if are_implied:
        answers += columns.named("verdict")
    if not (answers or "answer" in given or layout["marks"]):
        answers = columns.loosely_named("answer")
        answers = list(filter(is_surely_the_key, answers)) or answers
    guess("answer", answers[:1] if layout["wrong"] else answers)
    if layout["wrong"] and not layout["answer"]:
        raise columns.missing("answer")

    contexts = columns.texts("context")
    guess("context", passage_columns(columns, layout["question"][0]))
    guess("id", (columns.texts("id") or [n for n in numbered if n not in columns.taken])[:1])
    guess("category", columns.texts("category")[:1])
    guess("references", columns.named("references")[:1])
    guess("split", _split_column(columns))
    # With implied options, a scenario that serves as the question is shared as a passage is.
    scenarios = named("context", layout["question"]) if are_implied else []
    guess("group", _group_column(columns, contexts or layout["context"] or scenarios))
    if are_implied:
        table.implied_options = implied_options(columns, layout, overrides, implied_before)
    return layout


def _question_column(columns: TableColumns, numbered: list[str]) -> list[str]:
    def with_format(names: list[str]) -> list[str]:
        return [name for name in names if most(map(asks, columns.sample(name)))]

    usual = [name for name in columns.texts("question") if name not in numbered][:1]
    longer = [
        name
        for name in columns.loosely_named("question")
        if most(is_sentence(text) or text.count(" ") > 1 for text in columns.sample(name))
    ]
    # "Quiz question" outranks "title" or "text" only if it asks and they do not.
    is_vague = not any(squash(name).startswith(("question", "stem")) for name in usual)
    found = with_format(usual) or (with_format(longer) if is_vague else []) or usual or longer
    if len(found) > 1:
        raise NoQuestionsError(
            f"{columns.table.name}: the questions could be in {' or '.join(map(shown, found))}; "
            "choose with --column question=NAME."
        )
    if not found and (passages := columns.texts("context")[:1]):
        others = [n for n in columns.spare() if n not in passages and not named("explanation", [n])]
        unnamed = with_format(others)  # Several that ask may be options.
        found = unnamed if len(unnamed) == 1 and not with_format(passages) else passages
    if not found and numbered:
        raise NoQuestionsError(
            f"{columns.table.name}: the column {numbered[0]!r} holds numbers, not questions; name "
            "the one that holds them with --column question=NAME."
        )
    return found


def _option_columns(columns: TableColumns) -> tuple[str, list[str]]:
    lists = columns.named("options")
    if lists and isinstance(columns.first(lists[0]), list | dict):
        return "options", lists[:1]
    series = option_series(name for name in columns.top if name not in columns.taken)
    if None in series:
        raise KappaLensError(
            f"{columns.table.name} lacks the option column after {series[series.index(None) - 1]!r}"
            "; add it, or list the columns with --column options=NAME,NAME."
        )
    if series or lists:
        return "options", list(filter(None, series)) or lists[:1]
    if wrong := columns.named("wrong"):
        plural = [name for name in wrong if squash(name).endswith("s")]
        return "wrong", plural[:1] or sorted(wrong, key=lambda name: (len(name), squash(name)))
    for name in [*columns.named("vague options"), *columns.loosely_named("options")]:
        if holds_several(columns.first(name)):
            return "options", [name]
    return "options", []


def _label_column(columns: TableColumns, options: list[str]) -> list[str]:
    if len(options) != 1:
        return []
    firsts = {name: columns.first(name) for name in named("option label", columns.top)}
    return [
        name
        for name, first in firsts.items()
        if name not in columns.taken and _is_parallel(first, columns.first(options[0]))
    ][:1]


def _is_parallel(labels: Any, options: Any) -> bool:
    if isinstance(labels, list) and isinstance(options, list):
        return len(labels) == len(options)
    return all(as_text(value).startswith("[") for value in (labels, options)) and " " in labels


def _mark_columns(columns: TableColumns, options: list[str]) -> list[str]:
    """Columns such as "A correct" or "option1_is_correct", one for each option."""
    marks = {}
    for name in columns.top:
        if match := re.fullmatch("(?:is)?(?:correct(.+)|(.+?)(?:is)?correct)", squash(name)[:40]):
            marks[match[1] or match[2]] = name
    found = [marks.get(squash(name)) or marks.get(squash(name)[-1:]) for name in options]
    return list(filter(None, found)) if len(found) > 1 and all(found) else []


def _split_column(columns: TableColumns) -> list[str]:
    names = columns.texts("split")
    return [name for name in names if most(map(split_named, columns.values(name)))][:1]


def _group_column(columns: TableColumns, contexts: list[str]) -> list[str]:
    for name in columns.texts("group"):
        if len(set(columns.values(name))) > 1:
            return [name]
    # Questions on one passage must stay in one split, unless a few contexts cover the whole set.
    for name in contexts:
        passages = columns.values(name)
        if 20 <= len(set(passages)) < len(passages):
            return [name]
    return []
