"""Turn a source's tables into questions, and account for every table and row that is left out."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kappa_lens.data.loaders.columns.duplicates import add_distinguishing_columns
from kappa_lens.data.loaders.columns.fixed_options import share_maybe_option
from kappa_lens.data.loaders.columns.groups import assign_groups
from kappa_lens.data.loaders.columns.layout import Layout
from kappa_lens.data.loaders.columns.passages import passage_warnings
from kappa_lens.data.loaders.columns.roles import find_layout
from kappa_lens.data.loaders.columns.table_columns import NoQuestionsError
from kappa_lens.data.loaders.rows.answers import choose_answer_keys
from kappa_lens.data.loaders.rows.builder import QuestionBuilder
from kappa_lens.data.loaders.rows.entities import decode_entities
from kappa_lens.data.loaders.sources.reshape import reshape_tables
from kappa_lens.data.loaders.table import Overrides, Table
from kappa_lens.data.loaders.text.cells import list_names
from kappa_lens.data.loaders.text.names import split_in_name
from kappa_lens.data.questions import SPLITS, Question
from kappa_lens.utils.errors import KappaLensError

_MOST_LISTED_ROWS = 1000

_Layouts = list[tuple[Table, Layout]]


class LoadResult(NamedTuple):
    questions: Sequence[Question]
    warnings: Sequence[str] = ()
    layout: Sequence[str] = ()  # A line for each role that a column plays.


def tables_to_questions(tables: list[Table], name: str, overrides: Overrides) -> LoadResult:
    """Find the tables' layouts, choose their answer keys and build their questions."""
    tables = _select_tables(tables, name, overrides.table)
    tables = sorted(tables, key=lambda table: (None, *SPLITS).index(table.split))
    layouts, layout_warnings = _find_layouts(reshape_tables(tables), overrides)
    layouts, split_warnings = _settle_splits(layouts)
    _refine_layouts(layouts, overrides)

    builders = [QuestionBuilder(table, layout, overrides) for table, layout in layouts]
    builders, answer_warnings = _drop_unanswered_tables(builders, overrides)
    needing_key = [builder for builder in builders if builder.answers.values]
    keys = choose_answer_keys([builder.answers for builder in needing_key], overrides)
    for builder, key in zip(needing_key, keys, strict=True):
        builder.key = key
    questions = []
    for builder, ids in zip(builders, _row_ids(builders), strict=True):
        questions += builder.build(ids)

    bad_rows = [line for builder in builders for line in builder.bad_rows()]
    if bad_rows and not (overrides.skip_invalid and questions):
        raise _bad_rows_error(bad_rows, _unused_columns(builders), can_skip=bool(questions))
    questions, entity_warnings = decode_entities(questions)

    warnings = layout_warnings + split_warnings + answer_warnings + entity_warnings
    for builder in builders:
        warnings += builder.table.warnings
    warnings = list(dict.fromkeys(warnings))
    warnings += [f"Skipped {line}." for line in bad_rows]
    return LoadResult(questions, warnings, _describe_layouts(builders))


def _select_tables(tables: list[Table], name: str, wanted: str | None) -> list[Table]:
    """Return all tables, or those that the user has asked for by name or by split."""
    if not tables:
        raise KappaLensError(
            f"{name} holds no questions; give records that have a question, options and an "
            "answer, or name the question's key with --column question=NAME."
        )
    if wanted is None:
        return tables
    by_name = [
        table
        for table in tables
        if wanted == table.name or wanted in table.name.replace("/", ":").split(":")
    ]
    by_split = [table for table in tables if table.split and table.split == split_in_name(wanted)]
    if not (by_name or by_split):
        known = list_names(table.name for table in tables)
        raise KappaLensError(f"{name} has no table {wanted!r}; give --table one of {known}.")
    return by_name or by_split


def _find_layouts(tables: list[Table], overrides: Overrides) -> tuple[_Layouts, list[str]]:
    """Pair each table of questions with its layout, and warn of the other tables."""
    layouts = []
    warnings = []
    failures = []
    earlier_options: Sequence[str] = ()
    for table in tables:
        try:
            layout = find_layout(table, overrides, earlier_options)
        except NoQuestionsError as error:
            if table.split and table.rows:
                raise
            failures.append((table, error))
            if table.rows:
                warnings.append(f"Left out: no questions were recognised in {table.name}.")
        else:
            layouts.append((table, layout))
            earlier_options = layout.fixed_options if table.split else ()
    if not layouts:
        _, error_of_largest = max(failures, key=lambda failure: len(failure[0].rows))
        raise error_of_largest
    return layouts, warnings


