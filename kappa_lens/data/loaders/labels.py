"""Labels such as "(A)" or "2.": before options, inside a question's text, or standing alone."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

from kappa_lens.data.checks import has_dependent_option
from kappa_lens.data.loaders.table import BadRowError, Options
from kappa_lens.data.questions import Question

_NAME = r"[A-Za-z]|\d\d?"
# (A), [A], A), A. or A:, then perhaps a colon. Digits around a stop or a colon are a number.
_LABEL = (
    rf"(?P<mark>[(\[（](?P<enclosed>{_NAME})[)\]）]"
    rf"|(?!\d\d?[.:]\d)(?P<open>{_NAME})(?: ?[)）]|[.:：．、]))"
    r"(?:[:：](?!:)|(?: :|\.)(?=\s))?"
)
_ABBREVIATION = r"A\.D\.|B\.C\.|C\.E\.|D\.C\.|(?i:a\.m\.|e\.g\.|i\.e\.)"
LABEL_PREFIX = re.compile(rf"\s*+{_LABEL}\s*+")
_LINE_LABEL = re.compile(rf"^[^\S\n]*+{_LABEL}", re.MULTILINE)
_INLINE_LABEL = re.compile(rf"(?<!\S)(?!{_ABBREVIATION}){_LABEL}")
_BARE_LABEL = re.compile(rf"(?i:option |choice )?(?P<mark>[(\[]?(?P<open>{_NAME})[)\].]?):?")
_GOES_ON = re.compile(r"(?:and|or|only)\b|[,&]")  # As in the option "(B) and (C)".
_COUNTING = re.compile(r"(?i)how many|number of")
_HEADING = re.compile(r"(?i)\b(?:answer )?(?:options|choices)(?: are)? ?:\s*+\Z")
_BULLETS = re.compile(r"(?im)^(?:options|choices):((?:\n[-*•] .*+)++)\s*+\Z")
_ANSWER_CUE = re.compile(
    r"(?im)^[ \t]*+(?:the |correct )?answer(?: is)? ?:|(?<=\s)(?-i:Answer):\s*+\Z"
)
_AFTERWORD = re.compile(r"\n\s*\n|\n(?=[A-Z].*[.?:]\Z)")


class _Label(NamedTuple):
    name: str  # "B"
    place: int  # 1
    series: str  # "A", "a" or "1"
    style: str  # "(A)"
    start: int
    end: int
    is_tight: bool  # "B.dog", which looks like "E.coli" or "b.txt"


def _label(match: re.Match[str]) -> _Label:
    name = match["open"] or match["enclosed"]
    if name.isdecimal():
        first, place = "1", int(name) - 1
    else:
        alphabet = ascii_uppercase if name.isupper() else ascii_lowercase
        first, place = alphabet[0], alphabet.index(name)
    style = "".join(match["mark"].replace(name, first).split())
    follows = match.string[match.end() : match.end() + 1]
    is_tight = style[1:] in (".", ":") and bool(follows.strip())
    return _Label(name, place, first, style, *match.span(), is_tight)


def _labels_in(text: str, pattern: re.Pattern[str]) -> list[_Label]:
    """Possible labels. One without a space after it must fill a gap among those that have one."""
    labels = list(map(_label, pattern.finditer(text)))
    spaced = [label for label in labels if not label.is_tight]
    names = {(label.name, label.style) for label in spaced}
    # One stray "C. elegans" does not set the style of the options.
    styles = Counter(label.style for label in spaced if label.series != "1")
    usual = {style for style, count in styles.items() if count > 1}
    kept: list[_Label] = []
    for label in labels:
        starts_option = bool(kept) and not text[kept[-1].end : label.start].strip(" ")
        is_odd = bool(usual) and label.style not in styles
        if not (label.is_tight and (starts_option or is_odd or (label.name, label.style) in names)):
            kept.append(label)
    return _after_any_key(text, kept)


def _in_order(labels: list[_Label]) -> bool:
    return [label.place for label in labels] == list(range(len(labels)))


def _is_complete(labels: list[_Label]) -> bool:
    """Whether these are the first labels of one series, in any order."""
    ordered = sorted(labels, key=lambda label: label.place)
    return len({label.series for label in labels}) == 1 and _in_order(ordered)


def options_in_text(text: str) -> tuple[str, Options] | None:
    """The question and the options of a text that holds both, as in "Why?\\n(A) ...\\n(B) ..."."""
    run, labels, is_inline = _option_labels(text)
    if run:
        if _swallows_an_option(run, labels, is_inline):
            return None
        cue = _ANSWER_CUE.search(text, run[-1].end)
        ends = [*(label.start for label in run[1:]), cue.start() if cue else len(text)]
        texts = [text[label.end : end].strip() for label, end in zip(run, ends, strict=True)]
        if is_inline and all(option.endswith((",", ";", "|")) for option in texts[:-1]):
            texts = [*(option[:-1].rstrip() for option in texts[:-1]), texts[-1]]
        question = _HEADING.sub("", text[: run[0].start]).strip()
        return question, Options(texts, [label.name for label in run])
    if bullets := _BULLETS.search(text):
        texts = [line[2:].strip() for line in bullets[1].strip().split("\n")]
        return text[: bullets.start()].strip(), Options(texts)
    return None


def _option_labels(text: str) -> tuple[list[_Label], list[_Label], bool]:
    """The options' labels, all the labels that they were chosen from, and whether on one line."""
    at_starts, anywhere = _labels_in(text, _LINE_LABEL), _labels_in(text, _INLINE_LABEL)
    by_line = _shuffled_run(text, at_starts, False) or _longest_run(at_starts)
    inline = _shuffled_run(text, anywhere, True) or _longest_run(anywhere)
    if by_line and {label.end for label in by_line} <= {label.end for label in inline}:
        # Short options may share a line, but a lone label after one space may be "vitamin E."
        ends = {label.end for label in by_line}
        more = [x for x in inline if x.end not in ends and x.style == by_line[0].style]
        is_set_off = any(
            text[x.start - 2 : x.start].isspace() or text[x.start - 1] != " " for x in more
        )
        if len(by_line) + len(more) == len(inline) and (len(more) > 1 or is_set_off):
            by_line = []
    return (by_line, at_starts, False) if by_line else (inline, anywhere, True)


