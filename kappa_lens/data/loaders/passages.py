"""Which columns hold a passage that goes before the question."""

from collections.abc import Iterator

from kappa_lens.data.loaders.cells import asks, is_prose, is_sentence
from kappa_lens.data.loaders.columns import Layout, TableColumns
from kappa_lens.data.loaders.names import named
from kappa_lens.data.loaders.table import Table, cell, is_blank, most


def passage_columns(columns: TableColumns, question: str) -> list[str]:
    # A context under "metadata" describes the question; only one beside the question joins it.
    homes = ("", question.rpartition(".")[0], *named("context", columns.top))
    contexts = [name for name in columns.texts("context") if name.rpartition(".")[0] in homes]
    others = [name for name in columns.texts("passage") if name.rpartition(".")[0] in homes]
    others += [
        n for n in columns.loosely_named("context") if most(map(is_sentence, columns.sample(n)))
    ]
    passages = contexts[:1]
    for name in contexts[1:] + others:
        is_copy = columns.is_inside(name, [*columns.taken, *passages])
        is_whole_prompt = columns.is_inside(question, [name])  # It may give the answer away.
        if most(map(is_prose, columns.sample(name))) and not (is_copy or is_whole_prompt):
            passages.append(name)
    return passages


def passage_warnings(table: Table, layout: Layout) -> Iterator[str]:
    columns, passages = TableColumns(table), layout["context"]
    columns.taken.update(*layout.values())
    for name in columns.spare():
        is_aside = named("explanation", [name]) or named("remark", [name])
        if is_aside or columns.is_inside(name, columns.taken):
            continue
        shortest = 0 if named("passage", [name]) else 100
        if most(is_prose(t) and (len(t) >= shortest or asks(t)) for t in columns.sample(name)):
            yield f"Column {name!r} is unused; if it is a passage, give --column context={name}."
    # Saved as CSV, a merged cell keeps its text in the first row only.
    if passages and any(is_blank(cell(record, passages[0])) for record in columns.records):
        yield f"{columns.table.name}: {passages[0]!r} is blank in some rows, which get no passage."
