"""Find the options inside a question's text, as in "Who barks? (A) cat (B) dog"."""

import re
from collections import Counter
from typing import NamedTuple

from kappa_lens.data.loaders.text.labels import (
    LABEL,
    LABEL_NOUN,
    Label,
    Options,
    are_complete,
    are_in_order,
)

_ABBREVIATION = r"A\.D\.|B\.C\.|C\.E\.|D\.C\.|(?i:a\.m\.|e\.g\.|i\.e\.)"
# A label follows a space, but Chinese and Japanese are written without any.
_BOUNDARY = r"(?:(?<!\S)|(?<=[?\u3000-\u9fff\uff00-\uffef])(?=[A-Z][.．]|[(（][A-Z][)）]))"
_LINE_LABEL = re.compile(rf"^[^\S\n]*+{LABEL}", re.MULTILINE)
_INLINE_LABEL = re.compile(rf"{_BOUNDARY}(?!{_ABBREVIATION}){LABEL}")
_NOUN_BEFORE_LABEL = re.compile(rf"(?<!\S){LABEL_NOUN} \Z")
_HEADING = re.compile(r"(?i)\b(?:answer )?(?:options|choices)(?: are)? ?:\s*+\Z")
_BULLETS = re.compile(r"(?im)^(?:options|choices):((?:\n[-*•] .*+)++)\s*+\Z")
_ANSWER_CUE = re.compile(
    r"(?im)^[ \t]*+(?:the |correct )?answer(?: is)? ?:|(?<=\s)(?-i:Answer):\s*+\Z"
)
_TRAILING_TEXT = re.compile(r"\n\s*\n|\n(?=[A-Z].*[.?:]\Z)")


class _LabelSearch(NamedTuple):
    labels: list[Label]  # The options' own.
    candidates: list[Label]  # All that they were chosen from.
    is_inline: bool  # Whether options share a line.


def split_options(text: str) -> tuple[str, Options] | None:
    """Split a text into its question and its options, or return None if it lists none."""
    search = _search_labels(text)
    if search.labels:
        return None if _swallows_an_option(search) else _cut_at_labels(text, search)
    if bullets := _BULLETS.search(text):
        texts = [line[2:].strip() for line in bullets[1].strip().split("\n")]
        return text[: bullets.start()].strip(), Options(texts)
    return None


def without_options(text: str) -> str:
    """Return the question of a text that lists options, and any other text as it is."""
    found = split_options(text)
    return found[0] if found else text


def has_doubtful_last_label(text: str) -> bool:
    """Return whether the last option may be part of the one before, or may hold a further one."""
    labels, _, is_inline = _search_labels(text)
    if not labels:
        return False
    if is_inline:
        return labels[-1].is_tight
    later = map(Label.from_match, _INLINE_LABEL.finditer(text, labels[-1].end + 1))
    return any(label.position == len(labels) and label.style == labels[0].style for label in later)


def move_trailing_text(question: str, options: Options) -> tuple[str, Options]:
    """Move what follows the options, such as "Which is it?", from the last one to the question."""
    *others, last = options.texts
    gap = _TRAILING_TEXT.search(last)
    if not gap or any("\n" in option for option in others):
        return question, options
    question = f"{question}\n\n{last[gap.end() :]}".strip()
    return question, options._replace(texts=[*others, last[: gap.start()].strip()])


def _cut_at_labels(text: str, search: _LabelSearch) -> tuple[str, Options]:
    labels = search.labels
    starts = [label.start for label in labels]
    # In "Option A: cat Option B: dog", the noun is part of each label.
    nouns = [_NOUN_BEFORE_LABEL.search(text, max(0, start - 10), start) for start in starts]
    if all(nouns):
        starts = [noun.start() for noun in nouns if noun]
    cue = _ANSWER_CUE.search(text, labels[-1].end)
    ends = [*starts[1:], cue.start() if cue else len(text)]
    texts = [text[label.end : end].strip() for label, end in zip(labels, ends, strict=True)]
    if search.is_inline and all(option.endswith((",", ";", "|")) for option in texts[:-1]):
        texts[:-1] = [option[:-1].rstrip() for option in texts[:-1]]
    question = _HEADING.sub("", text[: starts[0]]).strip()
    return question, Options(texts, [label.name for label in labels])


def _search_labels(text: str) -> _LabelSearch:
    """Find the options' labels, at the starts of lines if possible and otherwise anywhere."""
    by_line = _search_with(_LINE_LABEL, text, is_inline=False)
    inline = _search_with(_INLINE_LABEL, text, is_inline=True)
    if by_line.labels and not _share_lines(text, by_line.labels, inline.labels):
        return by_line
    return inline