def ends_in_doubt(text: str) -> bool:
    """Whether the last option may be part of the one before it, or may hold a further one."""
    run, _, is_inline = _option_labels(text)
    if not run or is_inline:
        return bool(run) and run[-1].is_tight
    later = map(_label, _INLINE_LABEL.finditer(text, run[-1].end + 1))
    return any((label.place, label.style) == (len(run), run[0].style) for label in later)


def with_afterword(question: str, options: Options) -> tuple[str, Options]:
    """Move what follows the options, such as "Which is it?", from the last one to the question."""
    *others, last = options.texts
    if any("\n" in option for option in others) or not (gap := _AFTERWORD.search(last)):
        return question, options
    question = f"{question}\n\n{last[gap.end() :]}".strip()
    return question, options._replace(texts=[*others, last[: gap.start()].strip()])


def _after_any_key(text: str, labels: list[_Label]) -> list[_Label]:
    """Without the labels of a key in the question, such as "A: It rains." before the options."""
    for index in reversed(range(1, len(labels) - 1)):
        before, label = labels[index - 1 : index + 1]
        has_heading = _HEADING.search(text, before.end, label.start)
        ends_key = before.style == "A:" and label.style in ("(A)", "A)", "A.")
        if label.place == 0 and (has_heading or ends_key):
            return labels[index:]
    return labels


def _shuffled_run(text: str, labels: list[_Label], is_inline: bool) -> list[_Label]:
    """The labels of options that come as A, C, B, D."""
    run = [label for label in labels if label.style == labels[-1].style]
    if not _is_complete(run) or _in_order(run):
        return []
    if not run[0].name.isalpha() and any(label.name.isalpha() for label in labels):
        return []
    # A first label other than A may be the question's: "C. elegans is what?", "If (C) holds, ..."
    before, after = text[: run[0].start].rstrip(), text[run[0].end : run[1].start].rstrip()
    is_mid_sentence = is_inline and before and not before.endswith(("?", ":", "."))
    if run[0].place != 0 and (is_mid_sentence or after.endswith(("?", ":"))):
        return []
    return run


def _longest_run(labels: list[_Label]) -> list[_Label]:
    """The labels A, B, C... of the options, not those that the question or an option mentions."""
    runs: dict[tuple[str, int], list[_Label]] = {}
    lettered: list[_Label] = []
    numbered: list[_Label] = []
    for label in reversed(labels):
        series = label.series
        run = runs[series, label.place] = [label, *runs.get((series, label.place + 1), [])]
        longest = numbered if series == "1" else lettered
        if label.place == 0 and len(run) > max(1, len(longest)):
            longest[:] = run
    # Numbered statements often come before lettered options.
    return lettered or numbered


