"""Turn chat messages, as evaluation harnesses and tuning sets store them, into plain records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kappa_lens.data.loaders.table import BadRowError, Record, Table
from kappa_lens.data.loaders.text.cells import as_list, as_text, asks, most, short_repr
from kappa_lens.data.loaders.text.embedded_options import split_options
from kappa_lens.data.loaders.text.names import named
from kappa_lens.data.questions import normalise_text

_ROLE_KEYS = ("role", "from")
_TEXT_KEYS = ("content", "value")
_ASSISTANT = ("assistant", "gpt", "model", "bot")


@dataclass
class _Chat:
    """The texts of one chat, by the part that they play."""

    question: str
    other_messages: list[str]  # Before or after the question, without the final reply.
    instructions: list[str]  # Those of them that are no part of an answered example.
    reply: str


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and any(key in value for key in _ROLE_KEYS)
        and any(key in value for key in _TEXT_KEYS)
    )


def flatten_chats(tables: Sequence[Table]) -> None:
    """Replace each chat by its question, and put its other messages and its reply in columns."""
    chats: list[tuple[Table, Record, _Chat]] = []
    for table in tables:
        for record in table.records:
            columns = named("question", record)
            if not columns or not is_chat(record[columns[0]]):
                continue
            try:
                chat = _parse_chat(record[columns[0]])
            except BadRowError as error:
                record[columns[0]] = error
            else:
                record[columns[0]] = chat.question
                chats.append((table, record, chat))
    if not chats:
        return

    boilerplate = _find_boilerplate([chat for _, _, chat in chats])
    if boilerplate:
        first_table = chats[0][0]
        first_table.warnings.append(
            f"Left out: the messages that every chat repeats, such as {short_repr(boilerplate[0])}."
        )
    left_out = set(map(normalise_text, boilerplate))
    for _, record, chat in chats:
        if kept := [text for text in chat.other_messages if normalise_text(text) not in left_out]:
            record["earlier messages"] = kept
        if chat.reply and not named("answer", record):
            record["answer"] = chat.reply


def _find_boilerplate(chats: list[_Chat]) -> list[str]:
    """Return the messages that only set the prompt's format, which a study sets for itself."""
    shared = set.intersection(*(set(map(normalise_text, chat.other_messages)) for chat in chats))
    repeated = [text for text in chats[0].other_messages if normalise_text(text) in shared]
    if most(asks(chat.question) or split_options(chat.question) for chat in chats):
        return repeated
    # A bare "cat" means nothing without the instruction "Is this an animal?".
    return [text for text in repeated if text not in chats[0].instructions]


def _parse_chat(messages: list[Record]) -> _Chat:
    texts = [_content_text(_first_value(message, _TEXT_KEYS)) for message in messages]
    roles = [as_text(_first_value(message, _ROLE_KEYS)).lower() for message in messages]
    requests = [index for index, role in enumerate(roles) if role not in _ASSISTANT]
    if not requests:
        raise BadRowError("its chat has no message from the user")
    last = requests[-1]
    replies = [index for index in range(last) if roles[index] in _ASSISTANT]

    # A reminder such as "Answer with one letter." may follow the message that lists the options.
    last_turn = range(max(replies, default=-1) + 1, last + 1)
    asked = next((index for index in reversed(last_turn) if split_options(texts[index])), last)
    others = [index for index in range(last + 1) if index != asked and texts[index]]
    examples = {*replies, *(index - 1 for index in replies)}
    return _Chat(
        question=texts[asked],
        other_messages=[texts[index] for index in others],
        instructions=[texts[index] for index in others if index not in examples],
        reply=" ".join(texts[last + 1 :]),
    )


def _first_value(message: Record, keys: tuple[str, ...]) -> Any:
    return next(message[key] for key in keys if key in message)


def _content_text(content: Any) -> str:
    """Return the text of a message, which may be a list like [{"type": "text", "text": "Why?"}]."""
    texts = []
    for part in as_list(content):
        text = part.get("text") if isinstance(part, dict) else as_text(part)
        if not isinstance(text, str):
            raise BadRowError("a message holds something other than text, such as an image")
        texts.append(text)
    return "\n".join(texts)
