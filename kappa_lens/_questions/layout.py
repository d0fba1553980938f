"""Which column plays which role."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from string import ascii_uppercase
from typing import Any

from kappa_lens._errors import KappaLensError
from kappa_lens._questions.grids import KEY_LIKE
from kappa_lens._questions.implied import are_digits, options_implied_by
from kappa_lens._questions.labels import options_in_text
from kappa_lens._questions.names import named, option_series, split_named, squash
from kappa_lens._questions.table import (
    MAX_COLUMNS,
    MAX_OPTIONS,
    Columns,
    Overrides,
    Table,
    as_text,
    cell,
    check_limit,
    is_blank,
    is_withheld,
    most,
    shown,
)

# Role -> columns. Beside the public roles there are "labels" and "marks", which run parallel to
# the options. With neither "options" nor "wrong", the options are implied, or else inside the
# question's text.
Layout = dict[str, list[str]]
_SAMPLE = 200


class NoQuestionsError(KappaLensError):
    """A table holds something else, such as a workbook's sheet of notes."""


def find_layout(table: Table, overrides: Overrides, implied_before: Sequence[str]) -> Layout:
    """`implied_before` are an earlier split's implied options, for one that has no answers."""
    records, given = table.records, overrides.columns
    if not records:
        cause = f" (row {table.rows[0].number}: {table.rows[0].cells})" if table.rows else ""
        raise NoQuestionsError(f"{table.name} holds no questions{cause}.")
    columns = _Columns(table)
    layout: Layout = defaultdict(list, {role: columns.resolve(n) for role, n in given.items()})
    if not table.has_header:
        given = {**_by_position(table, layout), **given}
        layout.update({role: columns.resolve(names) for role, names in given.items()})
    columns.taken.update(name for names in layout.values() for name in names)

    def guess(role: str, names: list[str]) -> None:
        if role not in given:
            layout[role] = names
            columns.taken.update(names)

    guess("question", (columns.texts("question") or columns.texts("context"))[:1])
    if not layout["question"]:
        raise columns.missing("question")
    lists_no_options = bool(overrides.options)
    if not (layout["options"] or layout["wrong"] or overrides.options):
        texts = [as_text(cell(record, layout["question"][-1])) for record in records[:_SAMPLE]]
        in_text = 2 * sum(options_in_text(text) is not None for text in texts) >= len(texts)
        role, names = _option_columns(columns)
        # Beside options in the text, a wrong answer is a label and not a further option.
        if not (in_text and role == "wrong"):
            guess(role, names)
        lists_no_options = not (in_text or layout[role])
    guess("labels", _label_column(columns, layout["options"]))
    guess("marks", _mark_columns(columns, layout["options"]) if "answer" not in given else [])
    answers = columns.named("answer")
    if lists_no_options:
        answers += columns.named("verdict")
    guess("answer", answers[:1] if layout["wrong"] else answers)
    if layout["wrong"] and not layout["answer"]:
        raise columns.missing("answer")

    contexts = columns.texts("context")
    guess("context", _passage_columns(columns, layout["question"][0]))
    for role in ("id", "category", "references"):
        guess(role, (columns.named if role == "references" else columns.texts)(role)[:1])
    guess("split", [n for n in columns.texts("split") if _names_splits(columns.values(n))][:1])
    groups = [n for n in columns.texts("group") if len(set(columns.values(n))) > 1]
    # Questions on one passage must stay in one split, unless a few contexts cover the whole set.
    contexts = contexts or layout["context"]
    passages = [n for n in contexts if 20 <= len(set(columns.values(n))) < len(columns.values(n))]
    guess("group", (groups or passages)[:1])
    if "context" not in given:
        table.notes += _passage_warnings(columns, layout["context"])
    if overrides.options:
        if {*overrides.options} <= {*columns.top}:
            raise KappaLensError("--options takes texts; for columns, give --column options=.")
        table.implied_options = overrides.options
    elif lists_no_options and overrides.answers_are not in (None, "text"):
        raise columns.missing("options")  # There is nothing to count or to letter.
    elif lists_no_options:
        table.implied_options = _implied_options(columns, layout, implied_before)
    return layout


