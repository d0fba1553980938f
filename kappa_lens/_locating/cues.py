"""The wording after which a model gives the label of its answer."""

import re
from collections.abc import Iterator, Sequence

_NOUN = (
    r"(?:\b(?:answer|choice|option|letter|label|selection|solution|response|correct"
    r"|réponse|antwort|respuesta|resposta|risposta|antwoord|ответ)\b|答案|答え|정답)"
)
_OPENING = r"""[\s*_`"'$(\[{]*\Z"""
_ANNOUNCES = re.compile(
    rf"(?:{_NOUN}[^\n.?!:(]{{0,40}}?(?:[:：=是]|\b(?:is|be|est|ist|es)\b:?)"
    r"|\bI(?: would|'d| will|'ll)? (?:choose|pick|select|go with):?"
    r"|\\boxed|<answer>)"
    rf"(?:[\s*]*(?:option|choice|letter)\b)?{_OPENING}",
    re.IGNORECASE,
)
# Such as "It is (", or nothing at all. It announces a label only where a choice was asked for.
_HINTS = re.compile(rf"\s*(?:[^\n.?!]{{0,60}}[(\[]|A:|Option)?{_OPENING}")
_ASKS_TO_CHOOSE = re.compile(
    r"\b(choices?|options?|choose|pick|select|which (one|of)|the (letter|label))\b", re.IGNORECASE
)
_REACH = 120  # characters before a label in which a cue may lie


def asks_to_choose(before: str, after: str, labels: Sequence[str]) -> bool:
    """Whether the text around a list asks for one of its items."""
    follows_question = before.rstrip().endswith("?") and not labels[0].isdigit()
    return follows_question or bool(_ASKS_TO_CHOOSE.search(f"{before} {after}"))


def asks_something_else(after: str) -> bool:
    """Whether a new question follows a list. "What is your answer?" is none."""
    questions = re.findall(r"[^\n.?!]*\?", after)
    return any(
        not re.search(_NOUN, text, re.IGNORECASE) and not _ASKS_TO_CHOOSE.search(text)
        for text in questions
    )


def cued_offsets(
    reply: str, labels: Sequence[str], prefixes: Sequence[str], trusts_hints: bool
) -> Iterator[int]:
    """Where a label was due in `reply` and stands, and its end if one is due there."""
    known = [re.escape(text) for prefix in prefixes if (text := prefix.strip().rstrip(" (["))]
    given = re.finditer(rf"(?<!\w)(?:{'|'.join(map(re.escape, labels))})(?!\w)", reply)
    for offset in (*(label.start() for label in given), len(reply)):
        recent = reply[max(offset - _REACH, 0) : offset]
        if (
            _ANNOUNCES.search(recent)
            or any(re.search(prefix + _OPENING, reply[:offset]) for prefix in known)
            or (trusts_hints and _HINTS.fullmatch(reply[:offset].rpartition("</think>")[2]))
        ):
            yield offset
