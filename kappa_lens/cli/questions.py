"""`kappa-lens questions`, and the reading flags that every command shares."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from json import dumps
from string import ascii_uppercase
from typing import Annotated

from cyclopts import Parameter

from kappa_lens.errors import KappaLensError
from kappa_lens.questions.checks import question_warnings
from kappa_lens.questions.load import load_with_layout, warn_about
from kappa_lens.questions.question import QuestionSet
from kappa_lens.questions.table import AnswersAre, Overrides


@Parameter(name="*", group="Reading questions", negative=())
@dataclass(frozen=True, kw_only=True)
class ReadingFlags:
    skip_invalid: bool = False
    """Leave out bad rows and report each, instead of stopping."""
    allow_unanswered: bool = False
    """Keep questions that have no answer. --label-free implies it."""
    column: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """ROLE=NAME, once for each role to set: question, context, options, wrong, answer, id, group,
    split, category or references. Put commas between several names; no name turns a role off."""
    answers_are: AnswersAre | None = None
    """How the answer column names an option."""
    table: str | None = None
    """The one sheet, JSON key, file or split to read."""
    header_row: int | None = None
    """The header's row, counted from 1, or 0 where there is none."""
    delimiter: str | None = None
    """The character between the cells of a CSV file."""
    option_separator: str | None = None
    """The text between options that share a cell."""
    encoding: str | None = None
    """The encoding of a text file."""

    def load(self, source: str, *, limit: int | None = None, seed: int = 0) -> QuestionSet:
        found, _ = load_with_layout(source, self._overrides(), limit, seed)
        warn_about(found)
        return found

    def _overrides(self) -> Overrides:
        flags = asdict(self)
        columns: dict[str, str] = {}
        for entry in flags.pop("column"):
            role, equals, name = entry.partition("=")
            if not equals or role in columns:
                raise KappaLensError(f"Cannot use --column {entry}; give ROLE=NAME, once a role.")
            columns[role] = name
        for flag in ("delimiter", "option_separator"):  # Shells make these two hard to type.
            flags[flag] = {r"\t": "\t", r"\n": "\n"}.get(flags[flag], flags[flag])
        return Overrides(columns=columns, **flags)


def questions(
    source: str,
    /,
    *,
    json: Annotated[bool, Parameter(negative=())] = False,
    limit: int | None = None,
    seed: int = 0,
    reading: ReadingFlags = ReadingFlags(),
) -> None:
    """Show how a question set is understood, without loading a model.

    Args:
        source: A file, a folder, a benchmark's name, hf:NAME[:CONFIG] or demo.
        json: Print each question's text, options and answer (counted from 0) as JSON.
        limit: Keep this many questions, sampled in proportion to the splits.
        seed: Seeds the sample.
    """
    found, layout = load_with_layout(source, reading._overrides(), limit, seed)
    warnings = [f"warning: {line}" for line in (*found.warnings, *question_warnings(found))]
    if json:
        rows = ({"text": q.text, "options": q.options, "answer": q.answer} for q in found)
        print("[" + ",\n ".join(map(dumps, rows)) + "]")
        sys.stderr.writelines(printable(line) + "\n" for line in warnings)
    else:
        print(printable("\n".join([_summary(found, layout), "", *warnings]).rstrip()))


def _summary(found: QuestionSet, layout: Sequence[str]) -> str:
    from kappa_lens.prompts import PromptFormat

    first = found[0]
    answers = sorted(ascii_uppercase[q.answer] for q in found if q.answer is not None)
    groups = len({q.group for q in found} - {None})
    categories = len({q.category for q in found} - {None})
    facts = {
        "Columns": "\n".join(layout),
        "Splits": _tally(q.split for q in found if q.split),
        "Groups": f"{groups:,}" if groups else "",
        "Categories": f"{categories:,}" if categories else "",
        "Options": _tally(f"{n} options" for n in sorted(len(q.options) for q in found)),
        "Answers": _tally(answers),
        "Sample prompt": PromptFormat().render(first.text, first.options),
    }
    if first.answer is not None:
        facts["Its answer"] = f"{ascii_uppercase[first.answer]}: {first.options[first.answer]}"
    lines = [f"{found.name}: {len(found):,} question{'s' * (len(found) > 1)}", ""]
    lines += [f"{k:15}" + v.replace("\n", "\n" + " " * 15) for k, v in facts.items() if v]
    return "\n".join(lines)


def _tally(values: Iterable[str]) -> str:
    counts = Counter(values)
    return ", ".join(f"{value}: {n:,} ({n / counts.total():.0%})" for value, n in counts.items())


def printable(text: str) -> str:
    """Text that can neither drive the terminal nor fail in its encoding."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
