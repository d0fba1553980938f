"""Options that a set leaves unsaid, because its answers are true or false, or yes or no."""

import re
from collections.abc import Sequence
from typing import Any

from kappa_lens.data.loaders.columns import Layout, NoQuestionsError, TableColumns, holds_several
from kappa_lens.data.loaders.names import named
from kappa_lens.data.loaders.table import (
    BadRowError,
    Overrides,
    Table,
    as_text,
    is_blank,
    is_withheld,
    most,
    shown,
)
from kappa_lens.utils.errors import KappaLensError

_DIGITS = {"1": True, "0": False}
_TRUE_FALSE = {"true": True, "t": True, "false": False, "f": False}
_YES_NO = {"yes": True, "y": True, "no": False, "n": False, "maybe": None}
_MEANINGS = _DIGITS | _TRUE_FALSE | _YES_NO


def implied_options(
    columns: TableColumns, layout: Layout, overrides: Overrides, before: Sequence[str]
) -> Sequence[str]:
    """Of a table that lists none. One that has no answers takes those of the split `before`."""
    if overrides.options:
        if set(overrides.options) <= set(columns.top):
            raise KappaLensError("--options takes texts; for columns, give --column options=.")
        return overrides.options
    question = layout["question"][-1]
    # A passage alone asks nothing, and answers that count or letter options need a list of them.
    if named("context", [question]) or overrides.answers_are not in (None, "text"):
        raise columns.missing("options")
    answers = {
        name: [value for value in columns.values(name) if not is_withheld(value)]
        for name in layout["answer"]
    }
    if before and not any(answers.values()):
        return before
    for name, values in answers.items():
        if options := _options_implied_by(values, columns.values(question)):
            if _are_digits(values):
                _check_digits(columns, question, name, options)
            return options
    raise columns.missing("options")


def _check_digits(columns: TableColumns, question: str, answer: str, options: list[str]) -> None:
    """0 and 1 may as well count options whose columns were not recognised."""
    table, spare = columns.table, columns.spare()
    # Statements made from a template come with the words that fill it.
    is_template = any(columns.is_inside(name, [question]) for name in spare)
    if named("statement", [question]) and (is_template or not spare):
        return
    texts = columns.values(question)
    is_repeated = 2 * len(set(texts)) <= len(texts)  # As with one row for each option.
    if len(spare) > 1 or (spare and (is_repeated or holds_several(columns.first(spare[0])))):
        raise NoQuestionsError(
            f"{table.name}: the 0 and 1 in {answer!r} could mean false and true, or count options "
            f"in {', '.join(map(shown, spare[:20]))}. Give --options {','.join(options)}, or "
            "--column options=NAME,NAME."
        )
    table.notes.append(
        f"{table.name} lists no options, so 1 was read as {options[0]} and 0 as {options[1]}; "
        "--options names others."
    )


def _word(value: Any) -> str:
    """ "yes" for " Yes.", and "1" for 1.00."""
    word = as_text(value).strip().lower()
    return re.sub(r"(\.0*)?(e\+?0+)?$", "", word)


def _are_digits(answers: Sequence[Any]) -> bool:
    """Whether they are 0 and 1. A stray "n/a" is a bad row, but a 2 shows that they count."""
    words = list(map(_word, answers))
    return most(word in _DIGITS for word in words) and {*filter(str.isdecimal, words)} <= {*_DIGITS}


def _options_implied_by(answers: Sequence[Any], questions: Sequence[str]) -> list[str]:
    """The options that a column of answers implies; none if it holds something else."""
    if most(_word(answer) in _YES_NO for answer in answers):
        options = ["Yes", "No"]
        if "maybe" in map(_word, answers):
            options.append("Maybe")
    elif most(_word(answer) in _TRUE_FALSE for answer in answers):
        options = ["True", "False"]
    elif _are_digits(answers):
        asking = most(text.rstrip().endswith("?") for text in questions)
        options = ["Yes", "No"] if asking else ["True", "False"]
    else:
        return []
    is_lower = most(as_text(answer).islower() for answer in answers)
    return [option.lower() for option in options] if is_lower else options


def share_maybe(tables: Sequence[Table]) -> None:
    """A small split may have no "maybe" among its answers, but has it among its options."""
    for options in (table.implied_options for table in tables if len(table.implied_options) == 3):
        for table in tables:
            if [_word(option) for option in table.implied_options] == ["yes", "no"]:
                table.implied_options = options


def spelled_out(answers: list[Any], options: Sequence[str], were_given: bool) -> list[Any]:
    """The answers as texts of the options, so that 1 means True wherever True stands."""
    texts = {_MEANINGS.get(_word(option), "other"): option for option in options}
    if were_given:  # Among any but two opposites, a number counts places, as 2 or B always does.
        are_opposites = len(options) == 2 and set(texts) == {True, False}
        if not are_opposites or not all(is_blank(a) or _word(a) in _MEANINGS for a in answers):
            return answers

    def spell(answer: Any) -> Any:
        if is_blank(answer) or isinstance(answer, BadRowError):
            return answer
        unknown = BadRowError(f"the answer {shown(answer)} is none of {', '.join(options)}")
        return texts.get(_MEANINGS.get(_word(answer), "other"), unknown)

    return list(map(spell, answers))