def _implied_options(columns: "_Columns", layout: Layout, before: Sequence[str]) -> Sequence[str]:
    question = layout["question"][-1]
    answers = {
        name: [value for value in columns.values(name) if not is_withheld(value)]
        for name in layout["answer"]
    }
    if before and not any(answers.values()):
        return before
    if named("context", [question]):  # A passage alone asks nothing.
        raise columns.missing("options")
    for name, values in answers.items():
        if options := options_implied_by(values, columns.values(question)):
            if are_digits(values):
                _check_digits(columns, question, name, options)
            return options
    raise columns.missing("options")


def _check_digits(columns: "_Columns", question: str, answer: str, options: list[str]) -> None:
    """0 and 1 may as well count options whose columns were not recognised."""
    table, spare = columns.table, columns.spare()
    # Statements made from a template come with the words that fill it.
    is_template = any(columns.is_inside(name, [question]) for name in spare)
    if named("statement", [question]) and (is_template or not spare):
        return
    texts = columns.values(question)
    is_repeated = 2 * len(set(texts)) <= len(texts)  # As with one row for each option.
    if len(spare) > 1 or (spare and (is_repeated or _holds_several(columns.first(spare[0])))):
        raise NoQuestionsError(
            f"{table.name}: the 0 and 1 in {answer!r} could mean false and true, or count options "
            f"in {', '.join(map(shown, spare[:20]))}. Give --options {','.join(options)}, or "
            "--column options=NAME,NAME."
        )
    table.notes.append(
        f"{table.name} lists no options, so 1 was read as {options[0]} and 0 as {options[1]}; "
        "--options names others."
    )


class _Columns:
    """A table's columns, those of nested records included, and which of them have a role."""

    def __init__(self, table: Table) -> None:
        self.table, self.records, self.taken = table, table.records, set[str]()
        self.top = list(dict.fromkeys(key for record in self.records for key in record))
        check_limit(table.name, len(self.top), MAX_COLUMNS, "columns")
        holds_options = {*named("options", self.top), *named("vague options", self.top)}
        self.nested = {
            f"{parent}.{key}": key
            for record in self.records[:_SAMPLE]
            for parent, value in record.items()
            if isinstance(value, dict) and parent not in holds_options
            for key in value
        }

    def first(self, name: str) -> Any:
        return next((v for record in self.records if not is_blank(v := cell(record, name))), None)

    def values(self, name: str) -> list[str]:
        return [text for record in self.records if (text := as_text(cell(record, name)))]

    def sample(self, name: str) -> list[str]:
        """The first texts in a column, those of a list joined."""
        return [text for record in self.records[:_SAMPLE] if (text := _prose(cell(record, name)))]

    def is_inside(self, name: str, others: Collection[str]) -> bool:
        """Whether a column's texts mostly recur within other columns of their rows."""
        return most(
            any(text in _prose(cell(record, other)).lower() for other in others)
            for record in self.records[:_SAMPLE]
            if (text := _prose(cell(record, name)).lower())
        )

    def named(self, kind: str) -> list[str]:
        """Free columns with such a name. Nested ones count only where no other is filled."""
        top = [name for name in named(kind, self.top) if name not in self.taken]
        if filled := [name for name in top if self.first(name) is not None]:
            return filled
        return self._nested(kind) or top

    def texts(self, kind: str) -> list[str]:
        names = dict.fromkeys([*self.named(kind), *self._nested(kind)])
        return [name for name in names if not isinstance(self.first(name), dict | None)]

    def spare(self) -> list[str]:
        """The filled columns that have no role, apart from a DataFrame's index."""
        free = [name for name in self.top if name not in self.taken]
        free = [name for name in free if name not in ("column 1", "Unnamed: 0")]
        return [name for name in free if self.first(name) is not None]

    def _nested(self, kind: str) -> list[str]:
        keys = named(kind, self.nested.values())
        paths = [path for key in keys for path, leaf in self.nested.items() if leaf == key]
        return [path for path in paths if path not in self.taken]

    def resolve(self, names: Any) -> list[str]:
        if names is None or names == "":
            return []
        if isinstance(names, list | tuple):
            return [column for name in names for column in self.resolve(name)]
        name = str(names)
        if name in self.top or self.first(name) is not None:
            return [name]
        if len(alike := [column for column in self.top if squash(column) == squash(name)]) == 1:
            return alike
        if "," in name:
            return self.resolve([part.strip() for part in name.split(",")])
        raise NoQuestionsError(f"{self.table.name} has no column {name!r}; {self._listed()}.")

    def missing(self, role: str) -> NoQuestionsError:
        for name in named(role, self.top):
            if self.first(name) is None:
                return NoQuestionsError(f"{self.table.name}: the column {name!r} is empty.")
        shared = "list them with --options TEXT,TEXT if all questions share them, "
        return NoQuestionsError(
            f"{self.table.name} has no {role} column that is known by name; {self._listed()}. "
            f"Name it with --column {role}=NAME, {shared if role == 'options' else ''}"
            "or give --header-row 0 if there is no header."
        )

    def _listed(self) -> str:
        return f"its columns are {', '.join(map(shown, self.top[:20]))}"


