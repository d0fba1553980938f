"""Find the flaws of a question set that change how its results should be read."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from kappa_lens.data.questions import Question, content_key, normalise_text

_QUANTIFIER = r"(?:all|none|both|neither|either|any|each|one|two|three|some|more than one)"
_OPTION_NOUN = r"(?:options?|answers?|choices?|alternatives?|responses?)"
_LABEL = r"(?:\([A-Ha-h]\)|[A-Ha-h]\)?)"
_JOIN = r"(?: ?[,&+] ?(?:(?i:and|or) )?| (?i:and|or|nor|but not) )"
_VERDICT = r"(?: (?:only|above|both|(?:are|is) (?:both |all )?(?:correct|true|right|false|wrong)))?"
# "None of the above" and "all of the above" in Spanish, Portuguese, French, Italian, German,
# Dutch, Polish, Turkish, Indonesian, Vietnamese, Russian, Arabic, Hindi, Chinese, Japanese, Korean.
_TRANSLATIONS = [
    r"^(?:ningun[oa]|nenhuma?|tod[oa]s?|ambas) (?:\w+ ){0,3}(?:anterior(?:es)?|acima)\b",
    r"^(?:aucune?|toute?s?|tous) (?:\w+ ){0,3}(?:ci-dessus|précèd\w+|précédente?s|ces \w+$)",
    r"^(?:nessun[oa]|tutt[ei]) (?:\w+ ){0,2}precedenti\b",
    r"^(?:keine[rs]?|nichts|alles?) (?:\w+ ){0,2}(?:genannten?|obigen?|davon|antworten)\b",
    r"^(?:geen|alle?s?) (?:\w+ ){0,2}bovenstaande\b",
    r"^(?:żadn[ae]|wszystkie) (?:\w+ )?powyższ",
    r"^(?:yukarıdakilerin )?(?:hiçbiri|hepsi)$",
    r"^(?:semua|tidak ada) (?:\w+ ){0,2}(?:di atas|benar|salah)$",
    r"^tất cả (?:\w+ ){0,4}(?:trên|đều đúng|đều sai)\b",
    r"^(?:вс[её]|ничего|ни од\w+) (?:из )?(?:выше)?(?:перечисленн|указанн)\w+(?: \w+)?$",
    r"^(?:كل|جميع|لا شيء) م?ما (?:سبق|ذكر)",
    r"^(?:उपरोक्त|उपर्युक्त|इनमें) (?:में )?(?:से )?(?:सभी|कोई नहीं)",
    r"^(?:以上|上述)(?:\w{0,4}[都均皆]|全)",
    r"^(?:上記|以上)の?(?:すべて|全て|いずれ|どれ)",
    r"^(?:위의?|이상) (?:\w+ ){0,2}(?:모두|없음)",
]
_REFERENCE = re.compile(
    "|".join(
        [
            # "All of the above", but not "all above sea level".
            rf"(?i:\b{_QUANTIFIER} (?:of )?the (?:above|preceding|foregoing)\b(?![- ]ground))",
            rf"(?i:\b{_QUANTIFIER} (?:of )?(?:the )?(?:above|below)$)",
            rf"(?i:^{_QUANTIFIER} of (?:these|those|them|the others?|the following)\b)",
            rf"(?i:^(?:{_QUANTIFIER}|no) (?:of )?(?:the |these )?(?:\w+ )?{_OPTION_NOUN}"
            r"(?: (?:are|is|listed|given|above|below)\b|$))",
            r"(?i:^(?:both|neither|either|all these|all three|all four)$)",
            r"(?i:^(?:all|none|both|neither) (?:are|is) (?:correct|true|right|false|wrong)$)",
            # The whole option must be labels, which leaves "vitamin A and B12" alone.
            rf"^(?i:(?:both|either|neither|only|all of) )?(?i:{_OPTION_NOUN} )?"
            rf"{_LABEL}(?:{_JOIN}{_LABEL}){{1,7}}(?i:{_VERDICT})$",
            rf"^(?i:(?:both |either |neither |only )?{_OPTION_NOUN}) \d(?:{_JOIN}\d){{1,7}}\b",
            rf"^(?i:both|either|neither) \(?\d\)?(?:{_JOIN}\(?\d\)?){{1,7}}(?i:{_VERDICT})$",
            *(f"(?i:{phrase})" for phrase in _TRANSLATIONS),
        ]
    )
)


def has_dependent_option(question: Question) -> bool:
    """Return whether any option would lose its meaning in another order."""
    # Anywhere but last, "None" is an answer like any other.
    is_summary = normalise_text(question.options[-1]) in ("all", "none")
    return is_summary or any(map(_refers_to_other_options, question.options))


def _refers_to_other_options(option: str) -> bool:
    """Return whether an option, such as "all of the above" or "A and C", depends on the others."""
    text = " ".join(option.split()).rstrip(".!。")
    is_formula = re.fullmatch(r"[a-h]( ?\+ ?[a-h])+", text) is not None
    return not is_formula and _REFERENCE.search(text) is not None


def content_warnings(questions: Sequence[Question]) -> list[str]:
    """Warn of each flaw that rotating the options does not cure."""
    answered = [q for q in questions if q.answer is not None]
    warnings = [*_duplicate_warnings(questions), *_length_bias_warnings(answered)]
    if repeats := [q for q in questions if len(set(q.options)) < len(q.options)]:
        warnings.append(f"The same option appears twice in {describe_questions(repeats)}.")
    return warnings


def question_warnings(questions: Sequence[Question]) -> list[str]:
    """Warn of every flaw, including those in the options' order."""
    answered = [q for q in questions if q.answer is not None]
    warnings = [*_position_bias_warnings(answered), *content_warnings(questions)]
    if dependent := [q for q in questions if has_dependent_option(q)]:
        warnings.append(
            'Options refer to other options, like "all of the above", in '
            f"{describe_questions(dependent)}."
        )
    return warnings


