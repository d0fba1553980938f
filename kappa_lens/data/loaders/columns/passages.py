"""Find the columns that hold a passage, which goes before the question."""

from collections.abc import Iterator

from kappa_lens.data.loaders.columns.layout import Layout
from kappa_lens.data.loaders.columns.table_columns import TableColumns
from kappa_lens.data.loaders.table import Table
from kappa_lens.data.loaders.text.cells import (
    asks,
    get_cell,
    is_blank,
    is_phrase,
    is_sentence,
    most,
)
from kappa_lens.data.loaders.text.names import is_named, named


def find_passage_columns(columns: TableColumns, question: str) -> list[str]:
    """List the first context column, and any other that adds text of its own."""
    # A context under "metadata" describes the question; only one beside the question joins it.
    parents = ("", _parent(question), *named("context", columns.top_level))
    contexts = [name for name in columns.named_values("context") if _parent(name) in parents]
    others = [name for name in columns.named_values("passage") if _parent(name) in parents]
    for name in columns.loosely_named("context"):
        if most(map(is_sentence, columns.sample(name))):
            others.append(name)
    passages = contexts[:1]
    for name in contexts[1:] + others:
        is_copy = columns.is_contained_in(name, [*columns.used, *passages])
        is_whole_prompt = columns.is_contained_in(question, [name])  # It may give the answer away.
        if most(map(is_phrase, columns.sample(name))) and not (is_copy or is_whole_prompt):
            passages.append(name)
    return passages


def passage_warnings(table: Table, layout: Layout) -> Iterator[str]:
    """Warn of unused columns that may be passages, and of rows that lack their passage."""
    columns = TableColumns(table, layout.used_columns())
    for name in columns.unused():
        if _may_be_passage(columns, name):
            yield f"Column {name!r} is unused; if it is a passage, give --column context={name}."
    # Saved as CSV, a merged cell keeps its text in the first row only.
    for name in layout.context[:1]:
        if any(is_blank(get_cell(record, name)) for record in columns.records):
            yield f"{table.name}: {name!r} is blank in some rows, which get no passage."


def _may_be_passage(columns: TableColumns, name: str) -> bool:
    is_metadata = is_named("explanation", name) or is_named("remark", name)
    if is_metadata or columns.is_contained_in(name, columns.used):
        return False
    texts = columns.sample(name)
    if is_named("passage", name):
        return most(map(is_phrase, texts))
    # Without a header, a short sentence after the answer is most likely its explanation.
    is_suspect = is_sentence if columns.table.has_header else asks
    return most(is_phrase(text) and (is_suspect(text) or len(text) >= 100) for text in texts)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
