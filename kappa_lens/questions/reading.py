"""From tables to questions, with every bad row accounted for."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kappa_lens.errors import KappaLensError
from kappa_lens.questions import options as shapes
from kappa_lens.questions.answers import MEANINGS, SEVERAL, AnswerColumns, Key, choose_keys, misfit
from kappa_lens.questions.layout import Layout, NoQuestionsError, find_layout
from kappa_lens.questions.names import split_named, squash
from kappa_lens.questions.options import Options
from kappa_lens.questions.question import SPLITS, Question
from kappa_lens.questions.reshape import folded, unpacked
from kappa_lens.questions.table import (
    ROLES,
    BadRowError,
    Overrides,
    Table,
    as_text,
    cell,
    check_size,
    is_blank,
    shown,
)

_MARKS = "the options' flags"
_MOST_LISTED = 1000


class Reading(NamedTuple):
    questions: Sequence[Question]
    warnings: Sequence[str] = ()
    layout: Sequence[str] = ()


class _Draft(NamedTuple):
    row: int
    cells: dict[str, Any]
    text: str
    options: Options


def read_tables(tables: list[Table], name: str, overrides: Overrides) -> Reading:
    notes: list[str] = []
    parts = _parts(_chosen(tables, name, overrides.table), overrides, notes)
    keyed = [(part, columns) for part in parts if (columns := part.answer_columns())]
    decoded = {part for part, _ in keyed}
    for part in [p for p in parts if p.drafts and not p.right_is_first and p not in decoded]:
        if overrides.allow_unanswered or not overrides.columns.get("answer", "guessed"):
            notes.append(f"{part.table.name} has no answers.")
        elif keyed and part.table.split:  # Benchmarks often withhold their test split's answers.
            notes.append(f"Left out: {part.table.name} has no answers.")
            parts.remove(part)
        else:
            raise KappaLensError(
                f"{part.table.name} has no answers in a column that is known by name, among "
                f"{', '.join(map(shown, list(part.drafts[0].cells)[:20]))}; name it with "
                "--column answer=NAME, or give --column answer= if there is none."
            )
    keys = choose_keys([columns for _, columns in keyed], overrides)
    for (part, columns), key in zip(keyed, keys, strict=True):
        part.key, part.answers = key, columns.values[key.column]

    ids = _ids(parts)
    questions = [question for part in parts for question in part.questions(ids)]
    problems = [line for part in parts for line in part.problems()]
    if problems and not (overrides.skip_invalid and questions):
        raise _refusal(problems, can_skip=bool(questions))
    notes += [note for part in parts for note in part.table.notes]
    layout = dict.fromkeys(line for part in parts for line in part.described())
    skipped = [f"Skipped {problem}." for problem in problems]
    return Reading(questions, [*dict.fromkeys(notes), *skipped], list(layout))


def _chosen(tables: list[Table], name: str, wanted: str | None) -> list[Table]:
    if not tables:
        raise KappaLensError(
            f"{name} holds no questions; give records that have a question, options and an "
            "answer, or name the question's key with --column question=NAME."
        )
    if wanted is None:
        return tables
    for matches in (
        [t for t in tables if wanted in (t.name, *t.name.replace("/", ":").split(":"))],
        [t for t in tables if t.split is not None and t.split == split_named(wanted)],
    ):
        if matches:
            return matches
    known = ", ".join(shown(table.name) for table in tables[:20])
    raise KappaLensError(f"{name} has no table {wanted!r}; give --table one of {known}.")


def _parts(tables: list[Table], overrides: Overrides, notes: list[str]) -> list["_Part"]:
    found, errors = [], []
    for table in map(folded, map(unpacked, tables)):
        try:
            found.append((table, find_layout(table, overrides.columns)))
        except NoQuestionsError as error:
            if table.split and table.rows:
                raise
            errors.append((len(table.rows), error))
            if table.rows:
                notes.append(f"Left out: {error}")
    if not found:
        raise max(errors, key=lambda pair: pair[0])[1]
    if any(table.split for table, _ in found):
        notes += [f"Left out: {t.name} names no split." for t, _ in found if not t.split]
        found = [(table, layout) for table, layout in found if table.split]
        found.sort(key=lambda pair: SPLITS.index(pair[0].split or ""))
    elif len(found) > 1:
        names = ", ".join(table.name for table, _ in found[:5])
        notes.append(f"{len(found)} tables were joined, starting with {names}; --table picks one.")
    if len({table.split for table, _ in found}) == 1:
        for table, layout in found:  # The hub calls any single file "train".
            table.split = None if layout["split"] else table.split
    return [_Part(table, layout, overrides) for table, layout in found]


def _ids(parts: list["_Part"]) -> Iterator[str]:
    """An id for every row, bad ones too, so that repairing one does not renumber the others."""
    own = [
        part.field(row.cells, "id") if isinstance(row.cells, dict) else f"\0{id(row)}"
        for part in parts
        for row in part.table.rows
    ]
    if all(own) and len(set(own)) == len(own):
        yield from filter(None, own)
        return
    counts = Counter[str | None]()
    for split in (part.table.split for part in parts for _ in part.table.rows):
        counts[split] += 1
        yield f"{split}-{counts[split]}" if split else f"q{counts[split]}"


def _refusal(problems: list[str], can_skip: bool) -> KappaLensError:
    skip = ", or give --skip-invalid" if can_skip else ", or check --column and --answers-are"
    if len(problems) == 1:
        return KappaLensError(f"{problems[0]}; repair it{skip}.")
    lines = [f"{len(problems)} rows are invalid; repair them{skip}:", *problems[:_MOST_LISTED]]
    if len(problems) > _MOST_LISTED:
        lines.append(f"and {len(problems) - _MOST_LISTED} more")
    return KappaLensError("\n  ".join(lines))


@dataclass(eq=False)
class _Part:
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
        read, size = self._option_reader(), 0
        for index, (_, cells) in enumerate(self.table.rows):
            try:
                if isinstance(cells, BadRowError):
                    raise cells
                text, options = read(cells, self._text(cells, "question"))
                text = self._with_context(cells, shapes.without_repeat(text, options))
                check_size(self.table.name, size := size + len(text))  # Passages are copied.
                self.drafts.append(_Draft(index, cells, text, options))
            except BadRowError as error:
                self.causes[index] = str(error)
        # "A. Lincoln" and "B. Franklin" keep their initials unless most rows have labels.
        bare = [shapes.without_labels(draft.options) for draft in self.drafts]
        if 2 * sum(options is not None for options in bare) > len(bare):
            self.drafts = [
                draft._replace(options=options or draft.options)
                for draft, options in zip(self.drafts, bare, strict=True)
            ]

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
            if not (found := shapes.options_in_text(text)):
                raise BadRowError("its text has no options labelled in order")
            return found[0], shapes.checked(*found[1])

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
            name: column
            for name, column in values.items()
            if not all(is_blank(value) or as_text(value) == "-1" for value in column)
        }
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
                yield Question(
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
