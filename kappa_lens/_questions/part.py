"""One table's rows, each turned into a question or into the reason why it is none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kappa_lens._questions import labels
from kappa_lens._questions import options as shapes
from kappa_lens._questions.answers import MEANINGS, SEVERAL, AnswerColumns, Key, misfit
from kappa_lens._questions.implied import spelled_out
from kappa_lens._questions.layout import Layout
from kappa_lens._questions.names import split_named, squash
from kappa_lens._questions.question import SPLITS, Question
from kappa_lens._questions.table import (
    ROLES,
    BadRowError,
    Options,
    Overrides,
    Table,
    as_text,
    cell,
    check_size,
    is_blank,
    is_withheld,
    most,
    shown,
)

_MARKS = "the options' flags"


class _Draft(NamedTuple):
    row: int
    cells: dict[str, Any]
    text: str
    options: Options


@dataclass(eq=False)
class Part:
    """One table on its way to questions."""

    table: Table
    layout: Layout
    overrides: Overrides
    drafts: list[_Draft] = field(default_factory=list)
    causes: dict[int, str] = field(default_factory=dict)
    separator: str | None = None
    key: Key | None = None
    answers: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        read = self._option_reader()
        for index, (_, cells) in enumerate(self.table.rows):
            with self._noting_cause(index):
                if isinstance(cells, BadRowError):
                    raise cells
                self.drafts.append(
                    _Draft(index, cells, *read(cells, self._text(cells, "question")))
                )
        self._finish_drafts()

    def _finish_drafts(self) -> None:
        """Follow or remove the options' labels, and add the passages."""
        rough, self.drafts, size = self.drafts, [], 0
        # "A. Lincoln" and "B. Franklin" keep their initials unless most rows have labels.
        most_are_labelled = most(labels.are_labelled(draft.options) for draft in rough)
        most_point_into_text = most(labels.pointed_to(draft.text, draft.options) for draft in rough)
        for index, cells, text, options in rough:
            with self._noting_cause(index):
                if found := labels.pointed_to(text, options):
                    text, options = found[0], shapes.checked(*found[1])
                elif most_point_into_text and labels.are_bare_labels(options):
                    raise BadRowError("its options are labels that its text does not list")
                text = self._with_context(cells, labels.without_repeat(text, options))
                if most_are_labelled or labels.are_shuffled(options):
                    options = labels.without_labels(options)
                size += len(text)  # Passages are copied.
                check_size(self.table.name, size)
                self.drafts.append(_Draft(index, cells, text, options))

    @contextmanager
    def _noting_cause(self, row: int) -> Iterator[None]:
        try:
            yield
        except BadRowError as error:
            self.causes[row] = str(error)

    @property
    def right_is_first(self) -> bool:
        return bool(self.layout["wrong"]) and not self.layout["options"]

    def _option_reader(self) -> Callable[[dict[str, Any], str], tuple[str, Options]]:
        columns, wrong, marks = (self.layout[role] for role in ("options", "wrong", "marks"))
        separator = None
        if len(columns or wrong) == 1:
            separator = self._separator((columns or wrong)[0], may_be_single=not columns)
        self.separator = separator

        def in_columns(cells: dict[str, Any], text: str) -> tuple[str, Options]:
            flags = [cell(cells, name) for name in marks] or None
            return text, shapes.checked([cell(cells, name) for name in columns], columns, flags)

        def in_one_cell(cells: dict[str, Any], text: str) -> tuple[str, Options]:
            value = shapes.parsed_literal(cell(cells, columns[0]))
            for name in self.layout["labels"]:
                if isinstance(value, list):
                    value = {"text": value, "label": shapes.parsed_literal(cell(cells, name))}
            return text, shapes.options_in_cell(value, separator, bool(self.layout["answer"]))

        def right_and_wrong(cells: dict[str, Any], text: str) -> tuple[str, Options]:
            name = self.layout["answer"][0]
            value = cell(cells, name)
            is_list = isinstance(value, list) or squash(name).endswith("s")
            right = _items(value, separator) if is_list else _filled([value])
            if len(right) != 1:
                raise BadRowError(SEVERAL if right else "it has no answer")
            others = _filled([cell(cells, name) for name in wrong])
            options = shapes.checked(
                right + (_items(others[0], separator) if len(wrong) == len(others) == 1 else others)
            )
            if options.texts[0] in options.texts[1:]:
                raise BadRowError("its right answer is also among the wrong ones")
            return text, options

        def in_text(cells: dict[str, Any], text: str) -> tuple[str, Options]:
            if not (found := labels.options_in_text(text)):
                raise BadRowError("its text has no options labelled A, B, ... without a gap")
            return found[0], shapes.checked(*found[1])

        if implied := self.table.implied_options:
            return lambda cells, text: (text, Options(list(implied)))
        if columns:
            return in_columns if len(columns) > 1 else in_one_cell
        return right_and_wrong if wrong else in_text

    def _separator(self, column: str, may_be_single: bool) -> str | None:
        if self.overrides.option_separator:
            return self.overrides.option_separator
        if may_be_single and not squash(column).endswith(("s", "incorrect", "wrong")):
            return None
        values = [shapes.parsed_literal(cell(record, column)) for record in self.table.records]
        return shapes.find_separator(values, column, self.table.notes)

    def _text(self, cells: dict[str, Any], role: str) -> str:
        pieces = []
        for value in (cell(cells, name) for name in self.layout[role]):
            for piece in value if isinstance(value, list) else [value]:
                if isinstance(piece, BadRowError):
                    raise piece
                if isinstance(piece, list | dict):
                    raise BadRowError(f"its {role} {shown(piece)} is not text")
                pieces.append(as_text(piece))
        return "\n".join(piece for piece in pieces if piece.strip())

    def _with_context(self, cells: dict[str, Any], text: str) -> str:
        if not text:
            raise BadRowError("it has no question text")
        context = self._text(cells, "context")
        is_repeated = not context or (len(context) > 20 and context in text)
        return text if is_repeated else f"{context}\n\n{text}"

    def answer_columns(self) -> AnswerColumns | None:
        """None where the table has no answers to decode."""
        if self.right_is_first:
            return None
        values = {n: [cell(d.cells, n) for d in self.drafts] for n in self.layout["answer"]}
        if "answer" not in self.overrides.columns:
            values[_MARKS] = [draft.options.marks for draft in self.drafts]
        values = {
            name: column for name, column in values.items() if not all(map(is_withheld, column))
        }
        implied, were_given = self.table.implied_options, bool(self.overrides.options)
        if implied and not (were_given and self.overrides.answers_are):
            values = {n: spelled_out(column, implied, were_given) for n, column in values.items()}
        if not values:
            return None
        numbers = [self.table.rows[draft.row].number for draft in self.drafts]
        options = [draft.options for draft in self.drafts]
        return AnswerColumns(self.table.name, numbers, options, values, self.table.notes)

    def field(self, cells: dict[str, Any], role: str) -> str | None:
        return "/".join(as_text(cell(cells, name)).strip() for name in self.layout[role]) or None

    def questions(self, all_ids: Iterator[str]) -> Iterator[Question]:
        ids = [next(all_ids) for _ in self.table.rows]
        used = {n for role, names in self.layout.items() if role != "id" for n in names}
        used -= {n for n in self.layout["answer"] if self.key and n != self.key.column}
        for position, (index, cells, text, options) in enumerate(self.drafts):
            try:
                _check_encodable(text, *options.texts, ids[index])
                references = [cell(cells, name) for name in self.layout["references"]]
                question = Question(
                    text,
                    options.texts,
                    self._answer(position, options),
                    id=ids[index],
                    group=self.field(cells, "group"),
                    split=self._split(cells),
                    category=self.field(cells, "category"),
                    references=[
                        t for r in references for t in map(as_text, _items(r, self.separator)) if t
                    ],
                    extra={name: value for name, value in cells.items() if name not in used},
                )
                yield labels.in_label_order(question, options.labels)
            except BadRowError as error:
                self.causes[index] = str(error)

    def _answer(self, position: int, options: Options) -> int | None:
        if self.key is None:
            return 0 if self.right_is_first else None
        if (place := self.key.places[position]) is None:
            value = self.answers[position]
            if (
                self.overrides.allow_unanswered
                and not isinstance(value, BadRowError)
                and is_blank(value)
            ):
                return None
            raise misfit(value, options, self.key)
        return place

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
        used = {
            own for names in self.layout.values() for n in names for own in (n, n.split(".")[0])
        }
        return [name for record in self.table.records[:1] for name in record if name not in used]

    def problems(self) -> list[str]:
        return [
            f"{self.table.name}, row {self.table.rows[index].number}: {cause}"
            for index, cause in sorted(self.causes.items())
        ]

    def described(self) -> Iterator[str]:
        for role in ROLES:
            if role == "answer" and self.key:
                yield f"answer: {self.key.column}, as {MEANINGS[self.key.reading]}"
            elif self.layout[role]:
                yield f"{role}: {', '.join(self.layout[role])}"
            elif role == "options" and self.table.implied_options:
                yield f"options: always {', '.join(self.table.implied_options)}"
            elif role == "options" and not self.layout["wrong"]:
                yield "options: inside the question's text"


def _items(value: Any, separator: str | None) -> list[Any]:
    value = shapes.parsed_literal(value)
    if isinstance(value, str) and separator:
        value = shapes.split_cell(value, separator)
    return _filled(value if isinstance(value, list) else [value])


def _filled(values: list[Any]) -> list[Any]:
    return [value for value in values if not is_blank(value)]


def _check_encodable(*texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which tokenizers reject.
        raise BadRowError("its text holds a broken Unicode character") from None
