"""Give each column its role, by its name and confirmed by its cells."""

import re
from collections.abc import Sequence
from typing import Any

from kappa_lens.data.loaders.columns.fixed_options import find_fixed_options
from kappa_lens.data.loaders.columns.headerless import roles_by_position
from kappa_lens.data.loaders.columns.layout import Layout
from kappa_lens.data.loaders.columns.passages import find_passage_columns
from kappa_lens.data.loaders.columns.table_columns import NoQuestionsError, TableColumns
from kappa_lens.data.loaders.table import Overrides, Table
from kappa_lens.data.loaders.text.cells import (
    as_text,
    asks,
    holds_several,
    is_code,
    is_numbering,
    is_sentence,
    most,
    short_repr,
)
from kappa_lens.data.loaders.text.embedded_options import split_options
from kappa_lens.data.loaders.text.names import (
    is_named,
    named,
    normalise,
    option_series,
    says_correct,
    split_in_name,
)
from kappa_lens.utils.errors import KappaLensError

_FLAG_NAME = re.compile("(?:is)?(?:correct(.+)|(.+?)(?:is)?correct)")


def find_layout(table: Table, overrides: Overrides, earlier_options: Sequence[str]) -> Layout:
    """Find the columns for every role but the group, which depends on the other tables too.

    `earlier_options` are the fixed options of an earlier split, for a table without answers.
    """
    if not table.records:
        cause = f" (row {table.rows[0].number}: {table.rows[0].cells})" if table.rows else ""
        raise NoQuestionsError(f"{table.name} holds no questions{cause}.")
    columns = TableColumns(table)
    given = {role: columns.resolve(names) for role, names in overrides.columns.items()}
    if not table.has_header:
        given = roles_by_position(table, given) | given
    layout = Layout(**given)
    columns.used = layout.used_columns()

    def assign(role: str, names: list[str]) -> None:
        if role not in given:
            setattr(layout, role, names)
            columns.used.update(names)

    numbering = _numbering_columns(columns)
    if "question" not in given:
        assign("question", _question_column(columns, numbering))
    if not layout.question:
        raise columns.missing_role_error("question")

    has_fixed_options = bool(overrides.options)
    if not (layout.option_columns or has_fixed_options):
        are_embedded = _lists_options(columns.sample(layout.question[-1]))
        role, names = _option_columns(columns)
        # Beside options in the text, a wrong answer is a label and not a further option.
        if not (are_embedded and role == "wrong"):
            assign(role, names)
        has_fixed_options = not (are_embedded or layout.columns(role))
    assign("labels", _label_column(columns, layout.options))

    if "answer" not in given:
        assign("flags", _flag_columns(columns, layout.options))
        assign("answer", _answer_columns(columns, layout, has_fixed_options))
    if layout.wrong and not layout.answer:
        raise columns.missing_role_error("answer")

    assign("context", find_passage_columns(columns, layout.question[0]))
    ids = columns.named_values("id") or [name for name in numbering if name not in columns.used]
    assign("id", ids[:1])
    assign("category", columns.named_values("category")[:1])
    assign("references", columns.named("references")[:1])
    assign("split", _split_column(columns))
    if has_fixed_options:
        columns.used.update(columns.named_values("group"))  # These hold no options.
        layout.fixed_options = find_fixed_options(columns, layout, overrides, earlier_options)
    return layout


def _numbering_columns(columns: TableColumns) -> list[str]:
    """List the columns that are named like the question but only number it, as "Question #"."""
    names = columns.named_values("question")
    samples = {name: columns.sample(name) for name in names + columns.loosely_named("question")}
    # "9-2" and "H2O" may be questions, unless another column has a sentence for each row.
    has_sentences = any(
        most(map(is_sentence, texts)) and 2 * len(set(texts)) > len(texts)
        for texts in samples.values()
    )
    is_id = is_code if has_sentences else is_numbering
    return [name for name in names if most(map(is_id, samples[name]))]


