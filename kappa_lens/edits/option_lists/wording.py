"""Tell from the words around a list whether it is a question, of which kind, and still open.

The rules rest on punctuation and on the list's own labels and options where they can, so that they
hold in any language. Each function that returns a text gives the reason to stand back, or None.
"""

import re
from collections.abc import Sequence

from kappa_lens.edits.option_lists.lists import UNSPACED

NEGATED, NUMERIC, CANNOT_TELL = "negated", "numeric", "cannot tell"

NO_LIST = "There is no list of labelled options in the last turn."
NOT_A_QUESTION = "Nothing shows that the list is a question's options."
SEVERAL_LISTS = "An earlier list has no answer yet, so either may be meant."
ASKS_ELSE = "Another question follows the options, which were read before it."
AMBIGUOUS_DIGITS = "A digit in the reply may be a number, and not a label."
NAMED = "The reply has already named an option."
REASONED = "The reply has reasoned, so the model may know more than it did at the options."
NO_REPLY = "The reply has not begun."

LONGEST_LEAD_IN = 200  # characters
_LEAD_IN_WORDS, _CLOSING_WORDS = 14, 60

_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|[^\W_{UNSPACED}]+")
_SENTENCE = re.compile(r"[^\n.!?。！？؟]+[.!?。！？؟]*")
_QUESTION_MARK = re.compile("[?？؟]")
_FIELD = re.compile(r"""^\W*\w+(?: \w+)?\W{0,2}[:：]""", re.MULTILINE)  # such as "Antwort:"
_CHOOSING = re.compile(r"\b(choices?|options?|choose|pick|select|which)\b", re.IGNORECASE)
_ANSWERING = re.compile(r"\b(answer\w*|correct|right|best|true|letter|label)\b|答案", re.IGNORECASE)
_ENGLISH_QUESTION = re.compile(r"\b(what|which|who|where|when|why|how|is|are|do|does|can)\b", re.I)
_COUNTING = re.compile(r"\b(how (many|much)|sum|total|count)\b", re.IGNORECASE)
_INFERRING = re.compile(r"\b(because|since|therefore|thus|hence)\b|, so\b|<think>\s*\w", re.I)
_WEIGHING = re.compile(r"\b(let['’]s|each|rule out|eliminate)\b", re.IGNORECASE)
_NEGATION = re.compile(
    r"n['’]t\b|\b(not|no|never|cannot|none|neither|except|least|false|untrue|incorrect|wrong"
    r"|unlikely|odd one|nicht|kein\w*|außer|falsch\w*|pas|sauf|fausse|faux|excepto|exceto|não"
    r"|non|fals[ao]|incorrect[ao]|niet|geen|nie|inte|ikke|değil\w*|bukan|tidak|không|не|кроме"
    r"|ليس|नहीं)(?!\w)|不(?![同断仅过])|错误|除了|ない|誤|않|아닌",
    re.IGNORECASE,
)
_REQUEST = re.compile(r"\W*(\w+: )?(which|select|choose|pick|identify)\b", re.IGNORECASE)
_ORDER_NOT_TO = re.compile(r"(^\W*|and |please )(do not|don['’]t|never|no)\b.*", re.IGNORECASE)
_ASKS_FOR_WRONG = re.compile(
    r"\b(choose|pick|select|give)\b.{0,20}\b(wrong|incorrect|false)"
    r"|\b(option|choice|answer)s? (that|which) (is|are|does|do)( not|n['’]t)",
    re.IGNORECASE,
)
_CANNOT_TELL = re.compile(
    r"\b(unknown|undetermined|unanswerable|(not enough|insufficient) info\w*|no way to (know|tell)"
    r"|(can ?not|can['’]t|impossible to) (be )?(tell|told|say|know\w*|determine\w*|answer\w*)"
    r"|(not|do not|don['’]t) (know\w*|stated|answerable|specified))\b",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\W*\d")


def reason_from_list(
    stem: str, closing: str, labels: Sequence[str], options: Sequence[str]
) -> str | None:
    """Give the reason why a list is no question's options, if there is one.

    `stem` is the text before the list, and `closing` the text between it and the reply.
    """
    if len(set(options)) == 1 or all(_QUESTION_MARK.search(option[-1]) for option in options):
        return NOT_A_QUESTION
    words = len(_WORD.findall(stem))
    if words < 2 and _QUESTION_MARK.search(closing):  # a chat's "user" is one
        return ASKS_ELSE
    if not words:
        return NOT_A_QUESTION
    for sentence in filter(_QUESTION_MARK.search, _SENTENCE.findall(closing)):
        is_next = _gives_a_label(closing[: closing.index(sentence)], labels)
        if is_next or not _only_asks_for_the_answer(sentence, stem, labels):
            return ASKS_ELSE
    if labels[0].isdigit() and not _wants_a_label(f"{stem}\n{closing}", options):
        return AMBIGUOUS_DIGITS
    return None


def _only_asks_for_the_answer(question: str, stem: str, labels: Sequence[str]) -> bool:
    if _ANSWERING.search(question) or len(_mentioned(labels, question)) > 1:
        return True
    is_bare = len(_WORD.findall(question)) <= 3 or re.search("choose|pick|choice", question)
    return bool(_QUESTION_MARK.search(stem) and (is_bare or not _ENGLISH_QUESTION.search(question)))


def _wants_a_label(request: str, options: Sequence[str]) -> bool:
    """Tell whether a digit that follows a numbered list will be one of its labels."""
    if _COUNTING.search(request) or all(map(_NUMBER.match, options)):
        return bool(re.search(r"\b(choices?|options?|label)\b", request, re.IGNORECASE))
    return bool(_QUESTION_MARK.search(request) or _CHOOSING.search(request))


def is_asked(stem: str, closing: str, labels: Sequence[str]) -> bool:
    """Tell whether the text around a list shows that one item is to be chosen."""
    request = f"{stem}\n{closing}"
    if _QUESTION_MARK.search(request) or "__" in stem or len(_mentioned(labels, closing)) > 1:
        return True
    return bool(_CHOOSING.search(request)) or opens_an_answer(closing, stem)


def opens_an_answer(text: str, stem: str) -> bool:
    """Tell whether the text has a field for the answer, such as "Antwort:".

    After a heading such as "Pack these:", only an English one counts.
    """
    is_heading = stem.rstrip().endswith((":", "："))
    return bool(_ANSWERING.search(text) or (_FIELD.search(text) and not is_heading))


def kinds_of(stem: str, closing: str, options: Sequence[str]) -> frozenset[str]:
    """Name the kinds that this question belongs to, which validation weighs separately."""
    is_negated = _is_negated(stem, closing)
    found = {NEGATED: is_negated, NUMERIC: all(map(_NUMBER.match, options))}
    found[CANNOT_TELL] = any(map(says_cannot_tell, options))
    return frozenset(kind for kind, holds in found.items() if holds)


def _is_negated(stem: str, closing: str) -> bool:
    """Tell whether the sentences that ask hold a negation. Those of a passage do not count."""
    if _ASKS_FOR_WRONG.search(f"{stem}\n{closing}"):
        return True
    paragraph = stem.strip().rpartition("\n\n")[2]
    sentences = [text for text in _SENTENCE.findall(stem) if not _FIELD.fullmatch(text.strip())]
    questions = [n for n, text in enumerate(sentences) if _QUESTION_MARK.search(text)]
    asking = sentences[questions[-1] :] if questions else sentences[-1:]
    asking += filter(_REQUEST.match, _SENTENCE.findall(paragraph))
    asking += filter(_QUESTION_MARK.search, _SENTENCE.findall(closing))
    return any(
        _NEGATION.search(text if _QUESTION_MARK.search(text) else _ORDER_NOT_TO.sub("", text))
        for text in asking
    )


def says_cannot_tell(option: str) -> bool:
    return len(option) < 60 and bool(_CANNOT_TELL.search(option))


def is_answered(after: str, labels: Sequence[str], options: Sequence[str]) -> bool:
    """Tell whether an example's answer stands in the text `after` its list."""
    without_next_question = after.strip().rpartition("\n")[0] or after
    lines = without_next_question.splitlines()
    is_labelled = any(len(_mentioned(labels, line)) == 1 for line in lines)
    return is_labelled or _names_an_option(without_next_question, options)


def reason_from_reply(reply: str, labels: Sequence[str], options: Sequence[str]) -> str | None:
    """Give the reason why a label cannot come next in the reply, if there is one.

    There is none while the reply is at most a lead-in, such as "The correct answer is (" or "A:".
    """
    reply = re.sub(r"^\s*A:", "", reply)
    if _mentioned(labels, reply, words_too=True) or _names_an_option(reply, options):
        return NAMED
    finished = [text for text in _SENTENCE.findall(reply) if text[-1] in ".!。！"]
    if any(len(_WORD.findall(text)) > 2 for text in finished) or _INFERRING.search(reply):
        return REASONED
    if _NEGATION.search(reply) or _WEIGHING.search(reply):  # the next label may be a wrong one
        return REASONED
    is_long = len(reply) > LONGEST_LEAD_IN or len(_WORD.findall(reply)) > _LEAD_IN_WORDS
    return REASONED if is_long else None


def reason_from_closing(closing: str, labels: Sequence[str], options: Sequence[str]) -> str | None:
    """Give the reason to take the lines after a list for the reply, in a text without turns."""
    if _gives_a_label(closing, labels) or _names_an_option(closing, options):
        return NAMED
    lines = [line for line in closing.splitlines() if _WORD.search(line)]
    has_filled_field = any(
        (field := _FIELD.match(line))
        and len(_WORD.findall(line[field.end() :])) > 3
        and not _QUESTION_MARK.search(line)
        and len(_mentioned(labels, line)) < 2
        for line in lines
    )
    is_long = len(lines) > 3 or len(_WORD.findall(closing)) > _CLOSING_WORDS
    thinks = re.search(r"let['’]s think", closing, re.IGNORECASE) or _INFERRING.search(closing)
    return REASONED if has_filled_field or is_long or thinks else None


def _gives_a_label(text: str, labels: Sequence[str]) -> bool:
    """Tell whether a line gives an answer, as "Answer: B" does and "One of: A, B" does not."""
    either = "|".join(map(re.escape, labels))
    given = re.compile(rf"""(?:^|[:：]|\bis)[ *(\[]*({either})(?![\w'"]| [a-z]|:$)""")
    return any(
        given.search(line) and len(_mentioned(labels, line)) == 1 for line in text.splitlines()
    )


def _mentioned(labels: Sequence[str], text: str, words_too: bool = False) -> set[str]:
    """Find the labels that stand alone in the text. In "A dog" and "I think" they are words."""
    letter = rf"[^\W{UNSPACED}]"
    not_a_word = "" if words_too else r"(?![AaI] (?!or\b|and\b)[a-z])"
    either = "|".join(map(re.escape, labels))
    return set(re.findall(rf"(?<!{letter}){not_a_word}({either})(?!{letter})", text))


def _names_an_option(text: str, options: Sequence[str]) -> bool:
    """Tell whether the text holds an option's whole text, or its longest word."""
    text = text.casefold()
    for option in map(str.casefold, options):
        # The plain search comes first, since each option's pattern is slow to compile.
        whole = rf"(?<![^\W{UNSPACED}]){re.escape(option)}(?![^\W{UNSPACED}])"
        if option in text and re.search(whole, text):
            return True
        word = max(_WORD.findall(option), key=len, default="")
        is_telling = len(word) > 4 and not (_ANSWERING.match(word) or _CHOOSING.match(word))
        if is_telling and word in text and re.search(rf"\b{word}", text):
            return True
    return False
