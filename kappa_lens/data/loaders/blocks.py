"""Questions typed as blocks of text: the question, its labelled options, and "Answer: B"."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from kappa_lens.data.loaders.cells import is_verdict
from kappa_lens.data.loaders.labels import LABEL_PREFIX, options_in_text
from kappa_lens.data.loaders.table import BadRowError, Overrides, Row, Table, most, shown
from kappa_lens.utils.errors import KappaLensError

_ANSWER = re.compile(
    r"(?i)(?:the )?(?:(?:correct |right )?(?:answer|ans)(?: key)?|correct(?: option| choice)?)"
    r"(?: ?[:=：]| is:?(?= \W?\w\W*$)) *+(.+)"
)
_EXPLANATION = re.compile(r"(?i)(?:explanation|rationale|reason|solution|feedback|source) ?:")
_FIELD = re.compile(r"(?i)(?:notes?|hint|reference|points?|marks?|difficulty|category|topic) ?:")
_NUMBER = re.compile(r"(?im)(?:(?:q|question) ?\d* ?(?:[.):]|$)|\d+[.)](?!\d))\s*+")
_NEXT_NUMBER = re.compile(r"\n(?=(?i:q|question)? ?\d+[.):]\s)")
# Markdown's heading marks, bold type around a line's first words, and bullets before labels.
_MARKUP = re.compile(r"^#+ +(?=(?i:q|question)? ?\d)|^\*\*(.+?)\*\*|^[-*] +(?=\(?[A-Za-z][.)] )")
_FIRST_LABELS = re.compile(r"(?<!\S)\(?[ABab12][.):](?=\s)")
_GAP = re.compile(r"\s*+(?:[-=_*]{3,})?")
# Not "B:", which more often starts a line of dialogue.
_SECOND_OPTION = re.compile(r"\(?[Bb][.)]")
_LAYOUT = 'write each as the question, options labelled A, B, ... and a line "Answer: B"'


@dataclass
class _Block:
    start: int
    follows_gap: bool
    lines: list[str]
    has_options: bool = False
    answer: str = ""
    explanation: str = ""

    def took(self, line: str, follows_gap: bool) -> bool:
        """Add a line, unless it starts the next block."""
        bare = line.strip()
        is_asked = bool(self.answer) or self.has_options
        is_set_apart = follows_gap or _NUMBER.match(bare)
        is_field = _EXPLANATION.match(bare) or (_FIELD.match(bare) and not follows_gap)
        if not self.answer and (answer := _ANSWER.fullmatch(bare)):
            self.answer = answer[1].strip("* ")
        elif is_asked and is_field:
            self.explanation = f"{self.explanation} {bare}".strip()
        elif self.answer or (self.has_options and is_set_apart and not _is_option(bare)):
            return False
        else:
            self.lines += ["", line] if follows_gap else [line]
            self.has_options |= _SECOND_OPTION.match(bare) is not None
        return True

    @property
    def text(self) -> str:
        return "\n".join(self.lines).strip()


def are_blocks(rows: list[list[str]]) -> bool:
    """Whether lines that were split as CSV are no table, but options and answers in rows."""
    widths = Counter(map(len, rows))
    if any(width > 1 and count >= 0.9 * len(rows) for width, count in widths.items()):
        return False
    starts = [_plain(row[0]).strip() for row in rows]
    letters = [start.lstrip("*([")[:1].upper() * _is_option(start.lstrip("*")) for start in starts]
    return ("A", "B") in pairwise(letters) or any(map(_ANSWER.fullmatch, starts))


def block_table(lines: list[str], name: str, overrides: Overrides) -> Table:
    blocks = _blocks(lines)
    notes = _without_extras(blocks, name)
    answers = [block.answer for block in blocks if block.answer]
    if not answers and not overrides.allow_unanswered:
        raise KappaLensError(
            f"{name} holds blocks of questions, but no answer under them; {_LAYOUT}, or give "
            "--allow-unanswered."
        )
    lists_options = any(options_in_text(block.text) for block in blocks)
    if not (lists_options or overrides.options or most(map(is_verdict, answers))):
        raise KappaLensError(
            f"{name} holds blocks of questions, but no labelled options; {_LAYOUT}."
        )
    notes += [
        f"{name}, row {block.start}: the text before the number joins that question only."
        for block in blocks
        if not _NUMBER.match(block.text) and any(map(_NUMBER.match, block.text.split("\n\n")[1:]))
    ]
    return Table(name, [Row(block.start, _record(block)) for block in blocks], notes=notes)


def _blocks(lines: list[str]) -> list[_Block]:
    blocks: list[_Block] = []
    follows_gap = True
    for number, raw in enumerate(lines, 1):
        line = _plain(raw.rstrip())
        if _GAP.fullmatch(line):
            follows_gap = True
            continue
        if not (blocks and blocks[-1].took(line, follows_gap)):
            blocks.append(_Block(number, follows_gap, [line]))
        follows_gap = False
    return blocks


def _without_extras(blocks: list[_Block], name: str) -> list[str]:
    """Remove a title, a footer and remarks under answers, and return a note on each."""
    notes = []
    are_numbered = any(_NUMBER.match(block.text) for block in blocks)
    for before, block in pairwise(blocks):
        if not before.answer or block.follows_gap or _NUMBER.match(block.text):
            continue
        # Lines right under an answer belong to it, if the next question visibly starts later.
        end = re.search("\n\n", block.text) or (are_numbered and _NEXT_NUMBER.search(block.text))
        remark, rest = (block.text[: end.start()], block.text[end.end() :]) if end else ("", "")
        if not options_in_text(remark) and _has_question(rest):
            notes.append(f"Left out as a remark: {name}, row {block.start} ({shown(remark)}).")
            block.start += block.text.removesuffix(rest).count("\n")
            block.lines = [rest]
    title, _, rest = blocks[0].text.partition("\n")
    is_heading = not _NUMBER.match(title) and title[-1:] not in ".?:_。？"
    is_set_apart = rest.startswith("\n") or (_NUMBER.match(rest) and _NUMBER.match(blocks[-1].text))
    if is_heading and is_set_apart and _has_question(rest):
        notes.append(f"Left out as a title: {name}, row {blocks[0].start} ({shown(title)}).")
        blocks[0].start += 2 if rest.startswith("\n") else 1
        blocks[0].lines = [rest]
    last = blocks[-1]
    is_question = last.answer or "?" in last.text or _NUMBER.match(last.text)
    if len(blocks) > 1 and not (is_question or options_in_text(last.text)):
        notes.append(f"Left out as a footer: {name}, row {last.start} ({shown(last.text)}).")
        blocks.pop()
    return notes


def _record(block: _Block) -> dict[str, str] | BadRowError:
    number = _NUMBER.match(block.text)
    text = block.text[number.end() :] if number else block.text
    if _lists_options_twice(text):
        return BadRowError('it runs into the next question, for lack of a line "Answer: B"')
    record = {"question": text, "answer": block.answer}
    return record | {"explanation": block.explanation} if block.explanation else record


def _lists_options_twice(text: str) -> bool:
    question, _ = options_in_text(text) or ("", None)
    _, earlier = options_in_text(question) or ("", None)
    # Numbered statements have other labels than the options, and a mere mention ends in its line.
    repeated = {*_FIRST_LABELS.findall(question)} & {*_FIRST_LABELS.findall(text[len(question) :])}
    return earlier is not None and len(repeated) > 1 and "\n" in earlier.texts[-1]


def _has_question(text: str) -> bool:
    question, _ = options_in_text(text) or (text, None)
    return bool(question.strip())


def _plain(line: str) -> str:
    return _MARKUP.sub(lambda match: match[1] or "", line, count=1)


def _is_option(line: str) -> bool:
    return LABEL_PREFIX.match(line) is not None and not _NUMBER.match(line)
