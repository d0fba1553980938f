"""Decode the HTML entities that quiz sites leave in their exports."""

import html
import re
from dataclasses import replace
from html.entities import html5

from kappa_lens.data.checks import describe_questions
from kappa_lens.data.questions import Question

ENTITY = re.compile(r"&(?:#\d{1,7}|#[xX][\da-fA-F]{1,6}|\w{2,32});")
_LONE_ENTITY = re.compile(rf"""(?<![^\s"'(]){ENTITY.pattern}(?![\w&])""")
# A tag or a backtick, or C's address operator, as in "p = &copy;".
_CODE = re.compile(r"</?[a-zA-Z][^<>]{0,200}>|`|= ?&(?!quot|amp|[lg]t)[a-z]+;")
_TOPIC = re.compile(r"(?i)\b(?:x?html|xml|entit(?:y|ies)|escap\w+|encod\w+|stands? for|means?)\b")


def is_entity(text: str) -> bool:
    return text.startswith("&#") or text[1:] in html5


def decode_entities(questions: list[Question]) -> tuple[list[Question], list[str]]:
    """Decode "caf&eacute;" in an escaped set. Keep a question about "&eacute;", with a warning."""
    affected = list(filter(_has_entities, questions))
    is_escaped = any(map(_proves_escaping, affected))
    kept = list(filter(_quotes_entities, affected)) if is_escaped else affected
    warnings = [f"HTML entities were kept as typed in {describe_questions(kept)}."] if kept else []
    if not is_escaped:
        return questions, warnings
    kept_ids = {question.id for question in kept}
    decoded = [q if q.id in kept_ids else _decode_question(q) for q in questions]
    return decoded, warnings


def _shown_text(question: Question) -> str:
    return "\n".join([question.text, *question.options])


def _has_entities(question: Question) -> bool:
    return any(map(is_entity, ENTITY.findall(_shown_text(question))))


def _quotes_entities(question: Question) -> bool:
    """Return whether a question is about code or markup, so that its entities are meant."""
    text = _shown_text(question)
    return bool(_CODE.search(text) or (_TOPIC.search(text) and _LONE_ENTITY.search(text)))


def _proves_escaping(question: Question) -> bool:
    """Return whether a question's entities can only have come from an export."""
    text = _shown_text(question)
    offers_an_entity = any(map(ENTITY.fullmatch, question.options))
    return not (offers_an_entity or _CODE.search(text) or _TOPIC.search(text))


def _decode_question(question: Question) -> Question:
    return replace(
        question,
        text=_unescape(question.text),
        options=list(map(_unescape, question.options)),
        category=question.category and _unescape(question.category),
        references=list(map(_unescape, question.references)),
    )


def _unescape(text: str) -> str:
    """Decode whole entities only, since `html.unescape` would also change "?a=1&copy=2"."""
    decoded = ENTITY.sub(lambda m: html.unescape(m[0]) if is_entity(m[0]) else m[0], text)
    return decoded if decoded.strip() else text  # An option cannot be blank.
