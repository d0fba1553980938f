"""The usual names of columns and splits, compared without case, spacing or punctuation."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from string import ascii_lowercase

_RIGHT_WORDS = {"correct", "right", "true", "gold", "ideal", "expected"}
_RIGHT = f"({'|'.join(sorted(_RIGHT_WORDS))})"
_WRONG = "(incorrect|wrong|false|distract[oe]r|foil|decoy)"
_FORM = "(key|index|idx|id|letter|label|text|number|num|no|position|value)"

# For each kind of column, patterns from the likeliest to the least likely.
_PATTERNS = {
    "question": [
        "question(text|stem|nooption|body|title)?|stem",
        "query|prompt|problem|inputs?|goal|q|ques|questions|.+thequestion",
        "text|sentence|statement|claim|ctx|startphrase|instruction|item(text)?|mcq",
        "messages|conversations",
        "title|hypothesis",
    ],
    "context": [
        "(context|passage|article|paragraph|story)(s|text)?",
        "premise|scenario|background|dialogue|.+passage|earliermessages",
    ],
    # Beside a question, these hold its passage, unless they repeat another column.
    "passage": [
        "text|sentence|statement|claim|ctx|input|document|narrative|abstract|reading(text)?",
        "vignette|situation|excerpt",
    ],
    # These give the answer away, so they never join a question.
    "explanation": [".*(expla|exp$|rationale|reason|solution|answer|feedback|justif|predict).*"],
    # These are usually about the question, and no part of it.
    "remark": [
        ".*(comment|note|support|hint|source|author|annotator|url|link|date|difficulty|level).*",
        ".*(type|tags?|kind|title)",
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
        f"(best)?{_WRONG}(answer|option|choice)?(text)?(\\d+|[a-h])?",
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
# The words that give a longer name its meaning, as in "Quiz question" or "List of choices".
_KEYWORDS = {
    "question": {"question", "questions", "problem", "prompt", "query", "stem", "statement"},
    "context": {"context", "passage", "article", "paragraph", "story", "scenario", "background"},
    "options": {"options", "choices", "alternatives"},
    "one option": {"option", "choice", "answer", "alternative", "response"},
    "answer": {"answer", "answers", "correct", "key", "label", "gold", "solution"},
}
_MOST_WORDS = 5
# These change a name's meaning: "Student answer" is no key, and "Option A feedback" no option.
_OTHER_MEANING = re.compile(
    rf"{_WRONG}s?|not?|models?|students?|users?|your|my|pred\w*|guess\w*|given|chosen|selected"
    r"|expla\w+|rationale|reason\w*|feedback|comments?|notes?|hints?|types?|format|count|time"
    r"|images?|url|source|scores?|points|rate|percent\w*|length|difficulty|topic|category|is|id"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_REMARK = re.compile(r"[(\[:\n]| [-–—] ")
# What is left of a JSON cell that was cut at the wrong delimiter; it is no name.
_RECORD_PIECE = re.compile(r"""[{}]|["']:""")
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
def _without_remark(name: str) -> str:
    """ "Answer" for "Answer (A-D)" or "Answer - pick one". The A of "Option (A)" is no remark."""
    if _RECORD_PIECE.search(name):
        return name
    for match in _REMARK.finditer(name[:100]):
        words = _WORD.findall(_REMARK.split(name[match.end() :])[0])
        is_label = len(words) == 1 and (len(words[0]) == 1 or words[0].isdecimal())
        changes_meaning = len(words) == 1 and _OTHER_MEANING.fullmatch(words[0].lower())
        if match.start() and words and not (is_label or changes_meaning):
            return name[: match.start()]
    return name


@lru_cache(maxsize=4096)
def _rank(kind: str, name: str) -> tuple[int, bool] | None:
    head = _without_remark(name)
    if len(key := squash(head.replace("(s)", ""))) > 40:
        return None
    ranks = (i for i, pattern in enumerate(_COMPILED[kind]) if pattern.fullmatch(key))
    return next(((rank, head != name) for rank in ranks), None)


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    """Of a name that adds a few words to another and keeps its meaning; otherwise none."""
    head = _without_remark(name).strip()
    words = tuple(word.lower() for word in _WORD.findall(head[:100]))
    is_name = (
        len(words) <= _MOST_WORDS
        and not head.endswith(("?", "."))
        and not _RECORD_PIECE.search(name)
    )
    return words if is_name and not any(map(_OTHER_MEANING.fullmatch, words)) else ()


def loosely_named(kind: str, names: Iterable[str]) -> list[str]:
    """The names that add a few words to a usual one. Only their cells can confirm them."""
    return [
        name
        for name in names
        if not _KEYWORDS[kind].isdisjoint(_words(name)) and _rank(kind, name) is None
    ]


def named(kind: str, names: Iterable[str]) -> list[str]:
    """The names that usually mean `kind`, likeliest first."""
    ranks = {name: rank for name in names if (rank := _rank(kind, name)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def option_series(names: Iterable[str]) -> list[str | None]:
    """Names like option_a, option_b or ans0, ans1, in order, with None for a gap in the series."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    longer: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if len(name) < 100 and (match := _NUMBERED.fullmatch(squash(_without_remark(name)))):
            families[match[1]].setdefault(_unpadded(match[2]), name)
        # "Possible answer 1" and "Possible answer 2" differ in their label alone.
        words = _words(name)
        if not _KEYWORDS["one option"].isdisjoint(words) and not _RIGHT_WORDS.intersection(words):
            for at, word in enumerate(words):
                if len(word) == 1 or word.isdecimal():
                    longer[words[:at] + words[at + 1 :]][_unpadded(word)] = name
    usual = [families[stem] for stem in _OPTION_STEMS if stem in families]
    for family in (*usual, *longer.values()):
        first = 0 if "0" in family else 1
        numbers = [str(n) for n in range(first, len(family) + 2)]
        for labels in (ascii_lowercase, numbers):
            series = [*(family.get(label) for label in labels), None, None]
            end = next(i for i in range(len(series)) if series[i : i + 2] == [None, None])
            if series[0] is not None and end >= 2:
                return series[:end]
    return []


def _unpadded(label: str) -> str:
    return str(int(label)) if label.isdecimal() else label


def is_surely_the_key(name: str) -> bool:
    """Whether a longer name for the answer says that it is the right one."""
    return not {*_RIGHT_WORDS, "key"}.isdisjoint(_words(name))


@lru_cache(maxsize=4096)
def split_named(name: str) -> str | None:
    """The one split that a name such as "arc_dev" mentions."""
    words = re.findall("[a-z]+", name.lower())
    splits = {_SPLIT_WORDS.get(word) for word in words} - {None}
    # MMLU's auxiliary_train holds other benchmarks' questions.
    return splits.pop() if len(splits) == 1 and "auxiliary" not in words else None
