"""A table's rows as texts and options, before their answers are known."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mode
from typing import Any, NamedTuple

from kappa_lens.data.loaders import labels
from kappa_lens.data.loaders.answers import SEVERAL
from kappa_lens.data.loaders.columns import Layout
from kappa_lens.data.loaders.names import squash
from kappa_lens.data.loaders.options import (
    checked,
    find_separator,
    options_in_cell,
    parsed_literal,
    split_cell,
)
from kappa_lens.data.loaders.table import (
    BadRowError,
    Options,
    Overrides,
    Table,
    as_text,
    cell,
    check_size,
    is_blank,
    most,
    shown,
)


class Draft(NamedTuple):
    row: int  # Its place in `Table.rows`.
    cells: dict[str, Any]
    text: str
    options: Options


class RowReader:
    """Reads the rows of one table, and keeps the cause of each bad one."""

    def __init__(self, table: Table, layout: Layout, overrides: Overrides) -> None:
        self.table = table
        self.layout = layout
        self.causes: dict[int, str] = {}
        self.separator = None
        if len(layout["options"] or layout["wrong"]) == 1:
            self.separator = overrides.option_separator or self._find_separator()

    @contextmanager
    def noting_cause(self, row: int) -> Iterator[None]:
        try:
            yield
        except BadRowError as error:
            self.causes[row] = str(error)

    def drafts(self) -> Iterator[Draft]:
        rough = list(self._rough_drafts())
        self._note_doubtful_labels(rough)
        # "A. Lincoln" and "B. Franklin" keep their initials unless most rows have labels.
        most_are_labelled = most(labels.are_labelled(draft.options) for draft in rough)
        most_point_into_text = most(labels.pointed_to(draft.text, draft.options) for draft in rough)
        size = 0
        for row, cells, text, options in rough:
            with self.noting_cause(row):
                if found := labels.pointed_to(text, options):
                    text, options = found[0], checked(*found[1])
                elif most_point_into_text and labels.are_bare_labels(options):
                    raise BadRowError("its options are labels that its text does not list")
                text = self._with_context(cells, labels.without_repeat(text, options))
                if most_are_labelled or labels.are_shuffled(options):
                    options = labels.without_labels(options)
                size += len(text)  # Passages are copied.
                check_size(self.table.name, size)
                yield Draft(row, cells, text, options)

    def items(self, value: Any) -> list[Any]:
        """What a cell lists."""
        value = parsed_literal(value)
        if isinstance(value, str) and self.separator:
            value = split_cell(value, self.separator)
        return _filled(value if isinstance(value, list) else [value])

    def _find_separator(self) -> str | None:
        (column,) = self.layout["options"] or self.layout["wrong"]
        if not self.layout["options"] and not squash(column).endswith(("s", "incorrect", "wrong")):
            return None  # One wrong answer a row.
        values = [parsed_literal(cell(record, column)) for record in self.table.records]
        return find_separator(values, column, self.table.notes)

    def _rough_drafts(self) -> Iterator[Draft]:
        for row, (_, cells) in enumerate(self.table.rows):
            with self.noting_cause(row):
                if isinstance(cells, BadRowError):
                    raise cells
                text = self._text(cells, "question")
                if self.table.implied_options:
                    options = Options(list(self.table.implied_options))
                elif self.layout["options"]:
                    options = self._listed_options(cells)
                elif self.layout["wrong"]:
                    options = self._right_then_wrong(cells)
                elif found := labels.options_in_text(text):
                    text, options = labels.with_afterword(found[0], checked(*found[1]))
                else:
                    raise BadRowError("its text has no options labelled A, B, ... without a gap")
                yield Draft(row, cells, text, options)

    def _note_doubtful_labels(self, drafts: list[Draft]) -> None:
        """The E of "E.coli" may be a label or not; an unusual number of options is a sign."""
        if not drafts or self.layout["options"] or self.layout["wrong"]:
            return
        usual = mode(len(draft.options.texts) for draft in drafts)
        self.table.notes += [
            f"{self.table.name}, row {self.table.rows[row].number} was read with "
            f"{len(options.texts)} options, the last being {shown(options.texts[-1])}; if that is "
            "wrong, put each option on a line of its own."
            for row, cells, _, options in drafts
            if len(options.texts) != usual and labels.ends_in_doubt(self._text(cells, "question"))
        ]

    def _values(self, cells: dict[str, Any], role: str) -> list[Any]:
        return [cell(cells, name) for name in self.layout[role]]

    def _listed_options(self, cells: dict[str, Any]) -> Options:
        values = self._values(cells, "options")
        if len(values) > 1:
            return checked(values, self.layout["options"], self._values(cells, "marks") or None)
        value = parsed_literal(values[0])
        if self.layout["labels"] and isinstance(value, list):
            value = {"text": value, "label": parsed_literal(self._values(cells, "labels")[0])}
        return options_in_cell(value, self.separator, has_answer=bool(self.layout["answer"]))

    def _right_then_wrong(self, cells: dict[str, Any]) -> Options:
        name = self.layout["answer"][0]
        value = cell(cells, name)
        is_list = isinstance(value, list) or squash(name).endswith("s")
        right = self.items(value) if is_list else _filled([value])
        if len(right) != 1:
            raise BadRowError(SEVERAL if right else "it has no answer")
        wrong = self._values(cells, "wrong")
        options = checked(right + (self.items(wrong[0]) if len(wrong) == 1 else _filled(wrong)))
        if options.texts[0] in options.texts[1:]:
            raise BadRowError("its right answer is also among the wrong ones")
        return options

    def _text(self, cells: dict[str, Any], role: str) -> str:
        pieces = []
        for value in self._values(cells, role):
            for piece in value if isinstance(value, list) else [value]:
                if isinstance(piece, BadRowError):
                    raise piece
                if isinstance(piece, list | dict):
                    raise BadRowError(f"its {role} {shown(piece)} is not text")
                pieces.append(as_text(piece))
        return "\n".join(_filled(pieces))

    def _with_context(self, cells: dict[str, Any], text: str) -> str:
        if not text:
            raise BadRowError("it has no question text")
        context = self._text(cells, "context")
        is_repeated = len(context) > 20 and context in text
        parts = ["" if is_repeated else context, text, self._text(cells, "sequel")]
        return "\n\n".join(filter(None, parts))


def _filled(values: list[Any]) -> list[Any]:
    return [value for value in values if not is_blank(value)]
