"""Handle listed options that start with a label, as "B) dog", or are only a label, as "B"."""

import re
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase

from kappa_lens.data.checks import has_dependent_option
from kappa_lens.data.loaders.table import BadRowError
from kappa_lens.data.loaders.text.embedded_options import split_options
from kappa_lens.data.loaders.text.labels import (
    LABEL_NAME,
    LABEL_PREFIX,
    Label,
    Options,
    are_complete,
    are_in_order,
)
from kappa_lens.data.questions import Question

_BARE_LABEL = re.compile(rf"(?i:option |choice )?(?P<mark>[(\[]?(?P<open>{LABEL_NAME})[)\].]?):?")
_CONTINUES_LABEL = re.compile(r"(?:and|or|only)\b|[,&]")  # As in the option "(B) and (C)".
_COUNTING = re.compile(r"(?i)how many|number of")
# Unlike "J. Smith", labels in these styles cannot be initials.
_CLEAR_STYLES = ("(A)", "A)")


def are_labelled(options: Options) -> bool:
    """Return whether each option starts with a label of its own, as in "A) cat", "B) dog"."""
    if not all(map(LABEL_PREFIX.match, options.texts)):
        return False
    labels = list(_leading_labels(options).values())
    if len({label.name for label in labels}) < len(options.texts):
        return False
    if are_in_order(labels):
        return are_complete(labels)
    for text, label in zip(options.texts, labels, strict=True):
        if _CONTINUES_LABEL.match(text, label.end):
            return False
    # Letters may be missing from the series only if they cannot be initials.
    styles = {label.style for label in labels}
    return are_complete(labels) or (len(styles) == 1 and labels[0].style in _CLEAR_STYLES)


def are_shuffled(options: Options) -> bool:
    """Return whether the options start with clear labels in an order such as (A), (C), (B)."""
    if not are_labelled(options):
        return False
    labels = list(_leading_labels(options).values())
    return labels[0].style in _CLEAR_STYLES and not are_in_order(labels)


def strip_labels(options: Options) -> Options:
    """Move each option's label from its text to `labels`, in a table whose options have labels."""
    by_position = _leading_labels(options)
    labels = list(by_position.values())
    are_in_place = all(label.position == position for position, label in by_position.items())
    if are_labelled(options):
        texts = [text[label.end :] for text, label in zip(options.texts, labels, strict=True)]
        if options.labels and are_in_place:
            return options._replace(texts=texts)
        # A column named B gives way to the "(C)" in its cell.
        return options._replace(texts=texts, labels=[label.name for label in labels])
    if len(labels) > 1 and not are_in_place and any(label.position == 0 for label in labels):
        raise BadRowError("its options' labels are repeated or incomplete")
    return options


def _leading_labels(options: Options) -> dict[int, Label]:
    """Return the label that each option has before its text, by the option's position."""
    labels = {}
    for position, text in enumerate(options.texts):
        match = LABEL_PREFIX.match(text)
        if match and match.end() < len(text):
            labels[position] = Label.from_match(match)
    return labels


def remove_repeated_options(text: str, options: Options) -> str:
    """Remove a copy of the options from a question, where it would contradict their rotations."""
    if options.texts[0] not in text or options.texts[-1] not in text:
        return text
    question, repeated = split_options(text) or ("", None)
    if are_labelled(options):
        options = strip_labels(options)
    if question and repeated and repeated.texts == [option.strip() for option in options.texts]:
        return question
    return text


def are_bare_labels(options: Options) -> bool:
    """Return whether the options are only "A", "B", ..., in any order."""
    labels = []
    for text in options.texts:
        match = _BARE_LABEL.fullmatch(text.strip())
        if not match:
            return False
        labels.append(Label.from_match(match))
    return are_complete(labels)


def resolve_bare_labels(text: str, options: Options) -> tuple[str, Options] | None:
    """Return the question and its real options, if bare labels refer to a list in its text."""
    found = split_options(text) if are_bare_labels(options) else None
    if not found:
        return None
    question, listed = found
    # In a dialogue between A and B, or after numbered steps, the question is still to come.
    *others, last = listed.texts
    text_goes_on = any(sign in last and sign not in "".join(others) for sign in "?\n")
    if not question or (text_goes_on and "?" not in question):
        return None
    if _COUNTING.search(question) and listed.labels and listed.labels[0].isdecimal():
        return None
    names = [_BARE_LABEL.sub(r"\g<open>", option.strip()) for option in options.texts]
    texts = dict(zip(map(str.upper, listed.labels), listed.texts, strict=False))
    if sorted(texts) != sorted(map(str.upper, names)):
        return None
    return question, Options([texts[name.upper()] for name in names], names, options.flags)


def restore_label_order(question: Question, labels: Sequence[str]) -> Question:
    """Sort the options by their labels if one refers to others.

    Prompts label options by position, so "A and B" needs A and B to be first and second.
    """
    ordered = sorted(labels)
    is_shuffled = ordered != list(labels) and "".join(ordered).upper() in ascii_uppercase
    if not (is_shuffled and has_dependent_option(question)):
        return question
    options = [question.options[labels.index(label)] for label in ordered]
    answer = None if question.answer is None else ordered.index(labels[question.answer])
    return replace(question, options=options, answer=answer)
