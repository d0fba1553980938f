"""How the report names a study's methods and controls. The study says, since it defines them."""

from collections.abc import Mapping
from typing import NamedTuple


class Caption(NamedTuple):
    heading: str
    about: str


class Captions(NamedTuple):
    """By name. A user's own method has none."""

    methods: Mapping[str, Caption]
    controls: Mapping[str, Caption]


def capitalised(text: str) -> str:
    """Begin the text with a capital, and leave the rest, which may hold names, as it is."""
    return text[:1].upper() + text[1:]
