"""Give roles to the columns of a table without a header, by their order and their cells.

The order is: perhaps an id, a category or a passage; the question; the options; the answer; and
any remarks.
"""

import re
from string import ascii_uppercase

from kappa_lens.data.loaders.limits import MAX_OPTIONS
from kappa_lens.data.loaders.table import Table
from kappa_lens.data.loaders.text.cells import (
    LABEL_LIKE,
    asks,
    holds_several,
    is_boolean,
    is_code,
    most,
)
from kappa_lens.utils.errors import KappaLensError

_CATEGORY = re.compile(r"[\w&-]+( [\w&-]+){0,2}")
_LETTER = re.compile(r"\W?[A-Za-z]\W?")

_Roles = dict[str, list[str]]
_Cells = list[str]  # Those of one column.


def roles_by_position(table: Table, given: _Roles) -> _Roles:
    """Return the columns for the roles that the user has not given, and warn of the guess."""
    records = table.records
    cells = {name: [record.get(name, "") for record in records] for name in records[0]}
    used = {name for names in given.values() for name in names}
    free = [name for name in cells if name not in used]
    roles: _Roles = {}
    if "question" not in given:
        question = _asking_column(free, cells)
        while free and (role := _leading_role(cells[free[0]], question in free[1:])):
            roles.setdefault(role, []).append(free.pop(0))
        roles["question"], free = free[:1], free[1:]
    if "answer" not in given:
        position = _answer_position([cells[name] for name in free])
        roles["answer"], free = free[position : position + 1], free[:position]
    if "options" not in given and "wrong" not in given:
        _check_options(table.name, {name: cells[name] for name in free})
        roles["options"] = free
    guessed = "; ".join(f"{role} {','.join(names)}" for role, names in roles.items() if names)
    if guessed:
        table.warnings.append(f"{table.name} has no header; its columns were read as: {guessed}.")
    return roles


def _asking_column(names: list[str], cells: dict[str, _Cells]) -> str | None:
    """Return the leading column that is surely the question, because it alone asks."""
    asking = [name for name in names[:4] if most(map(asks, cells[name]))]
    if len(asking) != 1:
        return None
    # With only one more column before the answer, it must be the first of two options.
    after = names[names.index(asking[0]) + 1 :]
    if len(after) == 2 and not most(map(holds_several, cells[after[0]])):
        return None
    return asking[0]


def _leading_role(cells: _Cells, question_follows: bool) -> str | None:
    """Return the role of a column before the question, or None if it is the question."""
    if all(map(is_code, cells)):
        return "id"
    has_repeats = len(set(cells)) < len(cells)
    if all(map(_CATEGORY.fullmatch, cells)) and (question_follows or has_repeats):
        return "category"
    return "context" if question_follows else None


def _check_options(table_name: str, options: dict[str, _Cells]) -> None:
    """Refuse if one of the columns that were taken for options could be the answer."""
    label_like = [name for name, cells in options.items() if all(map(LABEL_LIKE.fullmatch, cells))]
    lettered = [name for name in label_like if all(text[-1].isalpha() for text in options[name])]
    stands_out = len(label_like) == 1 and len(options) > 2
    if stands_out or 0 < len(lettered) < len(options):
        raise KappaLensError(
            f"{table_name} has no header, and column {label_like[0]} could be the answer; number "
            "the columns, as in --column question=1 --column options=2,3,4 --column answer=5."
        )


def _answer_position(columns: list[_Cells]) -> int:
    """Return which of the columns after the question holds the answer, by default the last."""
    last = len(columns) - 1
    if [most(map(is_boolean, column)) for column in columns] == [True, False]:
        return 0  # A statement, whether it is true, and a remark.
    options_share_a_cell = last > 0 and most(map(holds_several, columns[0]))
    first = 1 if options_share_a_cell else 2
    for position in range(first, min(last, MAX_OPTIONS + 1)):
        n_options = MAX_OPTIONS if options_share_a_cell else position
        if (
            _holds_answer_letters(columns, position, n_options)
            or _holds_answer_numbers(columns, position, n_options)
            or _last_repeats_another(columns[: position + 1])
        ):
            return position
    return last


def _holds_answer_letters(columns: list[_Cells], position: int, n_options: int) -> bool:
    def holds_letters(column: _Cells) -> bool:
        return most(map(_LETTER.fullmatch, column))

    labels = _bare_labels(columns[position])
    if len(labels) < 2 or not set(labels) <= {"", *ascii_uppercase[:n_options]}:
        return False
    # Options may be letters too, but then other columns are as well.
    has_rival = holds_letters(columns[position - 1]) or holds_letters(columns[-1])
    return holds_letters(columns[position]) and not has_rival


def _holds_answer_numbers(columns: list[_Cells], position: int, n_options: int) -> bool:
    numbers = {str(number) for number in range(n_options + 1)}
    if not most(label in numbers for label in _bare_labels(columns[position])):
        return False
    # Options may be small numbers too, but then the answer follows them.
    later = range(position + 1, len(columns))
    has_rival = any(_may_name_options(columns[other], other) for other in later)
    return not (has_rival or _last_repeats_another(columns))


def _may_name_options(column: _Cells, position: int) -> bool:
    # A number that is too large to count options, such as a time limit, names none.
    largest = max(position, 9)
    return most(
        LABEL_LIKE.fullmatch(text) and not (text.isdecimal() and int(text) > largest)
        for text in column
    )


def _bare_labels(column: _Cells) -> list[str]:
    return [text.strip("(). ").upper() for text in column]


def _last_repeats_another(columns: list[_Cells]) -> bool:
    """Return whether the last column mostly has the text of an earlier one, as an answer has."""
    return most(row[-1] and row[-1] in row[:-1] for row in zip(*columns, strict=True))