def _passage_columns(columns: _Columns, question: str) -> list[str]:
    # A context under "metadata" describes the question; only one beside the question joins it.
    homes = ("", question.rpartition(".")[0], *named("context", columns.top))
    contexts = [name for name in columns.texts("context") if name.rpartition(".")[0] in homes]
    others = [name for name in columns.texts("passage") if name.rpartition(".")[0] in homes]
    passages = contexts[:1]
    for name in contexts[1:] + others:
        rest = [*columns.taken, *passages]
        if most(map(_is_prose, columns.sample(name))) and not (
            columns.is_inside(name, rest) or columns.is_inside(question, [name])
        ):
            passages.append(name)
    return passages


def _passage_warnings(columns: _Columns, passages: list[str]) -> Iterator[str]:
    for name in columns.spare():
        shortest = 0 if named("passage", [name]) else 100
        is_likely = most(_is_prose(t) and len(t) >= shortest for t in columns.sample(name))
        if is_likely and not named("remark", [name]) and not columns.is_inside(name, columns.taken):
            yield f"Column {name!r} is unused; if it is a passage, give --column context={name}."
    # A spreadsheet's merged cell holds its text in the first row only.
    if passages and any(is_blank(cell(record, passages[0])) for record in columns.records):
        yield f"{columns.table.name}: {passages[0]!r} is blank in some rows, which get no passage."


def _option_columns(columns: _Columns) -> tuple[str, list[str]]:
    lists = columns.named("options")
    if lists and isinstance(columns.first(lists[0]), list | dict):
        return "options", lists[:1]
    series = option_series(name for name in columns.top if name not in columns.taken)
    if None in series:
        raise KappaLensError(
            f"{columns.table.name} lacks the option column after {series[series.index(None) - 1]!r}"
            "; add it, or list the columns with --column options=NAME,NAME."
        )
    if series or lists:
        return "options", list(filter(None, series)) or lists[:1]
    if wrong := columns.named("wrong"):
        plural = [name for name in wrong if squash(name).endswith("s")]
        return "wrong", plural[:1] or sorted(wrong, key=lambda name: (len(name), squash(name)))
    for name in columns.named("vague options"):
        if _holds_several(columns.first(name)):
            return "options", [name]
    return "options", []


def _is_prose(text: str) -> bool:
    return " " in text or not text.isascii()  # Chinese has no spaces.


def _prose(value: Any) -> str:
    return " ".join(map(as_text, value if isinstance(value, list) else [value])).strip()


def _holds_several(value: Any) -> bool:
    if isinstance(value, list | dict):
        return len(value) > 1
    return re.search(r"[|;\n]|^[\[{]", as_text(value)) is not None


def _label_column(columns: _Columns, options: list[str]) -> list[str]:
    if len(options) != 1:
        return []
    firsts = {name: columns.first(name) for name in named("option label", columns.top)}
    return [
        name
        for name, first in firsts.items()
        if name not in columns.taken and _is_parallel(first, columns.first(options[0]))
    ][:1]


