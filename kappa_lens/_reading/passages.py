"""Which columns hold a passage that goes before the question."""

from collections.abc import Iterator

from kappa_lens._reading.columns import TableColumns
from kappa_lens._reading.names import named
from kappa_lens._reading.table import cell, is_blank, most


def passage_columns(columns: TableColumns, question: str) -> list[str]:
    # A context under "metadata" describes the question; only one beside the question joins it.
    homes = ("", question.rpartition(".")[0], *named("context", columns.top))
    contexts = [name for name in columns.texts("context") if name.rpartition(".")[0] in homes]
    others = [name for name in columns.texts("passage") if name.rpartition(".")[0] in homes]
    passages = contexts[:1]
    for name in contexts[1:] + others:
        is_copy = columns.is_inside(name, [*columns.taken, *passages])
        is_whole_prompt = columns.is_inside(question, [name])  # It may give the answer away.
        if most(map(_is_prose, columns.sample(name))) and not (is_copy or is_whole_prompt):
            passages.append(name)
    return passages


def passage_warnings(columns: TableColumns, passages: list[str]) -> Iterator[str]:
    for name in columns.spare():
        if named("remark", [name]) or columns.is_inside(name, columns.taken):
            continue
        shortest = 0 if named("passage", [name]) else 100
        if most(_is_prose(text) and len(text) >= shortest for text in columns.sample(name)):
            yield f"Column {name!r} is unused; if it is a passage, give --column context={name}."
    # A spreadsheet's merged cell holds its text in the first row only.
    if passages and any(is_blank(cell(record, passages[0])) for record in columns.records):
        yield f"{columns.table.name}: {passages[0]!r} is blank in some rows, which get no passage."


def _is_prose(text: str) -> bool:
    return " " in text or not text.isascii()  # Chinese has no spaces.
