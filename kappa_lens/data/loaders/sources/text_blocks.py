"""Read questions that are typed as blocks: the question, its labelled options, and "Answer: B"."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from kappa_lens.data.loaders.table import BadRowError, Overrides, Record, Row, Table
from kappa_lens.data.loaders.text.cells import is_boolean, most, short_repr
from kappa_lens.data.loaders.text.embedded_options import split_options, without_options
from kappa_lens.data.loaders.text.labels import LABEL_PREFIX
from kappa_lens.utils.errors import KappaLensError

_ANSWER = re.compile(
    r"(?i)(?:the )?(?:(?:correct |right )?(?:answer|ans\.?)(?: key)?|correct(?: option| choice)?"
    r"|【?答案】?)"
    # Without a colon, only a lone label follows, so "The answer is not known" is no answer.
    r"(?: ?[:=：]|(?: is:?| ?[-–.]|(?<=】))(?= ?\W?\w\W*$)) *+(.+)"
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
_FIX = 'write each as the question, options labelled A, B, ... and a line "Answer: B"'


@dataclass
class _Block:
    """One question's lines. `lines` has its text and its options."""

    start: int
    follows_gap: bool
    lines: list[str]
    has_options: bool = False
    answer: str = ""
    explanation: str = ""

    @property
    def text(self) -> str:
        return "\n".join(self.lines).strip()

    @property
    def is_numbered(self) -> bool:
        return _NUMBER.match(self.text) is not None

    @property
    def paragraphs(self) -> list[str]:
        """The paragraphs before the options."""
        return without_options(self.text).split("\n\n")

    def try_add(self, line: str, follows_gap: bool) -> bool:
        """Add a line and return True, unless the line starts the next block."""
        stripped = line.strip()
        answer = _ANSWER.fullmatch(stripped)
        if answer and not self.answer:
            self.answer = answer[1].strip("* ")
            return True
        is_field = _EXPLANATION.match(stripped) or (_FIELD.match(stripped) and not follows_gap)
        if is_field and (self.answer or self.has_options):
            self.explanation = f"{self.explanation} {stripped}".strip()
            return True
        is_set_apart = follows_gap or _NUMBER.match(stripped)
        if self.answer or (self.has_options and is_set_apart and not _is_option(stripped)):
            return False
        self.lines += ["", line] if follows_gap else [line]
        self.has_options |= _SECOND_OPTION.match(stripped) is not None
        return True

    def keep_only(self, rest: str) -> None:
        """Drop the text that comes before `rest`."""
        rest = rest.lstrip("\n")
        self.start += self.text.removesuffix(rest).count("\n")
        self.lines = [rest]


def are_text_blocks(rows: list[list[str]]) -> bool:
    """Return whether lines that were split as CSV are no table, but options and answers."""
    widths = Counter(map(len, rows))
    if any(width > 1 and count >= 0.9 * len(rows) for width, count in widths.items()):
        return False
    lines = [_strip_markup(row[0]).strip() for row in rows]
    letters = [_option_letter(line.lstrip("*")) for line in lines]
    return ("A", "B") in pairwise(letters) or any(map(_ANSWER.fullmatch, lines))


def read_text_blocks(lines: list[str], name: str, overrides: Overrides) -> Table:
    """Make a table with a row for each block, numbered by the block's first line."""
    blocks = _split_blocks(lines)
    warnings = _drop_remarks(blocks, name)
    warnings += _drop_title(blocks, name)
    warnings += _drop_footer(blocks, name)
    answers = [block.answer for block in blocks if block.answer]
    if not answers and not overrides.allow_unanswered:
        raise KappaLensError(
            f"{name} holds blocks of questions, but no answer under them; {_FIX}, or give "
            "--allow-unanswered."
        )
    lists_options = any(split_options(block.text) for block in blocks)
    if not (lists_options or overrides.options or most(map(is_boolean, answers))):
        raise KappaLensError(f"{name} holds blocks of questions, but no labelled options; {_FIX}.")
    warnings += _doubtful_passages(blocks, name)
    rows = [Row(block.start, _to_record(block)) for block in blocks]
    return Table(name, rows, warnings=warnings)


def _split_blocks(lines: list[str]) -> list[_Block]:
    blocks: list[_Block] = []
    follows_gap = True
    for number, raw_line in enumerate(lines, 1):
        line = _strip_markup(raw_line.rstrip())
        if _GAP.fullmatch(line):
            follows_gap = True
            continue
        if not (blocks and blocks[-1].try_add(line, follows_gap)):
            blocks.append(_Block(number, follows_gap, [line]))
        follows_gap = False
    return blocks


