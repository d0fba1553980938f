"""Build a table's questions from its parsed rows and its answer key."""

from collections.abc import Iterator, Sequence
from typing import Any

from kappa_lens.data.loaders.columns.fixed_options import answers_as_texts
from kappa_lens.data.loaders.columns.layout import Layout
from kappa_lens.data.loaders.rows.answers import AnswerColumns, AnswerKey
from kappa_lens.data.loaders.rows.labelled_options import restore_label_order
from kappa_lens.data.loaders.rows.notations import unmatched_answer_error
from kappa_lens.data.loaders.rows.parser import RowParser
from kappa_lens.data.loaders.table import ROLES, BadRowError, Overrides, Record, Table
from kappa_lens.data.loaders.text.cells import as_text, get_cell, is_blank, is_withheld, short_repr
from kappa_lens.data.loaders.text.names import loosely_named, says_correct, split_in_name
from kappa_lens.data.questions import SPLITS, Question

# Flags compete with the answer columns, under this name.
_FLAGS = "the options' flags"


class QuestionBuilder:
    """Turns one table into questions.

    It parses the rows at once. The caller then sets `key`, which may depend on the `answers` of
    other tables too, and calls `build`.
    """

    def __init__(self, table: Table, layout: Layout, overrides: Overrides) -> None:
        self.table = table
        self.layout = layout
        self.overrides = overrides
        self.right_is_first = bool(layout.wrong) and not layout.options
        self._parser = RowParser(table, layout, overrides)
        self.rows = self._parser.parse_rows()
        self.answers = AnswerColumns(
            table=table,
            row_numbers=[table.rows[row.position].number for row in self.rows],
            options=[row.options for row in self.rows],
            values={} if self.right_is_first else self._answer_values(),
        )
        if "answer" not in overrides.columns:
            self._confirm_loosely_named_answers()
        self.key: AnswerKey | None = None

    @property
    def has_answers(self) -> bool:
        return self.right_is_first or bool(self.answers.values)

    def build(self, ids: Sequence[str]) -> list[Question]:
        """Return the questions of the good rows. `ids` has one for every row of the table."""
        # A "subject" that became the category stays, for those who ask for it by that name.
        used = self.layout.used_columns(except_roles=["id", "category", "group"])
        used |= {"category", "group"} & {*self.layout.category, *self.layout.group}
        if self.key:
            used -= set(self.layout.answer) - {self.key.column}
        questions = []
        for index, (position, cells, text, options) in enumerate(self.rows):
            with self._parser.recording_error(position):
                _check_encodable(text, *options.texts, ids[position])
                question = Question(
                    text,
                    options.texts,
                    self._answer(index),
                    id=ids[position],
                    group=_field(cells, self.layout.group),
                    split=self._split(cells),
                    category=_field(cells, self.layout.category),
                    references=self._references(cells),
                    extra={name: value for name, value in cells.items() if name not in used},
                )
                questions.append(restore_label_order(question, options.labels))
        return questions

    def source_ids(self) -> list[str | None]:
        """Return each row's own id, if it has one. A row that could not be parsed gets a dummy."""
        return [
            _field(row.cells, self.layout.id) if isinstance(row.cells, dict) else f"\0{id(row)}"
            for row in self.table.rows
        ]

    def bad_rows(self) -> list[str]:
        """Describe each bad row in a line. The list is complete only after `build`."""
        return [
            f"{self.table.name}, row {self.table.rows[position].number}: {cause}"
            for position, cause in sorted(self._parser.errors.items())
        ]

    def unused_columns(self) -> list[str]:
        used = self.layout.used_columns()
        used |= {name.partition(".")[0] for name in used}
        return [name for name in self.table.records[0] if name not in used]

    def describe_layout(self) -> Iterator[str]:
        """Yield a line for each role, which says where it was read from."""
        layout = self.layout
        for role in ROLES:
            columns = layout.columns(role)
            if role == "question":
                columns = columns + layout.after_question
            if role == "answer" and self.key:
                yield f"answer: {self.key.column}, as {self.key.description}"
            elif columns:
                yield f"{role}: {', '.join(columns)}"
            elif role == "options" and layout.fixed_options:
                yield f"options: always {', '.join(layout.fixed_options)}"
            elif role == "options" and not layout.wrong:
                yield "options: inside the question's text"

    def _answer_values(self) -> dict[str, list[Any]]:
        """Return the cells of each column that may hold the answers, unless it withholds all."""
        columns = {
            name: [get_cell(row.cells, name) for row in self.rows] for name in self.layout.answer
        }
        if "answer" not in self.overrides.columns:
            columns[_FLAGS] = [row.options.flags for row in self.rows]
        columns = {
            name: values for name, values in columns.items() if not all(map(is_withheld, values))
        }
        options, were_given = self.layout.fixed_options, bool(self.overrides.options)
        if not options or (were_given and self.overrides.answers_are):
            return columns
        return {
            name: answers_as_texts(values, options, were_given) for name, values in columns.items()
        }

    def _confirm_loosely_named_answers(self) -> None:
        """Keep a column like "Final answer" only if its cells name options and no flags do."""
        values = self.answers.values
        for name in loosely_named("answer", self.layout.answer):
            if name in values and (_FLAGS in values or not self.answers.names_options(name)):
                del values[name]
                self.layout.answer.remove(name)
            elif not says_correct(name):
                self.table.warnings.append(
                    f"The right answers were taken from {name!r}; --column answer=NAME confirms "
                    "or changes that."
                )

    def _answer(self, index: int) -> int | None:
        if self.key is None:
            return 0 if self.right_is_first else None
        answer = self.key.indices[index]
        value = self.answers.values[self.key.column][index]
        if answer is None and not (self.overrides.allow_unanswered and is_blank(value)):
            notation = self.key.notation if self.key.n_matched else None
            raise unmatched_answer_error(value, self.rows[index].options, notation)
        return answer

    def _references(self, cells: Record) -> list[str]:
        references = []
        for name in self.layout.references:
            items = self._parser.list_items(get_cell(cells, name))
            references += [text for text in map(as_text, items) if text]
        return references

    def _split(self, cells: Record) -> str | None:
        if "split" not in self.overrides.columns and self.table.split:
            return self.table.split
        if not self.layout.split:
            return None
        value = _field(cells, self.layout.split) or ""
        split = split_in_name(value)
        if split is None:
            raise BadRowError(f"its split {short_repr(value)} is none of {', '.join(SPLITS)}")
        return split


def _field(cells: Record, columns: list[str]) -> str | None:
    """Return a short field such as the id, joined by "/" if it has several columns."""
    return "/".join(as_text(get_cell(cells, name)).strip() for name in columns) or None


def _check_encodable(*texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which tokenizers reject.
        raise BadRowError("its text holds a broken Unicode character") from None
