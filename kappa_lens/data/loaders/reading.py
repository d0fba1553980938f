"""From tables to questions, with every bad row accounted for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kappa_lens.data.loaders.answers import choose_keys
from kappa_lens.data.loaders.chats import unpack_chats
from kappa_lens.data.loaders.columns import NoQuestionsError
from kappa_lens.data.loaders.entities import without_entities
from kappa_lens.data.loaders.implied import share_maybe
from kappa_lens.data.loaders.layout import find_layout
from kappa_lens.data.loaders.names import split_named
from kappa_lens.data.loaders.part import Part
from kappa_lens.data.loaders.passages import passage_warnings
from kappa_lens.data.loaders.reshape import folded, unpacked
from kappa_lens.data.loaders.table import Overrides, Table, shown
from kappa_lens.data.loaders.twins import join_distinguishing_columns
from kappa_lens.data.questions import SPLITS, Question
from kappa_lens.utils.errors import KappaLensError

_MOST_LISTED = 1000


class Reading(NamedTuple):
    questions: Sequence[Question]
    warnings: Sequence[str] = ()
    layout: Sequence[str] = ()


def read_tables(tables: list[Table], name: str, overrides: Overrides) -> Reading:
    notes: list[str] = []
    parts = _parts(_chosen(tables, name, overrides.table), overrides, notes)
    keyed = [part for part in parts if part.answers.values]
    unanswered = [part for part in parts if part not in keyed and not part.right_is_first]
    answer_is_off = "answer" in overrides.columns and not overrides.columns["answer"]
    for part in unanswered:
        if not part.drafts:
            continue
        if overrides.allow_unanswered or answer_is_off:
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
    keys = choose_keys([part.answers for part in keyed], overrides)
    for part, key in zip(keyed, keys, strict=True):
        part.key = key

    ids = _ids(parts)
    questions = [question for part in parts for question in part.questions(ids)]
    problems = [line for part in parts for line in part.problems()]
    if problems and not (overrides.skip_invalid and questions):
        raise _refusal(problems, _unused(parts), can_skip=bool(questions))
    questions = without_entities(questions, notes)
    notes += [note for part in parts for note in part.table.notes]
    layout = list(dict.fromkeys(line for part in parts for line in part.described()))
    if unused := _unused(parts):
        layout.append(f"not used: {unused}")
    skipped = [f"Skipped {problem}." for problem in problems]
    return Reading(questions, [*dict.fromkeys(notes), *skipped], layout)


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


def _parts(tables: list[Table], overrides: Overrides, notes: list[str]) -> list[Part]:
    found, errors = [], []
    implied: Sequence[str] = ()
    tables = sorted(tables, key=lambda table: (None, *SPLITS).index(table.split))
    tables = list(map(unpacked, tables))
    unpack_chats(tables)
    for table in map(folded, tables):
        try:
            found.append((table, find_layout(table, overrides, implied)))
            implied = table.implied_options if table.split else ()
        except NoQuestionsError as error:
            if table.split and table.rows:
                raise
            errors.append((len(table.rows), error))
            if table.rows:
                notes.append(f"Left out: no questions were recognised in {table.name}.")
    if not found:
        raise max(errors, key=lambda pair: pair[0])[1]
    if with_split := next((table for table, _ in found if table.split), None):
        notes += [
            f"Left out: {table.name} names no split, while {with_split.name} does; to read its "
            f"{len(table.rows):,} rows instead, name it with --table."
            for table, _ in found
            if not table.split
        ]
        found = [(table, layout) for table, layout in found if table.split]
    elif len(found) > 1:
        names = ", ".join(table.name for table, _ in found[:5])
        notes.append(f"{len(found)} tables were joined, starting with {names}; --table picks one.")
    if len({table.split for table, _ in found}) == 1:
        for table, layout in found:  # The hub calls any single file "train".
            if layout["split"]:
                table.split = None
    share_maybe([table for table, _ in found])
    if "context" not in overrides.columns:
        join_distinguishing_columns(found)
        for table, layout in found:
            table.notes += passage_warnings(table, layout)
    return [Part(table, layout, overrides) for table, layout in found]


def _ids(parts: list[Part]) -> Iterator[str]:
    """An id for every row, bad ones too, so that repairing one does not renumber the others."""
    given = [
        part.field(row.cells, "id") if isinstance(row.cells, dict) else f"\0{id(row)}"
        for part in parts
        for row in part.table.rows
    ]
    if all(given) and len(set(given)) == len(given):
        yield from filter(None, given)
        return
    counts = Counter[str | None]()
    for split in (part.table.split for part in parts for _ in part.table.rows):
        counts[split] += 1
        yield f"{split}-{counts[split]}" if split else f"q{counts[split]}"


def _unused(parts: list[Part]) -> str:
    """A misspelt header would otherwise go unnoticed."""
    names = dict.fromkeys(name for part in parts for name in part.unused_columns())
    return ", ".join(map(shown, list(names)[:20]))


def _refusal(problems: list[str], unused: str, can_skip: bool) -> KappaLensError:
    fix = "or give --skip-invalid" if can_skip else "or check --column and --answers-are"
    if unused:
        fix += f" (columns that were not used: {unused})"
    if len(problems) == 1:
        return KappaLensError(f"{problems[0]}; repair it, {fix}.")
    lines = [f"{len(problems)} rows are invalid; repair them, {fix}:", *problems[:_MOST_LISTED]]
    if len(problems) > _MOST_LISTED:
        lines.append(f"and {len(problems) - _MOST_LISTED} more")
    return KappaLensError("\n  ".join(lines))