def _settle_splits(layouts: _Layouts) -> tuple[_Layouts, list[str]]:
    """Keep the tables that name a split, or all if none does, and say which it was."""
    warnings = []
    with_split = [(table, layout) for table, layout in layouts if table.split]
    if with_split:
        example = with_split[0][0].name
        warnings = [
            f"Left out: {table.name} names no split, while {example} does; to read its "
            f"{len(table.rows):,} rows instead, name it with --table."
            for table, _ in layouts
            if not table.split
        ]
        layouts = with_split
    elif len(layouts) > 1:
        names = ", ".join(table.name for table, _ in layouts[:5])
        warnings = [f"{len(layouts)} tables were joined, starting with {names}; --table picks one."]
    if len({table.split for table, _ in layouts}) == 1:
        for table, layout in layouts:
            if layout.split:  # The column counts, since the hub calls any single file "train".
                table.split = None
    return layouts, warnings


def _refine_layouts(layouts: _Layouts, overrides: Overrides) -> None:
    """Add to the layouts what only shows in all of the tables together."""
    share_maybe_option([layout for _, layout in layouts])
    if "group" not in overrides.columns:
        assign_groups(layouts)
    if "context" not in overrides.columns:
        add_distinguishing_columns(layouts)
        for table, layout in layouts:
            table.warnings += passage_warnings(table, layout)


def _drop_unanswered_tables(
    builders: list[QuestionBuilder], overrides: Overrides
) -> tuple[list[QuestionBuilder], list[str]]:
    """Leave out a split without answers, and refuse any other such table, unless it is allowed."""
    answer_is_off = "answer" in overrides.columns and not overrides.columns["answer"]
    any_has_key = any(builder.answers.values for builder in builders)
    kept = []
    warnings = []
    for builder in builders:
        name = builder.table.name
        if builder.has_answers or not builder.rows:
            kept.append(builder)
        elif overrides.allow_unanswered or answer_is_off:
            kept.append(builder)
            warnings.append(f"{name} has no answers.")
        elif any_has_key and builder.table.split:  # Benchmarks often withhold the test answers.
            warnings.append(f"Left out: {name} has no answers.")
        else:
            raise KappaLensError(
                f"{name} has no answers in a column that is known by name, among "
                f"{list_names(builder.rows[0].cells)}; name it with --column answer=NAME, or give "
                "--column answer= if there is none."
            )
    return kept, warnings


def _row_ids(builders: list[QuestionBuilder]) -> list[list[str]]:
    """Return each table's ids: the source's own if they are unique, and otherwise numbers.

    Bad rows get one too, so that repairing one does not renumber the others.
    """
    source_ids = [builder.source_ids() for builder in builders]
    all_ids = [row_id for ids in source_ids for row_id in ids]
    if all(all_ids) and len(set(all_ids)) == len(all_ids):
        return [list(map(str, ids)) for ids in source_ids]
    numbered = []
    counts = Counter[str]()
    for builder in builders:
        table = builder.table
        prefix = f"{table.split}-" if table.split else "q"
        first = counts[prefix] + 1
        numbered.append([f"{prefix}{first + offset}" for offset in range(len(table.rows))])
        counts[prefix] += len(table.rows)
    return numbered


def _describe_layouts(builders: list[QuestionBuilder]) -> list[str]:
    lines = list(dict.fromkeys(line for builder in builders for line in builder.describe_layout()))
    if unused := _unused_columns(builders):
        lines.append(f"not used: {unused}")
    return lines


def _unused_columns(builders: list[QuestionBuilder]) -> str:
    """List the columns that have no role, since a misspelt header would otherwise go unnoticed."""
    names = (name for builder in builders for name in builder.unused_columns())
    return list_names(dict.fromkeys(names))


def _bad_rows_error(bad_rows: list[str], unused: str, can_skip: bool) -> KappaLensError:
    fix = "or give --skip-invalid" if can_skip else "or check --column and --answers-are"
    if unused:
        fix += f" (columns that were not used: {unused})"
    if len(bad_rows) == 1:
        return KappaLensError(f"{bad_rows[0]}; repair it, {fix}.")
    lines = [f"{len(bad_rows)} rows are invalid; repair them, {fix}:"]
    lines += bad_rows[:_MOST_LISTED_ROWS]
    if len(bad_rows) > _MOST_LISTED_ROWS:
        lines.append(f"and {len(bad_rows) - _MOST_LISTED_ROWS} more")
    return KappaLensError("\n  ".join(lines))
