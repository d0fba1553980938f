"""Recognise option labels such as "(A)", "b)" and "2."."""

import re
from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

LABEL_NAME = r"[A-Za-z]|\d\d?"
# (A), [A], A), A. or A:, then perhaps a colon. Digits around a stop or a colon are a number, and
# only a capital may stand apart from its colon, since "1 : 2" and "a : b" are ratios.
LABEL = (
    rf"(?P<mark>[(\[（](?P<enclosed>{LABEL_NAME})[)\]）]"
    rf"|(?!\d\d?[.:]\d)(?P<open>{LABEL_NAME})(?: ?[)）]|[.:：．、]|(?<=[A-Z]) :))"
    r"(?:[:：](?!:)|(?: :|\.)(?=\s))?"
)
LABEL_NOUN = r"(?:Option|Choice)"
LABEL_PREFIX = re.compile(rf"\s*+(?:{LABEL_NOUN} )?{LABEL}\s*+")


class Options(NamedTuple):
    """One row's options, with the labels and the right-or-wrong flags that the source gave them."""

    texts: list[str]
    labels: Sequence[str] = ()
    flags: list[Any] | None = None


class Label(NamedTuple):
    """A label that was found in a text. The comments describe "(B)"."""

    name: str  # "B"
    position: int  # 1
    series: str  # "A", of "A", "a" and "1"
    style: str  # "(A)"
    start: int
    end: int
    is_tight: bool  # True for "B.dog", which looks like "E.coli" or "b.txt".

    @classmethod
    def from_match(cls, match: re.Match[str]) -> "Label":
        name = match["open"] or match["enclosed"]
        if name.isdecimal():
            series, position = "1", int(name) - 1
        else:
            alphabet = ascii_uppercase if name.isupper() else ascii_lowercase
            series, position = alphabet[0], alphabet.index(name)
        style = "".join(match["mark"].replace(name, series).split())
        next_character = match.string[match.end() : match.end() + 1]
        return cls(
            name=name,
            position=position,
            series=series,
            style=style,
            start=match.start(),
            end=match.end(),
            is_tight=style[1:] in (".", ":") and bool(next_character.strip()),
        )


def are_in_order(labels: Sequence[Label]) -> bool:
    return [label.position for label in labels] == list(range(len(labels)))


def are_complete(labels: Sequence[Label]) -> bool:
    """Return whether these are the first labels of one series, in any order."""
    is_one_series = len({label.series for label in labels}) == 1
    return is_one_series and are_in_order(sorted(labels, key=lambda label: label.position))
