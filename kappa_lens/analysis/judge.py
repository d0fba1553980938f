"""Judge a free answer against the references, without a model."""

import re
from collections import Counter
from decimal import Decimal

from kappa_lens.data.questions import Question

_NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?")


def reference_match(question: Question, text: str) -> bool:
    """Tell whether the text is closer (by F1) to a right answer than to any wrong one.

    Where the right answer is a number, the text's last number must equal it.
    """
    assert question.answer is not None
    wrong = list(question.options)
    right = wrong.pop(question.answer)
    if _NUMBER.fullmatch(right.strip()):
        return [_value(n) for n in _NUMBER.findall(text)[-1:]] == [_value(right)]
    closest = max(_overlap(text, reference) for reference in (right, *question.references))
    return closest > max(_overlap(text, option) for option in wrong)


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _overlap(first: str, second: str) -> float:
    ours, theirs = (Counter(re.findall(r"\w+", text.casefold())) for text in (first, second))
    for article in ("a", "an", "the"):
        del ours[article], theirs[article]
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)
