"""Parse each row of a table into a question's text and its options."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mode
from typing import Any, NamedTuple

from kappa_lens.data.loaders.columns.layout import Layout
from kappa_lens.data.loaders.limits import check_size
from kappa_lens.data.loaders.rows.labelled_options import (
    are_bare_labels,
    are_labelled,
    are_shuffled,
    remove_repeated_options,
    resolve_bare_labels,
    strip_labels,
)
from kappa_lens.data.loaders.rows.notations import SEVERAL_ANSWERS
from kappa_lens.data.loaders.rows.options import (
    find_separator,
    make_options,
    options_from_cell,
    split_cell,
)
from kappa_lens.data.loaders.table import BadRowError, Overrides, Record, Table
from kappa_lens.data.loaders.text.cells import (
    as_list,
    as_text,
    get_cell,
    is_blank,
    most,
    short_repr,
)
from kappa_lens.data.loaders.text.embedded_options import (
    has_doubtful_last_label,
    move_trailing_text,
    split_options,
)
from kappa_lens.data.loaders.text.labels import Options
from kappa_lens.data.loaders.text.literals import parse_literal
from kappa_lens.data.loaders.text.names import normalise


class ParsedRow(NamedTuple):
    """A row's text and options, before its answer is known."""

    position: int  # In `Table.rows`.
    cells: Record
    text: str
    options: Options


class RowParser:
    """Parses the rows of one table, and keeps the cause of each bad one in `errors`."""

    def __init__(self, table: Table, layout: Layout, overrides: Overrides) -> None:
        self.table = table
        self.layout = layout
        self.errors: dict[int, str] = {}
        self.separator = None
        if len(layout.option_columns) == 1:
            self.separator = overrides.option_separator or self._find_separator()

    @contextmanager
    def recording_error(self, position: int) -> Iterator[None]:
        """Record a BadRowError for the row at `position`, and go on after the block."""
        try:
            yield
        except BadRowError as error:
            self.errors[position] = str(error)

    def parse_rows(self) -> list[ParsedRow]:
        """Parse each row alone, then treat its labels as most rows need, and add its passage."""
        rows = self._parse_each_row()
        self._warn_of_doubtful_labels(rows)
        # "A. Lincoln" and "B. Franklin" keep their initials unless most rows have labels.
        most_are_labelled = most(are_labelled(row.options) for row in rows)
        most_refer_to_text = most(resolve_bare_labels(row.text, row.options) for row in rows)
        finished = []
        size = 0
        for position, cells, text, options in rows:
            with self.recording_error(position):
                if resolved := resolve_bare_labels(text, options):
                    text, options = resolved
                    options = make_options(options.texts, options.labels, options.flags)
                elif most_refer_to_text and are_bare_labels(options):
                    raise BadRowError("its options are labels that its text does not list")
                text = self._add_context(cells, remove_repeated_options(text, options))
                if most_are_labelled or are_shuffled(options):
                    options = strip_labels(options)
                size += len(text)  # Passages are copied.
                check_size(self.table.name, size)
                finished.append(ParsedRow(position, cells, text, options))
        return finished

    def list_items(self, value: Any) -> list[Any]:
        """Return the items that a cell lists, without blank ones."""
        value = parse_literal(value)
        if isinstance(value, str) and self.separator:
            value = split_cell(value, self.separator)
        return _without_blanks(as_list(value))

    def _find_separator(self) -> str | None:
        (column,) = self.layout.option_columns
        if not self.layout.options and not normalise(column).endswith(("s", "incorrect", "wrong")):
            return None  # One wrong answer a row.
        values = [parse_literal(get_cell(record, column)) for record in self.table.records]
        separator, warnings = find_separator(values, column)
        self.table.warnings += warnings
        return separator

    def _parse_each_row(self) -> list[ParsedRow]:
        rows = []
        for position, (_, cells) in enumerate(self.table.rows):
            with self.recording_error(position):
                if isinstance(cells, BadRowError):
                    raise cells
                text, options = self._text_and_options(cells)
                rows.append(ParsedRow(position, cells, text, options))
        return rows

    def _text_and_options(self, cells: Record) -> tuple[str, Options]:
        text = self._text(cells, "question")
        if self.layout.fixed_options:
            return text, Options(list(self.layout.fixed_options))
        if self.layout.options:
            return text, self._listed_options(cells)
        if self.layout.wrong:
            return text, self._right_then_wrong_options(cells)
        found = split_options(text)
        if not found:
            raise BadRowError("its text has no options labelled A, B, ... without a gap")
        question, options = found
        return move_trailing_text(question, make_options(options.texts, options.labels))

    def _warn_of_doubtful_labels(self, rows: list[ParsedRow]) -> None:
        """Warn where a label like the E of "E.coli" gives a row an unusual number of options."""
        if not rows or self.layout.option_columns:
            return
        usual = mode(len(row.options.texts) for row in rows)
        for position, cells, _, options in rows:
            count = len(options.texts)
            if count != usual and has_doubtful_last_label(self._text(cells, "question")):
                self.table.warnings.append(
                    f"{self.table.name}, row {self.table.rows[position].number} was read with "
                    f"{count} options, the last being {short_repr(options.texts[-1])}; if that is "
                    "wrong, put each option on a line of its own."
                )

    def _listed_options(self, cells: Record) -> Options:
        layout = self.layout
        values = _get_cells(cells, layout.options)
        if len(values) > 1:
            flags = _get_cells(cells, layout.flags)
            return make_options(values, labels=layout.options, flags=flags or None)
        value = parse_literal(values[0])
        if layout.labels and isinstance(value, list):
            value = {"text": value, "label": parse_literal(get_cell(cells, layout.labels[0]))}
        return options_from_cell(value, self.separator, has_answer=bool(layout.answer))

    def _right_then_wrong_options(self, cells: Record) -> Options:
        column = self.layout.answer[0]
        value = get_cell(cells, column)
        is_list = isinstance(value, list) or normalise(column).endswith("s")
        right = self.list_items(value) if is_list else _without_blanks([value])
        if len(right) != 1:
            raise BadRowError(SEVERAL_ANSWERS if right else "it has no answer")
        wrong = _get_cells(cells, self.layout.wrong)
        wrong = self.list_items(wrong[0]) if len(wrong) == 1 else _without_blanks(wrong)
        options = make_options(right + wrong)
        if options.texts[0] in options.texts[1:]:
            raise BadRowError("its right answer is also among the wrong ones")
        return options

    def _text(self, cells: Record, role: str) -> str:
        """Join the texts in a role's columns, one a line."""
        lines = []
        for value in _get_cells(cells, self.layout.columns(role)):
            for piece in as_list(value):
                if isinstance(piece, BadRowError):
                    raise piece
                if isinstance(piece, list | dict):
                    what = "question" if role == "after_question" else role
                    raise BadRowError(f"its {what} {short_repr(piece)} is not text")
                lines.append(as_text(piece))
        return "\n".join(_without_blanks(lines))

    def _add_context(self, cells: Record, text: str) -> str:
        if not text:
            raise BadRowError("it has no question text")
        context = self._text(cells, "context")
        if len(context) > 20 and context in text:
            context = ""
        paragraphs = [context, text, self._text(cells, "after_question")]
        return "\n\n".join(filter(None, paragraphs))


def _get_cells(cells: Record, columns: list[str]) -> list[Any]:
    return [get_cell(cells, column) for column in columns]


def _without_blanks(values: list[Any]) -> list[Any]:
    return [value for value in values if not is_blank(value)]
