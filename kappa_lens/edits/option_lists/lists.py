"""Find the last list of labelled options in a text."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from kappa_lens.data.prompts import option_length

ALPHABETS = (
    tuple(string.ascii_uppercase),
    tuple(string.ascii_lowercase),
    tuple(str(number) for number in range(1, 100)),
)
_OTHER_SCRIPTS = tuple(
    map(tuple, ("АБВГДЕ", "абвгде", "ΑΒΓΔΕ", "αβγδε", "ＡＢＣＤＥ", "甲乙丙丁", "가나다라", "أبجد"))
)
# Chinese and Japanese, with their punctuation. They put no space before a label.
UNSPACED = "\u3000-\u30ff\u4e00-\u9fff\uff00-\uffef"
# What stands between labels that are only mentioned, as in "reply (A), (B) or (C)".
_JOINER = re.compile(r"[\s,;/、，]*(\b(or|and)\s*)?$")
_BULLET = re.compile(r"\n[ \t\-*•]*$")
# In "(A) cat (B) dog Answer:", the last word belongs to no option.
_END_OF_INLINE_LIST = re.compile(r"\n|\bAnswer\b|(?<=\s)\w+[:：]\s*$|$")


@dataclass(frozen=True)
class OptionList:
    """A list in a text. Its first label begins at `start`, and `spans` hold the options."""

    labels: tuple[str, ...]
    start: int
    spans: tuple[tuple[int, int], ...]

    @property
    def end(self) -> int:
        return self.spans[-1][1]


def last_list(text: str, symbols: tuple[str, ...], first: str | None = None) -> OptionList | None:
    """Find the last list whose labels are `symbols`, letters or numbers, in order.

    If `first` is given, the list must begin with that label.
    """
    every = (symbols, *ALPHABETS, *_OTHER_SCRIPTS)
    alphabets = [alphabet for alphabet in every if first in (None, alphabet[0])]
    markers = list(filter(_stands_apart, _marker_pattern(symbols).finditer(text)))
    if len(markers) < 2:
        return None
    by_line = _last_run(text, [marker for marker in markers if _begins_line(marker)], alphabets)
    # An option may mention others, so a list within lines counts only after that one.
    later = [marker for marker in markers if by_line is None or marker.start() >= by_line.end]
    return _last_run(text, later, alphabets) or by_line


@lru_cache
def _marker_pattern(symbols: tuple[str, ...]) -> re.Pattern[str]:
    letters = "".join(letter for script in _OTHER_SCRIPTS for letter in script)
    label = "|".join([*map(re.escape, symbols), f"[A-Za-z{letters}]", r"\d\d?"])
    closer = "|".join(
        [
            r"[)\]）][.:]?",
            r"[、。．：]",
            r"(?:(?<!\d)[.:]|[.:](?!\d))(?!\w\.)",  # but not "1.5" or "a.m."
            r" -(?= )",
        ]
    )
    return re.compile(
        rf"(?<![^\s{UNSPACED}])(?P<open>\**(?:Option )?[(\[（]?)(?P<label>{label})"
        rf"(?P<close>\**(?:{closer})\**)[ \t]*(?=\S)"
    )


def _stands_apart(marker: re.Match[str]) -> bool:
    """Tell a label from code within a line, such as "a.name"."""
    is_joined = marker[0][-1] in ".:" and marker.string[marker.end()].isascii()
    return not is_joined or _begins_line(marker)


def _begins_line(marker: re.Match[str]) -> bool:
    line_start = marker.string.rfind("\n", 0, marker.start()) + 1
    return not marker.string[line_start : marker.start()].strip(" \t-*•")


def _last_run(
    text: str, markers: Sequence[re.Match[str]], alphabets: Sequence[tuple[str, ...]]
) -> OptionList | None:
    """Return the last list among runs of markers that have one style and consecutive labels."""
    runs: list[list[re.Match[str]]] = []
    present = {marker["label"] for marker in markers}
    for alphabet in dict.fromkeys(alphabet for alphabet in alphabets if alphabet[0] in present):
        growing: dict[tuple[str, ...], list[re.Match[str]]] = {}  # by the labels' style
        for marker in markers:
            style = marker.group("open", "close")
            run = growing.get(style, [])
            if marker["label"] == alphabet[0]:
                growing[style] = [marker]
                runs.append(growing[style])
            elif run and alphabet[len(run) : len(run) + 1] == (marker["label"],):
                run.append(marker)
    # Only the last few can be the last list, and a prompt with examples has many.
    latest = sorted((run for run in runs if len(run) > 1), key=lambda run: run[-1].start())[-3:]
    lists = filter(None, (_as_list(text, run) for run in latest))
    return max(lists, key=lambda found: (found.spans[-1], len(found.labels)), default=None)


def _as_list(text: str, run: Sequence[re.Match[str]]) -> OptionList | None:
    """Cut out the options that follow a run of markers, unless one of them is empty."""
    is_inline = not _begins_line(run[-1])
    stops = [marker.start() for marker in run[1:]]
    options = [text[marker.end() : stop] for marker, stop in zip(run, stops, strict=False)]
    rest = text[run[-1].end() :]
    if is_inline:
        options.append(_END_OF_INLINE_LIST.split(rest, maxsplit=1)[0])
    else:
        options.append(_last_option(rest, max(option.strip().count("\n") for option in options)))
    options = [(_JOINER if is_inline else _BULLET).sub("", option) for option in options]
    if not all(map(str.strip, options)):
        return None
    spans = [(m.end(), m.end() + option_length(o)) for m, o in zip(run, options, strict=True)]
    return OptionList(tuple(marker["label"] for marker in run), run[0].start(), tuple(spans))


def _last_option(rest: str, more_lines: int) -> str:
    """Cut out the last option, which no label ends.

    It takes as many lines as the others do, and any further ones that carry on its text.
    """
    lines = rest.split("\n")
    for count, line in enumerate(lines[1:], start=1):
        carries_on = line[:1].isspace() or line[:1].islower()
        leads_to_answer = line.rstrip(' *("[').endswith((":", "：", "?"))
        if not line.strip() or leads_to_answer or not (count <= more_lines or carries_on):
            return "\n".join(lines[:count])
    return rest