def _question_column(columns: TableColumns, numbering: list[str]) -> list[str]:
    """Choose by a usual name, then by a longer one, and last take a passage that stands alone."""
    usual = [name for name in columns.named_values("question") if name not in numbering][:1]
    longer = [
        name
        for name in columns.loosely_named("question")
        if most(is_sentence(text) or text.count(" ") > 1 for text in columns.sample(name))
    ]
    found = _asking_columns(columns, usual)
    # "Quiz question" outranks "title" or "text" only if it asks and they do not.
    if not found and not any(normalise(name).startswith(("question", "stem")) for name in usual):
        found = _asking_columns(columns, longer)
    found = found or usual or longer or _question_beside_passage(columns)
    if len(found) > 1:
        raise NoQuestionsError(
            f"{columns.table.name}: the questions could be in "
            f"{' or '.join(map(short_repr, found))}; choose with --column question=NAME."
        )
    if not found and numbering:
        raise NoQuestionsError(
            f"{columns.table.name}: the column {numbering[0]!r} holds numbers, not questions; name "
            "the one that holds them with --column question=NAME."
        )
    return found


def _question_beside_passage(columns: TableColumns) -> list[str]:
    """Return the one column that asks about a passage, or else the passage itself."""
    passages = columns.named_values("context")[:1]
    if not passages:
        return []
    others = [
        name
        for name in columns.unused()
        if name not in passages and not is_named("explanation", name)
    ]
    asking = _asking_columns(columns, others)  # Several that ask may be options.
    if len(asking) == 1 and not _asking_columns(columns, passages):
        return asking
    return passages


def _asking_columns(columns: TableColumns, names: list[str]) -> list[str]:
    return [name for name in names if most(map(asks, columns.sample(name)))]


def _lists_options(texts: list[str]) -> bool:
    """Return whether at least half of the texts have their options inside them."""
    count = sum(split_options(text) is not None for text in texts)
    return count > 0 and 2 * count >= len(texts)


def _option_columns(columns: TableColumns) -> tuple[str, list[str]]:
    """Return the columns that list the options, after their role: "options" or "wrong"."""
    lists = columns.named("options")
    if lists and isinstance(columns.first_value(lists[0]), list | dict):
        return "options", lists[:1]
    series = option_series(name for name in columns.top_level if name not in columns.used)
    if None in series:
        before_gap = series[series.index(None) - 1]
        raise KappaLensError(
            f"{columns.table.name} lacks the option column after {before_gap!r}; add it, or list "
            "the columns with --column options=NAME,NAME."
        )
    if series or lists:
        return "options", list(filter(None, series)) or lists[:1]
    if wrong := columns.named("wrong"):
        plural = [name for name in wrong if normalise(name).endswith("s")]
        return "wrong", plural[:1] or sorted(wrong, key=lambda name: (len(name), normalise(name)))
    for name in columns.named("vague options") + columns.loosely_named("options"):
        if holds_several(columns.first_value(name)):
            return "options", [name]
    return "options", []


def _label_column(columns: TableColumns, options: list[str]) -> list[str]:
    """Find a column that lists the labels of the options in another."""
    if len(options) != 1:
        return []
    first_options = columns.first_value(options[0])
    for name in named("option label", columns.top_level):
        if name not in columns.used and _are_parallel(columns.first_value(name), first_options):
            return [name]
    return []


def _are_parallel(labels: Any, options: Any) -> bool:
    if isinstance(labels, list) and isinstance(options, list):
        return len(labels) == len(options)
    return as_text(labels).startswith("[") and as_text(options).startswith("[") and " " in labels


def _flag_columns(columns: TableColumns, options: list[str]) -> list[str]:
    """Find columns such as "A correct" or "option1_is_correct", one for each option."""
    by_option = {}
    for name in columns.top_level:
        if match := _FLAG_NAME.fullmatch(normalise(name)[:40]):
            by_option[match[1] or match[2]] = name
    flags = []
    for option in map(normalise, options):
        flag = by_option.get(option) or by_option.get(option[-1:])
        if not flag:
            return []
        flags.append(flag)
    return flags if len(flags) > 1 else []


def _answer_columns(columns: TableColumns, layout: Layout, has_fixed_options: bool) -> list[str]:
    """List every column that may hold the answers. Their cells decide among them later."""
    answers = columns.named("answer")
    if has_fixed_options:
        answers += columns.named("boolean answer")
    if not (answers or layout.flags):
        longer = columns.loosely_named("answer")
        answers = [name for name in longer if says_correct(name)] or longer
    return answers[:1] if layout.wrong else answers


def _split_column(columns: TableColumns) -> list[str]:
    for name in columns.named_values("split"):
        if most(map(split_in_name, columns.texts(name))):
            return [name]
    return []
