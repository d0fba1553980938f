"""One table's drafts, each turned into a question or into the reason why it is none."""

from collections.abc import Iterator
from typing import Any

from kappa_lens.data.loaders.answers import MEANINGS, AnswerColumns, Key, misfit
from kappa_lens.data.loaders.columns import Layout
from kappa_lens.data.loaders.drafts import Draft, RowReader
from kappa_lens.data.loaders.implied import spelled_out
from kappa_lens.data.loaders.labels import in_label_order
from kappa_lens.data.loaders.names import is_surely_the_key, loosely_named, split_named
from kappa_lens.data.loaders.table import (
    ROLES,
    BadRowError,
    Overrides,
    Table,
    as_text,
    cell,
    is_blank,
    is_withheld,
    shown,
)
from kappa_lens.data.questions import SPLITS, Question

_FLAGS = "the options' flags"


class Part:
    """One table on its way to questions."""

    def __init__(self, table: Table, layout: Layout, overrides: Overrides) -> None:
        self.table = table
        self.layout = layout
        self.overrides = overrides
        self.right_is_first = bool(layout["wrong"]) and not layout["options"]
        self._reader = RowReader(table, layout, overrides)
        self.drafts = list(self._reader.drafts())
        self.answers = AnswerColumns(
            table.name,
            [table.rows[draft.row].number for draft in self.drafts],
            [draft.options for draft in self.drafts],
            {} if self.right_is_first else self._answer_values(),
            table.notes,
        )
        if "answer" not in overrides.columns:
            self._confirm_loosely_named_answers()
        self.key: Key | None = None  # Chosen once every table's answers are known.

    def _confirm_loosely_named_answers(self) -> None:
        """A name such as "Final answer" counts if its cells name options, and no flags do."""
        values = self.answers.values
        for name in loosely_named("answer", self.layout["answer"]):
            if name in values and (_FLAGS in values or not self.answers.names_options(name)):
                del values[name]
                self.layout["answer"].remove(name)
            elif not is_surely_the_key(name):
                self.table.notes.append(
                    f"The right answers were taken from {name!r}; --column answer=NAME confirms "
                    "or changes that."
                )

    def _answer_values(self) -> dict[str, list[Any]]:
        columns = {
            name: [cell(draft.cells, name) for draft in self.drafts]
            for name in self.layout["answer"]
        }
        if "answer" not in self.overrides.columns:
            columns[_FLAGS] = [draft.options.marks for draft in self.drafts]
        columns = {
            name: values for name, values in columns.items() if not all(map(is_withheld, values))
        }
        implied, were_given = self.table.implied_options, bool(self.overrides.options)
        if not implied or (were_given and self.overrides.answers_are):
            return columns
        return {name: spelled_out(values, implied, were_given) for name, values in columns.items()}

    def field(self, cells: dict[str, Any], role: str) -> str | None:
        return "/".join(as_text(cell(cells, name)).strip() for name in self.layout[role]) or None

    def questions(self, all_ids: Iterator[str]) -> Iterator[Question]:
        ids = [next(all_ids) for _ in self.table.rows]
        used = {name for role, names in self.layout.items() if role != "id" for name in names}
        if self.key:
            used -= set(self.layout["answer"]) - {self.key.column}
        for position, draft in enumerate(self.drafts):
            row, cells, text, options = draft
            with self._reader.noting_cause(row):
                _check_encodable(text, *options.texts, ids[row])
                question = Question(
                    text,
                    options.texts,
                    self._answer(position, draft),
                    id=ids[row],
                    group=self.field(cells, "group"),
                    split=self._split(cells),
                    category=self.field(cells, "category"),
                    references=self._references(cells),
                    extra={name: value for name, value in cells.items() if name not in used},
                )
                yield in_label_order(question, options.labels)

    def _answer(self, position: int, draft: Draft) -> int | None:
        if self.key is None:
            return 0 if self.right_is_first else None
        place = self.key.places[position]
        value = self.answers.values[self.key.column][position]
        if place is None and not (self.overrides.allow_unanswered and is_blank(value)):
            raise misfit(value, draft.options, self.key)
        return place

    def _references(self, cells: dict[str, Any]) -> list[str]:
        lists = [self._reader.items(cell(cells, name)) for name in self.layout["references"]]
        return [text for items in lists for text in map(as_text, items) if text]

    def _split(self, cells: dict[str, Any]) -> str | None:
        if "split" not in self.overrides.columns and self.table.split:
            return self.table.split
        if not self.layout["split"]:
            return None
        value = self.field(cells, "split") or ""
        if (split := split_named(value)) is None:
            raise BadRowError(f"its split {shown(value)} is none of {', '.join(SPLITS)}")
        return split

    def unused_columns(self) -> list[str]:
        used = {name for names in self.layout.values() for name in names}
        parents = {name.partition(".")[0] for name in used}
        return [name for name in self.table.records[0] if name not in used | parents]

    def problems(self) -> list[str]:
        return [
            f"{self.table.name}, row {self.table.rows[row].number}: {cause}"
            for row, cause in sorted(self._reader.causes.items())
        ]

    def described(self) -> Iterator[str]:
        for role in ROLES:
            if role == "answer" and self.key:
                yield f"answer: {self.key.column}, as {MEANINGS[self.key.reading]}"
            elif self.layout[role]:
                sequel = self.layout["sequel"] if role == "question" else []
                yield f"{role}: {', '.join(self.layout[role] + sequel)}"
            elif role == "options" and self.table.implied_options:
                yield f"options: always {', '.join(self.table.implied_options)}"
            elif role == "options" and not self.layout["wrong"]:
                yield "options: inside the question's text"


def _check_encodable(*texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which tokenizers reject.
        raise BadRowError("its text holds a broken Unicode character") from None
