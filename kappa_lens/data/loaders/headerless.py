"""With no header: perhaps an id, topic or passage, then question, options, answer and remarks."""

import re
from string import ascii_uppercase

from kappa_lens.data.loaders.cells import KEY_LIKE, asks, is_numbering, is_verdict
from kappa_lens.data.loaders.columns import Layout, holds_several
from kappa_lens.data.loaders.table import MAX_OPTIONS, Table, most
from kappa_lens.utils.errors import KappaLensError

_CODE = re.compile(r"[A-Za-z_.-]*\d[\w.-]*", re.ASCII)


def roles_by_position(table: Table, known: Layout) -> Layout:
    records = table.records
    values = {name: [record.get(name, "") for record in records] for name in records[0]}
    free = [name for name in values if not any(name in names for names in known.values())]
    roles: Layout = {}
    if "question" not in known:
        asking = [name for name in free[:4] if most(map(asks, values[name]))]
        # A column that asks is an option if others ask too, or if it could only be one of two.
        is_clear = len(asking) == 1 and not _is_first_of_two(asking[0], free, values)
        while free and (role := _leading_role(values[free[0]], is_clear and asking[0] in free[1:])):
            roles.setdefault(role, []).append(free.pop(0))
        roles["question"], free = free[:1], free[1:]
    if "answer" not in known:
        place = _answer_place([values[name] for name in free])
        roles["answer"], free = free[place : place + 1], free[:place]
    if "options" not in known and "wrong" not in known:
        roles["options"] = free
        keys = [name for name in free if all(map(KEY_LIKE.fullmatch, values[name]))]
        lettered = [name for name in keys if all(text[-1].isalpha() for text in values[name])]
        if (len(keys) == 1 and len(free) > 2) or (lettered and lettered != free):
            raise KappaLensError(
                f"{table.name} has no header, and column {keys[0]} could be the answer; number "
                "the columns, as in --column question=1 --column options=2,3,4 --column answer=5."
            )
    if guessed := "; ".join(f"{role} {','.join(names)}" for role, names in roles.items() if names):
        table.notes.append(f"{table.name} has no header; its columns were read as: {guessed}.")
    return roles


def _is_first_of_two(name: str, free: list[str], values: dict[str, list[str]]) -> bool:
    after = free[free.index(name) + 1 :]
    return len(after) == 2 and not most(map(holds_several, values[after[0]]))


def _leading_role(values: list[str], question_follows: bool) -> str | None:
    if all(is_numbering(text) or _CODE.fullmatch(text) for text in values):
        return "id"
    is_name = all(re.fullmatch(r"[\w&-]+( [\w&-]+){0,2}", value) for value in values)
    if is_name and (question_follows or len(set(values)) < len(values)):
        return "category"
    return "context" if question_follows else None


def _answer_place(columns: list[list[str]]) -> int:
    """Which of the columns after the question holds the answer."""
    last = len(columns) - 1
    are_verdicts = [most(map(is_verdict, column)) for column in columns[:2]]
    if are_verdicts == [True, False] and last < 2:
        return 0  # A statement, whether it is true, and a remark.
    # A number that is too large to count options, such as a time limit, is no rival.
    are_keys = [
        most(
            KEY_LIKE.fullmatch(t) and not (t.isdecimal() and int(t) > max(place, 9)) for t in column
        )
        for place, column in enumerate(columns)
    ]
    are_letters = [most(re.fullmatch(r"\W?[A-Za-z]\W?", t) for t in column) for column in columns]
    options_share_a_cell = last > 0 and most(map(holds_several, columns[0]))
    for place in range(1 if options_share_a_cell else 2, min(last, MAX_OPTIONS + 1)):
        n_options = MAX_OPTIONS if options_share_a_cell else place
        keys = [text.strip("(). ").upper() for text in columns[place]]
        # Options may be letters or small numbers too, but then other columns are as well.
        is_lettered = are_letters[place] and not (are_letters[place - 1] or are_letters[last])
        if is_lettered and len(keys) > 1 and {*keys} <= {"", *ascii_uppercase[:n_options]}:
            return place
        answer_follows = any(are_keys[place + 1 :]) or _last_repeats_another(columns)
        if most(key in map(str, range(n_options + 1)) for key in keys) and not answer_follows:
            return place
        if _last_repeats_another(columns[: place + 1]):
            return place
    return last


def _last_repeats_another(columns: list[list[str]]) -> bool:
    return most(row[-1] and row[-1] in row[:-1] for row in zip(*columns, strict=True))