def _swallows_an_option(run: list[_Label], labels: list[_Label], is_inline: bool) -> bool:
    """Whether a skipped or repeated label would leave its option inside another one."""
    strays = [label for label in labels if label.start > run[0].start and label not in run]
    alike = [label for label in strays if label.style == run[0].style]
    if is_inline:  # An option may mention others, as in "both (A) and (B)".
        return any(label.place == len(run) + 1 for label in alike)
    trails = labels[-1] in strays and labels[-1].name.isalpha() == run[0].name.isalpha()
    return trails or bool(alike)


def without_repeat(text: str, options: Options) -> str:
    """The question without a copy of its options, which would contradict their rotations."""
    if options.texts[-1] in text and options.texts[0] in text and (found := options_in_text(text)):
        question, repeated = found
        bare = without_labels(options) if are_labelled(options) else options
        if repeated.texts == [option.strip() for option in bare.texts]:
            return question or text
    return text


def _prefixes(options: Options) -> dict[int, _Label]:
    """By place, the label that an option starts with."""
    matches = enumerate(map(LABEL_PREFIX.match, options.texts))
    return {n: _label(match) for n, match in matches if match and match.end() < len(match.string)}


def are_labelled(options: Options) -> bool:
    """Whether each option starts with a label of its own, as in "A) cat", "B) dog"."""
    if not all(map(LABEL_PREFIX.match, options.texts)):
        return False
    labels = list(_prefixes(options).values())
    if len({label.name for label in labels}) < len(options.texts):
        return False
    if _in_order(labels):
        return _is_complete(labels)
    if any(_GOES_ON.match(text, x.end) for text, x in zip(options.texts, labels, strict=True)):
        return False
    # Letters may be missing from the series, but not if they could be initials: "J. Smith".
    return _is_complete(labels) or {label.style for label in labels} in ({"(A)"}, {"A)"})


def are_shuffled(options: Options) -> bool:
    """Whether the options start with labels such as (A), (C), (B), which are surely no initials."""
    if not are_labelled(options):
        return False
    labels = list(_prefixes(options).values())
    return labels[0].style in ("(A)", "A)") and not _in_order(labels)


def without_labels(options: Options) -> Options:
    """A row's options with their labels set apart, in a table whose options have labels."""
    prefixes = _prefixes(options)
    labels = list(prefixes.values())
    is_in_place = all(label.place == place for place, label in prefixes.items())
    if are_labelled(options):
        texts = [text[label.end :] for text, label in zip(options.texts, labels, strict=True)]
        # A column named B gives way to the "(C)" in its cell.
        names = options.labels if options.labels and is_in_place else [x.name for x in labels]
        return Options(texts, names, options.marks)
    if len(labels) > 1 and not is_in_place and any(label.place == 0 for label in labels):
        raise BadRowError("its options' labels are repeated or incomplete")
    return options


def are_bare_labels(options: Options) -> bool:
    """Whether the options are only "A", "B", ..., in any order."""
    labels = []
    for text in options.texts:
        if not (match := _BARE_LABEL.fullmatch(text.strip())):
            return False
        labels.append(_label(match))
    return _is_complete(labels)


def pointed_to(text: str, options: Options) -> tuple[str, Options] | None:
    """The question and its real options, where bare labels point into its text."""
    if not are_bare_labels(options) or not (found := options_in_text(text)):
        return None
    question, listed = found
    # In a dialogue between A and B, or after numbered steps, the question is still to come.
    *others, last = listed.texts
    goes_on = any(sign in last and sign not in "".join(others) for sign in "?\n")
    if not question or (goes_on and "?" not in question):
        return None
    if _COUNTING.search(question) and listed.labels and listed.labels[0].isdecimal():
        return None
    names = [_BARE_LABEL.sub(r"\g<open>", option.strip()) for option in options.texts]
    texts = dict(zip(map(str.upper, listed.labels), listed.texts, strict=False))
    if sorted(texts) != sorted(map(str.upper, names)):
        return None
    return question, Options([texts[name.upper()] for name in names], names, options.marks)


def in_label_order(question: Question, names: Sequence[str]) -> Question:
    """Prompts label options by place, so "A and B" needs A and B to be first and second."""
    ordered = sorted(names)
    is_shuffled = ordered != list(names) and "".join(ordered).upper() in ascii_uppercase
    if not (is_shuffled and has_dependent_option(question)):
        return question
    options = [question.options[names.index(name)] for name in ordered]
    answer = None if question.answer is None else ordered.index(names[question.answer])
    return replace(question, options=options, answer=answer)