def _duplicate_warnings(questions: Sequence[Question]) -> list[str]:
    first_answers: dict[tuple[str, ...], str | None] = {}
    duplicates, conflicts = [], []
    for question in questions:
        key = content_key(question)
        answer = (
            None if question.answer is None else normalise_text(question.options[question.answer])
        )
        if key in first_answers:
            duplicates.append(question)
        if first_answers.setdefault(key, answer) != answer:
            conflicts.append(question)
    warnings = []
    if duplicates:
        warnings.append(f"An earlier question is duplicated by {describe_questions(duplicates)}.")
    if conflicts:
        warnings.append(
            f"Duplicates disagree on the right answer in {describe_questions(conflicts)}."
        )
    return warnings


def _position_bias_warnings(questions: Sequence[Question]) -> list[str]:
    places = Counter(q.answer for q in questions if q.answer is not None)
    if not _far_above_chance(max(places.values(), default=0), questions):
        return []
    place, count = places.most_common(1)[0]
    where = "first" if place == 0 else f"option {place + 1}"
    if count == len(questions):
        return [f"The right answer is always {where}."]
    return [f"The right answer is {where} in {count / len(questions):.0%} of questions."]


def _length_bias_warnings(questions: Sequence[Question]) -> list[str]:
    count = 0
    for question in questions:
        lengths = [len(option) for option in question.options]
        longest = max(lengths)
        if lengths.count(longest) == 1 and lengths.index(longest) == question.answer:
            count += 1
    if not _far_above_chance(count, questions):
        return []
    return [
        f"The longest option is right in {count / len(questions):.0%} of questions; "
        f"chance is {_chance(questions):.0%}."
    ]


def _far_above_chance(count: int, questions: Sequence[Question]) -> bool:
    """Return whether a count beats chance by ten points, and by three standard errors."""
    if not questions:
        return False
    chance = _chance(questions)
    standard_error = math.sqrt(chance * (1 - chance) / len(questions))
    return count / len(questions) - chance >= max(0.1, 3 * standard_error)


def _chance(questions: Sequence[Question]) -> float:
    return sum(1 / len(q.options) for q in questions) / len(questions)


def describe_questions(questions: Sequence[Question]) -> str:
    """Describe questions for a message, as in "3 questions (first: id q7)"."""
    first = questions[0]
    example = f"id {first.id}" if first.id is not None else repr(first.text[:40])
    if len(questions) == 1:
        return f"1 question ({example})"
    return f"{len(questions)} questions (first: {example})"
