"""Find the column that groups related questions, which must stay in one split."""

from collections.abc import Sequence

from kappa_lens.data.loaders.columns.layout import Layout
from kappa_lens.data.loaders.columns.table_columns import TableColumns, pool_columns
from kappa_lens.data.loaders.table import Table
from kappa_lens.data.loaders.text.names import named

# With fewer, a passage is more of a topic, and groups that large could not be split evenly.
_FEWEST_PASSAGES = 20


def assign_groups(tables: Sequence[tuple[Table, Layout]]) -> None:
    """Set the layouts' group, judging from all of the tables.

    A passage may occur once in the training split and once in the test split, or have a file of
    its own, so that no table shows by itself that passages are shared.
    """
    used = {name for _, layout in tables for name in layout.used_columns(except_roles=["context"])}
    columns = pool_columns([table for table, _ in tables], used)
    passages = columns.named_values("context") or [
        name for _, layout in tables for name in _passage_columns(layout)
    ]
    group = _group_column(columns, list(dict.fromkeys(passages)))
    for _, layout in tables:
        layout.group = group


def _passage_columns(layout: Layout) -> list[str]:
    # With fixed options, a scenario that serves as the question is shared as a passage is.
    scenarios = named("context", layout.question) if layout.fixed_options else []
    return layout.context or scenarios


def _group_column(columns: TableColumns, passages: list[str]) -> list[str]:
    for name in columns.named_values("group"):
        if len(set(columns.texts(name))) > 1:
            return [name]
    for name in passages:
        texts = columns.texts(name)
        if _FEWEST_PASSAGES <= len(set(texts)) < len(texts):
            return [name]
    return []
