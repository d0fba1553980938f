"""Find the options of a set that lists none, such as True and False, from its answers."""

import re
from collections.abc import Sequence
from typing import Any

from kappa_lens.data.loaders.columns.layout import Layout
from kappa_lens.data.loaders.columns.table_columns import NoQuestionsError, TableColumns
from kappa_lens.data.loaders.table import BadRowError, Overrides
from kappa_lens.data.loaders.text.cells import (
    as_text,
    holds_several,
    is_blank,
    is_withheld,
    list_names,
    most,
    short_repr,
)
from kappa_lens.data.loaders.text.names import is_named
from kappa_lens.utils.errors import KappaLensError

_DIGITS = {"1": "yes", "0": "no"}
_TRUE_FALSE = {"true": "yes", "t": "yes", "false": "no", "f": "no"}
_YES_NO = {"yes": "yes", "y": "yes", "no": "no", "n": "no", "maybe": "maybe"}
_MEANINGS = _DIGITS | _TRUE_FALSE | _YES_NO


def find_fixed_options(
    columns: TableColumns, layout: Layout, overrides: Overrides, earlier_options: Sequence[str]
) -> Sequence[str]:
    """Return the user's options, those that the answers imply, or else an earlier split's."""
    if overrides.options:
        if set(overrides.options) <= set(columns.top_level):
            raise KappaLensError("--options takes texts; for columns, give --column options=.")
        return overrides.options
    question = layout.question[-1]
    # A passage alone asks nothing, and answers that count or letter options need a list of them.
    if is_named("context", question) or overrides.answers_are not in (None, "text"):
        raise columns.missing_role_error("options")
    answers_by_column = {
        name: [answer for answer in columns.texts(name) if not is_withheld(answer)]
        for name in layout.answer
    }
    if earlier_options and not any(answers_by_column.values()):
        return earlier_options
    for name, answers in answers_by_column.items():
        if options := _options_from_answers(answers, columns.texts(question)):
            if _are_zeros_and_ones(answers):
                _check_zeros_and_ones(columns, question, name, options)
            return options
    raise columns.missing_role_error("options")


def share_maybe_option(layouts: Sequence[Layout]) -> None:
    """Give every yes/no table the option "maybe" if one has it, since a small split may not."""
    with_maybe = [layout.fixed_options for layout in layouts if len(layout.fixed_options) == 3]
    for layout in layouts:
        if with_maybe and list(map(_normalise, layout.fixed_options)) == ["yes", "no"]:
            layout.fixed_options = with_maybe[0]


def answers_as_texts(answers: list[Any], options: Sequence[str], were_given: bool) -> list[Any]:
    """Replace answers by their options' texts, so that 1 means True wherever True stands."""
    by_meaning = {_meaning(option): option for option in options}
    if were_given:  # Among any but two opposites, a number counts places, as 2 or B always does.
        are_opposites = len(options) == 2 and set(by_meaning) == {"yes", "no"}
        if not (are_opposites and all(is_blank(answer) or _meaning(answer) for answer in answers)):
            return answers

    def option_text(answer: Any) -> Any:
        if is_blank(answer) or isinstance(answer, BadRowError):
            return answer
        unknown = BadRowError(f"the answer {short_repr(answer)} is none of {', '.join(options)}")
        return by_meaning.get(_meaning(answer), unknown)

    return list(map(option_text, answers))


def _options_from_answers(answers: Sequence[str], questions: Sequence[str]) -> list[str]:
    """Return the options that a column of answers implies, or none if it holds something else."""
    words = list(map(_normalise, answers))
    if most(word in _YES_NO for word in words):
        options = ["Yes", "No", "Maybe"] if "maybe" in words else ["Yes", "No"]
    elif most(word in _TRUE_FALSE for word in words):
        options = ["True", "False"]
    elif _are_zeros_and_ones(answers):
        are_questions = most(text.rstrip().endswith("?") for text in questions)
        options = ["Yes", "No"] if are_questions else ["True", "False"]
    else:
        return []
    if most(answer.islower() for answer in answers):
        return [option.lower() for option in options]
    return options


def _are_zeros_and_ones(answers: Sequence[str]) -> bool:
    """Return whether answers are 0 and 1. A stray "n/a" is a bad row, but a 2 rules it out."""
    words = list(map(_normalise, answers))
    has_other_number = any(word.isdecimal() and word not in _DIGITS for word in words)
    return most(word in _DIGITS for word in words) and not has_other_number


def _check_zeros_and_ones(
    columns: TableColumns, question: str, answer: str, options: list[str]
) -> None:
    """Refuse or warn, since 0 and 1 may as well count options in columns of unknown names."""
    table, unused = columns.table, columns.unused()
    # Statements made from a template come with the words that fill it.
    is_template = any(columns.is_contained_in(name, [question]) for name in unused)
    if is_named("statement", question) and (is_template or not unused):
        return
    texts = columns.texts(question)
    is_repeated = 2 * len(set(texts)) <= len(texts)  # As with one row for each option.
    if len(unused) == 1:
        may_hold_options = is_repeated or holds_several(columns.first_value(unused[0]))
    else:
        may_hold_options = len(unused) > 1
    if may_hold_options:
        raise NoQuestionsError(
            f"{table.name}: the 0 and 1 in {answer!r} could mean false and true, or count options "
            f"in {list_names(unused)}. Give --options {','.join(options)}, or "
            "--column options=NAME,NAME."
        )
    table.warnings.append(
        f"{table.name} lists no options, so 1 was read as {options[0]} and 0 as {options[1]}; "
        "--options names others."
    )


def _meaning(value: Any) -> str | None:
    return _MEANINGS.get(_normalise(value))


def _normalise(value: Any) -> str:
    """Return "yes" for " Yes.", and "1" for 1.00."""
    word = as_text(value).strip().lower()
    return re.sub(r"(\.0*)?(e\+?0+)?$", "", word)
