"""Load questions from any source."""

import difflib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from kappa_lens.data.demo import demo_questions
from kappa_lens.data.general import general_questions
from kappa_lens.data.loaders.benchmarks import BENCHMARKS, benchmark_files
from kappa_lens.data.loaders.limits import MAX_OPTIONS, MAX_ROWS, check_limit
from kappa_lens.data.loaders.pipeline import LoadResult, tables_to_questions
from kappa_lens.data.loaders.sources.files import read_file
from kappa_lens.data.loaders.sources.folders import read_folder
from kappa_lens.data.loaders.sources.objects import read_hub_dataset, read_object
from kappa_lens.data.loaders.table import AnswersAre, Columns, Overrides
from kappa_lens.data.loaders.text.names import split_in_name
from kappa_lens.data.questions import Question, QuestionSet, normalise_text
from kappa_lens.data.sampling import sample_questions
from kappa_lens.utils.errors import KappaLensError, warn


def load_questions(
    source: Any,
    *,
    limit: int | None = None,
    seed: int = 0,
    skip_invalid: bool = False,
    allow_unanswered: bool = False,
    columns: Columns | None = None,
    answers_are: AnswersAre | None = None,
    table: str | None = None,
    header_row: int | None = None,
    delimiter: str | None = None,
    option_separator: str | None = None,
    encoding: str | None = None,
    options: Sequence[str] = (),
    pin: Sequence[str] = (),
) -> QuestionSet:
    """Read multiple-choice questions, in the source's order, recognising their layout.

    Args:
        source: A file, a folder, a benchmark's name, "hf:NAME[:CONFIG]", "demo", "general", a
            DataFrame, a `datasets` Dataset or DatasetDict, or a list of dicts or of Questions.
        limit: Keep this many questions, sampled in proportion to the splits.
        seed: Seeds the sample and the demo.
        skip_invalid: Leave out bad rows, with a warning for each, instead of raising.
        allow_unanswered: Keep rows and tables that have no answer, with None for it.
        columns: The column, or list of columns, for any of the roles question, context, options,
            wrong, answer, id, group, split, category and references. None turns a role off.
        answers_are: How the answer column names an option.
        table: The one sheet, JSON key, file or split to read.
        header_row: The header's row, counted from 1, or 0 where there is none.
        delimiter: The character between the cells of a CSV file.
        option_separator: The text between options that share a cell.
        encoding: The encoding of a text file.
        options: The options of every question, for a set that lists none.
        pin: Texts of options. A question that has one of them is never rotated.

    Returns:
        A sequence of `Question`, with the source's `name` and any `warnings`.

    Raises:
        KappaLensError: For an unreadable source, a bad row, or answers that have two readings.
    """
    overrides = Overrides(
        skip_invalid=skip_invalid,
        allow_unanswered=allow_unanswered,
        columns=columns or {},
        answers_are=answers_are,
        table=table,
        header_row=header_row,
        delimiter=delimiter,
        option_separator=option_separator,
        encoding=encoding,
        options=options,
        pin=pin,
    )
    questions, _ = load_with_layout(source, overrides, limit, seed)
    if not isinstance(source, QuestionSet):
        warn_about(questions)
    return questions


def warn_about(questions: QuestionSet) -> None:
    """Issue the warnings that loading gave, from the line that asked for the questions."""
    warn(*questions.warnings, depth=2)


def load_with_layout(
    source: Any, overrides: Overrides, limit: int | None, seed: int
) -> tuple[QuestionSet, Sequence[str]]:
    """Load questions without issuing warnings, and describe each column's role in a line."""
    if limit is not None and (not hasattr(limit, "__index__") or limit < 1):
        raise KappaLensError(f"The limit is {limit!r}; give a whole number, 1 or more.")
    name, result = _load_source(source, overrides, seed)
    questions = _pin_questions(result.questions, overrides.pin)
    sample = sample_questions(questions, limit or len(questions), seed)
    return QuestionSet(tuple(sample), name, tuple(result.warnings)), result.layout


def _load_source(source: Any, overrides: Overrides, seed: int) -> tuple[str, LoadResult]:
    """Return a source's name and all of its questions."""
    if isinstance(source, str) and source == "demo":
        source = demo_questions(seed)
    elif isinstance(source, str) and source == "general":
        source = general_questions()
    elif isinstance(source, Iterator):
        source = list(islice(source, MAX_ROWS + 1))

    if isinstance(source, QuestionSet):
        return source.name, LoadResult(_accept_questions(source, overrides), source.warnings)
    if isinstance(source, list | tuple) and any(isinstance(item, Question) for item in source):
        return "questions", LoadResult(_accept_questions(source, overrides))
    if isinstance(source, str) and source in BENCHMARKS:
        return source, _load_benchmark(source, overrides)

    if isinstance(source, str) and source.startswith("hf:"):
        name = source
        tables = read_hub_dataset(source, overrides)
    elif isinstance(source, str | os.PathLike):
        path = _existing_path(os.fspath(source))
        name = os.path.basename(os.path.abspath(path))
        tables = read_folder(path, overrides) if path.is_dir() else read_file(path, name, overrides)
    else:
        name = "questions"
        tables = read_object(source, name, overrides)
    return name, tables_to_questions(tables, name, overrides)


def _load_benchmark(name: str, overrides: Overrides) -> LoadResult:
    files = benchmark_files(name, only=split_in_name(overrides.table or ""))
    tables = [
        replace(table, split=split)
        for split, path in files.items()
        for table in read_file(path, f"{name}:{split}", Overrides())
    ]
    columns = {"group": BENCHMARKS[name].get("group"), **overrides.columns}
    overrides = replace(overrides, columns=columns, answers_are="from-0")
    return tables_to_questions(tables, name, overrides)


def _pin_questions(questions: Sequence[Question], pins: Sequence[str]) -> list[Question]:
    """Mark the questions that have one of these options, so that they are never rotated."""
    pinned = list(questions)
    for pin in pins:
        indices = [
            index
            for index, question in enumerate(pinned)
            if normalise_text(pin) in map(normalise_text, question.options)
        ]
        if not indices:
            raise KappaLensError(f"No question has the option {pin!r}; give --pin its whole text.")
        for index in indices:
            pinned[index] = replace(pinned[index], pinned=True)
    return pinned


def _existing_path(source: str) -> Path:
    """Return the path, or raise an error that suggests what may have been meant."""
    path = os.path.expanduser(source)
    if os.path.exists(path):
        return Path(path)
    names = ["demo", "general", *BENCHMARKS]
    if close := difflib.get_close_matches(source.lower(), names, n=1):
        fix = f"did you mean {close[0]}?"
    elif Path(source).suffix:
        fix = "check the path."
    else:
        fix = f"give a path, hf:NAME or one of {', '.join(names)}."
    raise KappaLensError(f"No file, folder or benchmark is named {source!r}; {fix}")


def _accept_questions(questions: Sequence[Any], overrides: Overrides) -> Sequence[Question]:
    """Check ready-made questions, and number them unless their ids are unique."""
    if replace(overrides, skip_invalid=False, allow_unanswered=False, pin=()) != Overrides():
        raise KappaLensError("These questions are ready as they are; drop the reading options.")
    if not questions or not all(isinstance(question, Question) for question in questions):
        raise KappaLensError("Give one or more Questions, and nothing else in the same list.")
    check_limit("A question", max(len(q.options) for q in questions), MAX_OPTIONS, "options")
    ids = {question.id for question in questions}
    if None not in ids and len(ids) == len(questions):
        return questions
    return [replace(question, id=f"q{n}") for n, question in enumerate(questions, 1)]