def _is_parallel(labels: Any, options: Any) -> bool:
    if isinstance(labels, list) and isinstance(options, list):
        return len(labels) == len(options)
    return all(as_text(value).startswith("[") for value in (labels, options)) and " " in labels


def _mark_columns(columns: _Columns, options: list[str]) -> list[str]:
    """Columns such as "A correct" or "option1_is_correct", one for each option."""
    marks = {}
    for name in columns.top:
        if match := re.fullmatch("(?:is)?(?:correct(.+)|(.+?)(?:is)?correct)", squash(name)[:40]):
            marks[match[1] or match[2]] = name
    found = [marks.get(squash(name)) or marks.get(squash(name)[-1:]) for name in options]
    return list(filter(None, found)) if len(found) > 1 and all(found) else []


def _names_splits(values: list[str]) -> bool:
    return 2 * sum(split_named(value) is not None for value in values) > len(values)


def _by_position(table: Table, known: Layout) -> Columns:
    """With no header: perhaps an id or a category, then the question, its options, the answer."""
    values = {name: [record[name] for record in table.records] for name in table.records[0]}
    free = [name for name in values if not any(name in names for names in known.values())]
    roles: Layout = {}
    if "question" not in known:
        asking = [n for n in free[:3] if 2 * sum("?" in v for v in values[n]) > len(values[n])]
        while free and (role := _leading_role(values[free[0]], bool({*asking} & {*free[1:]}))):
            roles[role] = [free.pop(0)]
        roles["question"], free = free[:1], free[1:]
    if "answer" not in known:
        place = _answer_place([values[name] for name in free])
        roles["answer"], free = free[place : place + 1], free[:place]
    if "options" not in known and "wrong" not in known:
        roles["options"] = free
        keys = [name for name in free if all(map(KEY_LIKE.fullmatch, values[name]))]
        lettered = [name for name in keys if all(v[-1].isalpha() for v in values[name])]
        if len(keys) == 1 < len(free) - 1 or 0 < len(lettered) < len(free):
            raise KappaLensError(
                f"{table.name} has no header, and column {keys[0]} could be the answer; number "
                "the columns, as in --column question=1 --column options=2,3,4 --column answer=5."
            )
    if guessed := "; ".join(f"{r} {','.join(n)}" for r, n in roles.items() if n):
        table.notes.append(f"{table.name} has no header; its columns were read as: {guessed}.")
    return roles


def _answer_place(columns: list[list[str]]) -> int:
    """Among the columns after the question, the answer's. Any later ones are remarks."""
    last = len(columns) - 1
    are_keys = [most(map(KEY_LIKE.fullmatch, column)) for column in columns]
    is_one_cell = last > 0 and most(map(_holds_several, columns[0]))
    for place in range(1 if is_one_cell else 2, min(last, MAX_OPTIONS + 1)):
        count = MAX_OPTIONS if is_one_cell else place
        keys = [text.strip("(). ").upper() for text in columns[place]]
        # Options may be letters or small numbers too, but then those beside them are as well.
        is_letter = most(key in list(ascii_uppercase[:count]) for key in keys)
        is_letter = is_letter and not (are_keys[place - 1] and columns[place - 1][0].isalpha())
        is_number = most(key in map(str, range(count + 1)) for key in keys)
        is_number = is_number and not (any(are_keys[place + 1 :]) or _repeats(columns))
        if is_letter or is_number or _repeats(columns[: place + 1]):
            return place
    return last


def _repeats(columns: list[list[str]]) -> bool:
    """Whether the last column mostly has the text of an earlier one."""
    return most(row[-1] and row[-1] in row[:-1] for row in zip(*columns, strict=True))


def _leading_role(values: list[str], question_follows: bool) -> str | None:
    if all(re.fullmatch(r"[A-Za-z_-]*\d[\w.-]*", value, re.ASCII) for value in values):
        return "id"
    is_name = all(re.fullmatch(r"[\w&-]+( [\w&-]+){0,2}", value) for value in values)
    return "category" if is_name and (question_follows or len(set(values)) < len(values)) else None
