"""HTML entities, which quiz sites leave in their exports and which a question may be about."""

import html
import re
from dataclasses import replace
from html.entities import html5

from kappa_lens._questions.checks import some_of
from kappa_lens._questions.question import Question

_ENTITY = re.compile(r"&(?:#\d{1,7}|#[xX][\da-fA-F]{1,6}|\w{2,32});")
_LONE_ENTITY = re.compile(rf"""(?<![^\s"'(]){_ENTITY.pattern}(?![\w&])""")
# A tag or a backtick, or C's address operator, as in "p = &copy;".
_CODE = re.compile(r"</?[a-zA-Z][^<>]{0,200}>|`|= ?&(?!quot|amp|[lg]t)[a-z]+;")
_TOPIC = re.compile(r"(?i)\b(?:x?html|xml|entit(?:y|ies)|escap\w+|encod\w+|stands? for|means?)\b")


def without_entities(questions: list[Question], notes: list[str]) -> list[Question]:
    """Decode "caf&eacute;" in a set that was escaped, but not in a question about "&eacute;"."""
    texts = {n: "\n".join([q.text, *q.options]) for n, q in enumerate(questions)}
    texts = {n: text for n, text in texts.items() if _unescaped(text) != text}
    plain = {n: text for n, text in texts.items() if not _quotes_entities(text)}
    is_escaped = any(_shows_escaping(questions[n], text) for n, text in plain.items())
    if kept := [questions[n] for n in texts if not (is_escaped and n in plain)]:
        notes.append(f"HTML entities were kept as typed in {some_of(kept)}.")
    if not is_escaped:
        return questions
    return [q if n in texts and n not in plain else _decoded(q) for n, q in enumerate(questions)]


def _quotes_entities(text: str) -> bool:
    return bool(_CODE.search(text) or (_TOPIC.search(text) and _LONE_ENTITY.search(text)))


def _shows_escaping(question: Question, text: str) -> bool:
    return not _TOPIC.search(text) and not any(map(_ENTITY.fullmatch, question.options))


def _decoded(question: Question) -> Question:
    return replace(
        question,
        text=_unescaped(question.text),
        options=list(map(_unescaped, question.options)),
        category=question.category and _unescaped(question.category),
        references=list(map(_unescaped, question.references)),
    )


def _unescaped(text: str) -> str:
    """Only whole entities: `html.unescape` alone would also change "?a=1&copy=2"."""

    def decode(match: re.Match[str]) -> str:
        is_known = match[0].startswith("&#") or match[0][1:] in html5
        return html.unescape(match[0]) if is_known else match[0]

    decoded = _ENTITY.sub(decode, text)
    return decoded if decoded.strip() else text  # An option cannot be blank.