def _drop_remarks(blocks: list[_Block], name: str) -> list[str]:
    """Remove the text under an answer from the start of the next block, and warn of each."""
    warnings = []
    are_numbered = any(block.is_numbered for block in blocks)
    always_remarks = _every_answer_has_a_remark(blocks)
    for previous, block in pairwise(blocks):
        # After a gap, a paragraph is more often the next question's passage.
        may_be_passage = block.follows_gap and not always_remarks
        if not previous.answer or may_be_passage or block.is_numbered:
            continue
        # The lines belong to the answer only if the next question visibly starts later.
        end = re.search("\n\n", block.text)
        if not end and are_numbered:
            end = _NEXT_NUMBER.search(block.text)
        if not end:
            continue
        remark, rest = block.text[: end.start()], block.text[end.end() :]
        if not split_options(remark) and _has_question(rest):
            warnings.append(_left_out("remark", name, block, remark))
            block.keep_only(rest)
    return warnings


def _every_answer_has_a_remark(blocks: list[_Block]) -> bool:
    """Return whether a paragraph follows each answer, while none precedes the first question."""
    if len(blocks) < 3 or not _is_footer(blocks[-1]):
        return False
    first, *later, _ = blocks
    return len(first.paragraphs) == 1 and all(len(block.paragraphs) > 1 for block in later)


def _drop_title(blocks: list[_Block], name: str) -> list[str]:
    first = blocks[0]
    title, _, rest = first.text.partition("\n")
    is_heading = not _NUMBER.match(title) and title[-1:] not in ".?:_。？"
    is_set_apart = rest.startswith("\n") or (_NUMBER.match(rest) and blocks[-1].is_numbered)
    if not (is_heading and is_set_apart and _has_question(rest)):
        return []
    warning = _left_out("title", name, first, title)
    first.keep_only(rest)
    return [warning]


def _drop_footer(blocks: list[_Block], name: str) -> list[str]:
    if len(blocks) < 2 or not _is_footer(blocks[-1]):
        return []
    footer = blocks.pop()
    return [_left_out("footer", name, footer, footer.text)]


def _is_footer(block: _Block) -> bool:
    return not (block.answer or "?" in block.text or block.is_numbered or split_options(block.text))


def _left_out(what: str, name: str, block: _Block, text: str) -> str:
    return f"Left out as a {what}: {name}, row {block.start} ({short_repr(text)})."


def _doubtful_passages(blocks: list[_Block], name: str) -> list[str]:
    """Warn of a passage that may belong to later questions too, or to the explanation before it."""
    warnings = []
    follows_explanation = False
    for block in blocks:
        where = f"{name}, row {block.start}"
        if not block.is_numbered:
            if any(map(_NUMBER.match, block.text.split("\n\n")[1:])):
                warnings.append(f"{where}: the text before the number joins that question only.")
            elif follows_explanation and len(block.paragraphs) > len(blocks[0].paragraphs):
                warnings.append(
                    f"{where} was read as the next question's passage; if it continues the "
                    "explanation, remove the empty line before it."
                )
        follows_explanation = bool(block.explanation)
    return warnings


def _to_record(block: _Block) -> Record | BadRowError:
    number = _NUMBER.match(block.text)
    text = block.text[number.end() :] if number else block.text
    if _lists_options_twice(text):
        return BadRowError('it runs into the next question, for lack of a line "Answer: B"')
    record = {"question": text, "answer": block.answer}
    if block.explanation:
        record["explanation"] = block.explanation
    return record


def _lists_options_twice(text: str) -> bool:
    question = without_options(text)
    found = split_options(question) if question != text else None
    if not found:
        return False
    _, earlier_options = found
    # Numbered statements have other labels than the options, and a mere mention ends in its line.
    earlier_labels = set(_FIRST_LABELS.findall(question))
    later_labels = set(_FIRST_LABELS.findall(text[len(question) :]))
    return len(earlier_labels & later_labels) > 1 and "\n" in earlier_options.texts[-1]


def _has_question(text: str) -> bool:
    return bool(without_options(text).strip())


def _strip_markup(line: str) -> str:
    return _MARKUP.sub(lambda match: match[1] or "", line, count=1)


def _is_option(line: str) -> bool:
    return LABEL_PREFIX.match(line) is not None and not _NUMBER.match(line)


def _option_letter(line: str) -> str:
    """Return the capital of the label that starts a line, or "" if it is no option."""
    return line.lstrip("([")[:1].upper() if _is_option(line) else ""
