"""The usual names of columns and splits, compared without case, spacing or punctuation."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from string import ascii_lowercase

_RIGHT = "(correct|right|true|gold)"
_WRONG = "(incorrect|wrong|false|distract[oe]r|foil|decoy)"
_FORM = "(key|index|idx|id|letter|label|text|number|num|no|position|value)"

# For each kind of column, patterns from the likeliest to the least likely.
_PATTERNS = {
    "question": [
        "question(text|stem|nooption|body|title)?|stem",
        "query|prompt|problem|inputs?|goal|q|ques|questions|.+thequestion",
        "text|sentence|statement|claim|ctx|startphrase|instruction|item(text)?|mcq",
        "title|hypothesis",
    ],
    "context": [
        "(context|passage|article|paragraph|story)(s|text)?",
        "premise|scenario|background|dialogue|.+passage",
    ],
    # Beside a question, these hold its passage, unless they repeat another column.
    "passage": [
        "text|sentence|statement|claim|ctx|input|document|narrative|abstract|reading(text)?",
        "vignette|situation|excerpt",
    ],
    "remark": [
        ".*(expla|exp$|rationale|reason|solution|answer|feedback|comment|note|support|hint).*"
    ],
    "options": [
        "(answer|possible|mc|multiple|question)?(options|choices)(list|texts?)?|(option|choice)list",
        "mc1targets(choices)?|targetscores|endings|candidates|alternatives|optionsseparated.*",
        "(possible|candidate|all)answers|multiplechoicetargets|mc2targets",
    ],
    "vague options": ["options?|choice|answers|responses|targets|completions|solutions"],
    "one option": ["(option|choice|answer|alternative|candidate|response)(text)?"],
    "option text": [
        "(option|choice|answer)?(texts?|content)|(option|choice|answer)s?",
        "value|body",
    ],
    "option label": ["(options?|choices?|mc1targets)?(labels?|letters?)", "keys?|(option)?ids?"],
    "mark": [f"(is)?({_RIGHT}|answer)(answer|option|choice)?|iskey|scores?"],
    "wrong": [
        f"{_WRONG}(answer|option|choice)?s",
        f"(best)?{_WRONG}(answer|option|choice)?(\\d+|[a-h])?",
    ],
    "answer": [
        "bestanswer",
        f"{_RIGHT}(answer|ans|option|choice|alternative|response)?{_FORM}?",
        f"(answer|ans){_FORM}?|(label|target|solution)(index|idx)?|key|groundtruth|cop",
        f"{_RIGHT}?answers|{_RIGHT}(options|choices)|labels|targets|multiplechoicescores",
        "output|a|answermatchingbehaviou?r",
    ],
    "verdict": ["finaldecision|is(true|correct)|truth(value)?|verdict"],
    "statement": ["statement|claim"],
    "id": ["id|(question|q|item|example|sample)id|u?uid", "idx|ind|index|(question)?(no|number)"],
    "group": ["(group|template)(id|name|index)?", "questionindex|(passage|context|story)id"],
    "split": ["split|(data|dataset)split", "set|subset|partition"],
    "category": ["(category|subject|topic)(name)?", "domain|task"],
    "references": [f"references?|referenceanswers?|{_RIGHT}answers"],
}
_COMPILED = {kind: [re.compile(p) for p in patterns] for kind, patterns in _PATTERNS.items()}
_OPTION_STEMS = (
    *("option", "choice", "answeroption", "answerchoice", "options", "choices", "opt", "op"),
    *("alternative", "alt", "ending", "", "answer", "answers", "ans", "candidate", "response"),
    *("sol", "solution", "hypothesis", "mcanswer", "completion", "a", "o", "c"),
)
_NUMBERED = re.compile(r"([a-z]*?)([a-z]|\d{1,3})(?:text)?")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "development"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@lru_cache(maxsize=4096)
def squash(name: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFKC", name).casefold() if c.isalnum())


@lru_cache(maxsize=4096)
def _rank(kind: str, name: str) -> int | None:
    # A remark in brackets, as in "Answer (A-D)", is no part of the name; the A of "Option (A)" is.
    head, _, remark = name.partition("(")
    key = squash(head if len(squash(remark)) > 1 else name)
    if len(key) > 40:
        return None
    return next((i for i, pattern in enumerate(_COMPILED[kind]) if pattern.fullmatch(key)), None)


def named(kind: str, names: Iterable[str]) -> list[str]:
    """The names that usually mean `kind`, likeliest first."""
    ranks = {name: rank for name in names if (rank := _rank(kind, name)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def option_series(names: Iterable[str]) -> list[str | None]:
    """Names like option_a, option_b or ans0, ans1, in order, with None for a gap in the series."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if len(name) < 40 and (match := _NUMBERED.fullmatch(squash(name))):
            label = match[2]
            families[match[1]][str(int(label)) if label.isdecimal() else label] = name
    for family in (families[stem] for stem in _OPTION_STEMS if stem in families):
        first = 0 if "0" in family else 1
        numbers = [str(n) for n in range(first, len(family) + 2)]
        for labels in (ascii_lowercase, numbers):
            series = [*(family.get(label) for label in labels), None, None]
            end = next(i for i in range(len(series)) if series[i : i + 2] == [None, None])
            if series[0] is not None and end >= 2:
                return series[:end]
    return []


@lru_cache(maxsize=4096)
def split_named(name: str) -> str | None:
    """The one split that a name such as "arc_dev" mentions."""
    words = re.findall("[a-z]+", name.lower())
    splits = {_SPLIT_WORDS.get(word) for word in words} - {None}
    # MMLU's auxiliary_train holds other benchmarks' questions.
    return splits.pop() if len(splits) == 1 and "auxiliary" not in words else None