def _search_with(pattern: re.Pattern[str], text: str, is_inline: bool) -> _LabelSearch:
    candidates = _skip_legend(text, _candidate_labels(text, pattern))
    labels = _shuffled_run(text, candidates, is_inline) or _longest_run(candidates)
    return _LabelSearch(labels, candidates, is_inline)


def _share_lines(text: str, at_line_starts: list[Label], anywhere: list[Label]) -> bool:
    """Return whether the labels inside lines start further options."""
    ends = {label.end for label in at_line_starts}
    if not ends <= {label.end for label in anywhere}:
        return False
    further = [label for label in anywhere if label.end not in ends]
    if any(label.style != at_line_starts[0].style for label in further):
        return False
    # A lone label after one space may be the end of "vitamin E."
    is_set_off = any(
        text[label.start - 2 : label.start].isspace() or text[label.start - 1] != " "
        for label in further
    )
    return len(further) > 1 or is_set_off


def _candidate_labels(text: str, pattern: re.Pattern[str]) -> list[Label]:
    """List possible labels. One with no space after it must fill a gap among the others."""
    labels = [Label.from_match(match) for match in pattern.finditer(text)]
    spaced = [label for label in labels if not label.is_tight]
    spaced_names = {(label.name, label.style) for label in spaced}
    styles = Counter(label.style for label in spaced if label.series != "1")
    # One stray "C. elegans" does not set the style of the options.
    has_usual_style = any(count > 1 for count in styles.values())
    kept: list[Label] = []
    for label in labels:
        follows_label = bool(kept) and not text[kept[-1].end : label.start].strip(" ")
        has_other_style = has_usual_style and label.style not in styles
        is_repeated = (label.name, label.style) in spaced_names
        if label.is_tight and (follows_label or has_other_style or is_repeated):
            continue
        kept.append(label)
    return kept


def _skip_legend(text: str, labels: list[Label]) -> list[Label]:
    """Drop the labels of a legend that comes before the options, such as "A: It rains."."""
    for index in reversed(range(1, len(labels) - 1)):
        previous, label = labels[index - 1], labels[index]
        has_heading = _HEADING.search(text, previous.end, label.start)
        ends_legend = previous.style == "A:" and label.style in ("(A)", "A)", "A.")
        if label.position == 0 and (has_heading or ends_legend):
            return labels[index:]
    return labels


def _shuffled_run(text: str, labels: list[Label], is_inline: bool) -> list[Label]:
    """Return the labels of options that come in an order such as A, C, B, D."""
    run = [label for label in labels if label.style == labels[-1].style]
    if not are_complete(run) or are_in_order(run):
        return []
    first, second = run[:2]
    if not first.name.isalpha() and any(label.name.isalpha() for label in labels):
        return []
    # A first label other than A may be the question's: "C. elegans is what?", "If (C) holds, ..."
    before = _NOUN_BEFORE_LABEL.sub("", text[: first.start]).rstrip()
    after = text[first.end : second.start].rstrip()
    is_mid_sentence = is_inline and before and not before.endswith(("?", ":", "."))
    if first.position != 0 and (is_mid_sentence or after.endswith(("?", ":"))):
        return []
    return run


def _longest_run(labels: list[Label]) -> list[Label]:
    """Return the longest run A, B, C, ..., which passes over labels that are only mentioned."""
    run_from: dict[tuple[str, int], list[Label]] = {}
    lettered: list[Label] = []
    numbered: list[Label] = []
    for label in reversed(labels):
        run = [label, *run_from.get((label.series, label.position + 1), [])]
        run_from[label.series, label.position] = run
        if label.position != 0 or len(run) < 2:
            continue
        if label.series == "1":
            numbered = max(numbered, run, key=len)
        else:
            lettered = max(lettered, run, key=len)
    # Numbered statements often come before lettered options.
    return lettered or numbered


def _swallows_an_option(search: _LabelSearch) -> bool:
    """Return whether a skipped or repeated label would leave its option inside another one."""
    labels, candidates, is_inline = search
    first, last = labels[0], candidates[-1]
    strays = [label for label in candidates if label.start > first.start and label not in labels]
    alike = [label for label in strays if label.style == first.style]
    if is_inline:  # An option may mention others, as in "both (A) and (B)".
        return any(label.position == len(labels) + 1 for label in alike)
    ends_in_stray = last in strays and last.name.isalpha() == first.name.isalpha()
    return ends_in_stray or bool(alike)
