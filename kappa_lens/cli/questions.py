"""The `kappa-lens questions` command, which shows how a question set is read."""

from collections import Counter
from collections.abc import Iterable, Sequence
from json import dumps
from string import ascii_uppercase
from typing import Annotated

from cyclopts import Parameter

from kappa_lens.cli.flags import ReadingFlags
from kappa_lens.data.checks import question_warnings
from kappa_lens.data.loaders.load import load_with_layout
from kappa_lens.data.prompts import PromptFormat
from kappa_lens.data.questions import Question, QuestionSet
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import printable, say


def questions(
    source: Annotated[str, Parameter(name="--data")],
    *,
    json: Annotated[bool, Parameter(negative=())] = False,
    limit: int | None = None,
    seed: int = 0,
    reading: ReadingFlags = ReadingFlags(),
) -> None:
    """Show how a question set is understood, without loading a model.

    Args:
        source: A file, a folder, a benchmark's name, hf:NAME[:CONFIG], demo or general.
        json: Print each question's text, options and answer (counted from 0) as JSON.
        limit: Keep this many questions, sampled in proportion to the splits.
        seed: Seeds the sample.
    """
    found, layout = load_with_layout(source, reading.overrides(), limit, seed)
    warnings = [f"warning: {line}" for line in (*found.warnings, *question_warnings(found))]
    if json:
        rows = ({"text": q.text, "options": q.options, "answer": q.answer} for q in found)
        print("[" + ",\n ".join(map(dumps, rows)) + "]")
        for line in warnings:
            say(line)
    else:
        text = "\n".join([_summary(found, layout, seed), "", *warnings])
        print(printable(text.rstrip()))


def _summary(found: QuestionSet, layout: Sequence[str], seed: int) -> str:
    """Describe the questions in a table of facts, with a sample prompt."""
    first = found[0]
    answers = sorted(ascii_uppercase[q.answer] for q in found if q.answer is not None)
    groups = len({q.group for q in found} - {None})
    categories = sorted({q.category for q in found if q.category})
    facts = {
        "Columns": "\n".join(layout),
        "Splits": _describe_counts(q.split for q in found if q.split),
        "A study": _describe_study(found, seed),
        "Groups": f"{groups:,}" if groups else "",
        "Categories": ", ".join(categories) if len(categories) <= 12 else f"{len(categories):,}",
        "Options": _describe_counts(f"{n} options" for n in sorted(len(q.options) for q in found)),
        "Answers": _describe_counts(answers),
        "Sample prompt": PromptFormat().render(first.text, first.options),
    }
    if first.answer is not None:
        facts["Its answer"] = f"{ascii_uppercase[first.answer]}: {first.options[first.answer]}"
    noun = "question" if len(found) == 1 else "questions"
    lines = [f"{found.name}: {len(found):,} {noun}", ""]
    for label, fact in facts.items():
        if fact:
            lines.append(label.ljust(15) + fact.replace("\n", "\n" + " " * 15))
    return "\n".join(lines)


def _describe_counts(values: Iterable[str]) -> str:
    counts = Counter(values)
    return ", ".join(f"{value}: {n:,} ({n / counts.total():.0%})" for value, n in counts.items())


def _describe_study(questions: Sequence[Question], seed: int) -> str:
    # Imported here, since SciPy would slow every command's start.
    from kappa_lens.data.splits import assign_splits, describe_plan, without_leaks

    try:
        kept, leaks = without_leaks(assign_splits(questions, seed))
    except KappaLensError as error:  # the questions were read, which is what is to be shown
        return f"cannot start. {error}"
    return ". ".join([describe_plan(kept), *leaks])
