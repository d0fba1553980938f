"""Questions stored as chat messages, as evaluation harnesses and tuning sets have them."""

from collections import Counter
from typing import Any, NamedTuple

from kappa_lens.data.loaders.names import named
from kappa_lens.data.loaders.table import BadRowError, Table, as_text, shown
from kappa_lens.data.questions import loosely

_ROLE_KEYS = ("role", "from")
_TEXT_KEYS = ("content", "value")
_ASSISTANT = ("assistant", "gpt", "model", "bot")


class _Chat(NamedTuple):
    earlier: list[str]
    question: str | BadRowError
    reply: str


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    is_record = isinstance(value, dict)
    return is_record and all(any(key in value for key in keys) for keys in (_ROLE_KEYS, _TEXT_KEYS))


def unpack_chats(tables: list[Table]) -> None:
    """Replace each chat by its last request, after the earlier messages that are its own."""
    found = [
        (table, record, column, _parsed(record[column]))
        for table in tables
        for record in table.records
        for column in named("question", record)[:1]
        if is_chat(record[column])
    ]
    # What every chat repeats is the prompt's format, which a study sets for itself.
    counts = Counter(text for *_, chat in found for text in set(map(loosely, chat.earlier)))
    first = found[0][3].earlier if found else []
    if shared := [text for text in first if counts[loosely(text)] == len(found)]:
        found[0][0].notes.append(
            f"Left out: the messages that every chat repeats, such as {shown(shared[0])}."
        )
    for _, record, column, chat in found:
        record[column] = chat.question
        if own := [text for text in chat.earlier if counts[loosely(text)] < len(found)]:
            record["earlier messages"] = own
        if chat.reply and not named("answer", record):
            record["answer"] = chat.reply


def _parsed(messages: list[dict[str, Any]]) -> _Chat:
    roles = [as_text(_first(message, _ROLE_KEYS)).lower() for message in messages]
    requests = [at for at, role in enumerate(roles) if role not in _ASSISTANT]
    try:
        texts = [_text(_first(message, _TEXT_KEYS)) for message in messages]
    except BadRowError as error:
        return _Chat([], error, "")
    if not requests:
        return _Chat([], BadRowError("its chat has no message from the user"), "")
    last = requests[-1]
    return _Chat(list(filter(None, texts[:last])), texts[last], " ".join(texts[last + 1 :]))


def _first(message: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next(message[key] for key in keys if key in message)


def _text(content: Any) -> str:
    """Content is a text, or a list of parts such as {"type": "text", "text": "Why?"}."""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else as_text(part) for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRowError("a message holds something other than text, such as an image")
    return "\n".join(map(str, texts))
