"""The last list of labelled options in a text."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

ALPHABETS = (
    tuple(string.ascii_uppercase),
    tuple(string.ascii_lowercase),
    tuple(str(number) for number in range(1, 100)),
)
# What stands between labels that are only mentioned, as in "reply (A), (B) or (C)".
_JOINER = re.compile(r"[\s,;/]*(\b(or|and)\s*)?$")
_BULLET = re.compile(r"\n[ \t\-*•]*$")


@dataclass(frozen=True)
class OptionList:
    """`start` is where its first label begins, and `spans` hold the options' texts.

    `bracket` is the one that opens each label, if any.
    """

    labels: tuple[str, ...]
    start: int
    spans: tuple[tuple[int, int], ...]
    bracket: str

    @property
    def end(self) -> int:
        return self.spans[-1][1]


def option_length(option: str) -> int:
    """Up to where it is read: before a last stop, which some tokenizers join to the line break."""
    return len(option.rstrip(" \t\r\n.,;")) or len(option.rstrip())


@lru_cache(maxsize=256)  # generation asks again at every token
def last_list(text: str, symbols: tuple[str, ...]) -> OptionList | None:
    """Its labels are `symbols`, letters or numbers, in order and from the first."""
    alphabets = (symbols, *ALPHABETS)
    markers = list(_marker_pattern(symbols).finditer(text))
    by_line = _last_run(text, [marker for marker in markers if _begins_line(marker)], alphabets)
    # An option may mention others, so a list within lines counts only after that one.
    later = [marker for marker in markers if by_line is None or marker.start() >= by_line.end]
    return _last_run(text, later, alphabets) or by_line


@lru_cache
def _marker_pattern(symbols: tuple[str, ...]) -> re.Pattern[str]:
    label = "|".join([*map(re.escape, symbols), "[A-Za-z]", r"\d\d?"])
    return re.compile(
        rf"(?<!\S)(?P<open>\**(?:Option )?[(\[]?)(?P<label>{label})"
        r"(?P<close>\**(?:[)\]][.:]?|[.:]| -)\**)[ \t]+"
    )


def _begins_line(marker: re.Match[str]) -> bool:
    line_start = marker.string.rfind("\n", 0, marker.start()) + 1
    return not marker.string[line_start : marker.start()].strip(" \t-*•")


def _last_run(
    text: str, markers: Sequence[re.Match[str]], alphabets: Sequence[tuple[str, ...]]
) -> OptionList | None:
    runs: list[list[re.Match[str]]] = []
    for alphabet in dict.fromkeys(alphabets):
        growing: dict[tuple[str, ...], list[re.Match[str]]] = {}  # by the labels' style
        for marker in markers:
            run = growing.get(style := marker.group("open", "close"), [])
            if marker["label"] == alphabet[0]:
                growing[style] = [marker]
                runs.append(growing[style])
            elif run and alphabet[len(run) : len(run) + 1] == (marker["label"],):
                run.append(marker)
    lists = filter(None, (_as_list(text, run) for run in runs if len(run) > 1))
    return max(lists, key=lambda found: (found.end, len(found.labels)), default=None)


def _as_list(text: str, run: Sequence[re.Match[str]]) -> OptionList | None:
    is_inline = not _begins_line(run[-1])
    ending = re.compile(r"\n|\bAnswer\b|$" if is_inline else r"\n|$").search(text, run[-1].end())
    assert ending is not None
    spans = []
    for marker, following in zip(run, [*run[1:], ending], strict=True):
        between = _JOINER if is_inline else _BULLET
        option = between.sub("", text[marker.end() : following.start()])
        if not option.strip():
            return None
        spans.append((marker.end(), marker.end() + option_length(option)))
    labels, bracket = tuple(marker["label"] for marker in run), run[0]["open"].lstrip("*")[:1]
    return OptionList(labels, run[0].start(), tuple(spans), bracket if bracket in "([" else "")
