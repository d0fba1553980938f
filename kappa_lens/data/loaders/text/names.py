"""Recognise the usual names of columns and splits, whatever their case and punctuation."""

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
_NUMBER_WORDS = {
    word: str(number)
    for words in ("one two three four five six", "first second third fourth fifth sixth")
    for number, word in enumerate(words.split(), 1)
}
_NUMBER_WORD = "|".join(_NUMBER_WORDS)

# For each kind of column, patterns from the likeliest to the least likely.
_PATTERNS = {
    "question": [
        "question(text|stem|nooption|body|title)?|stem",
        "query|prompt|problem|inputs?|goal|q|ques|questions|.+thequestion|.*yourquestion",
        "text|sentence|statement|claim|ctx|startphrase|instruction|item(text)?|mcq",
        "messages|conversations?|chat",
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
        ".*(type|tags?|kind|title|images?|file(name)?|path)",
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
    "flag": [f"(is)?({_RIGHT}|answer)(answer|option|choice)?|iskey|scores?"],
    "wrong": [
        f"{_WRONG}(answer|option|choice)?s",
        f"(best|(an)?other|{_NUMBER_WORD})?{_WRONG}(answer|option|choice)?(text)?"
        f"(\\d+|[a-h]|{_NUMBER_WORD})?",
    ],
    "answer": [
        "bestanswer",
        f"{_RIGHT}(answer|ans|option|choice|alternative|response)?{_FORM}?",
        f"(answer|ans){_FORM}?|(label|target|solution)(index|idx)?|key|groundtruth|cop",
        f"{_RIGHT}?answers|{_RIGHT}(options|choices)|labels|targets|multiplechoicescores",
        "output|a|answermatchingbehaviou?r",
    ],
    "boolean answer": ["finaldecision|is(true|correct)|truth(value)?|verdict"],
    "statement": ["statement|claim"],
    "id": ["id|(question|q|item|example|sample)id|u?uid", "idx|ind|index|(question)?(no|number)"],
    "group": ["(group|template)(id|name|index)?", "questionindex|(passage|context|story)id"],
    "split": ["split|(data|dataset)split", "set|subset|partition"],
    "category": ["(category|subject|topic)(name)?", "domain|task"],
    "references": [f"references?|referenceanswers?|{_RIGHT}answers"],
}
_COMPILED = {kind: [re.compile(p) for p in patterns] for kind, patterns in _PATTERNS.items()}
# What comes before the label in a series of option columns, likeliest first. It may be nothing.
_OPTION_STEMS = (
    "option|choice|answeroption|answerchoice|options|choices|opt|op|alternative|alt|ending||answer"
    "|answers|ans|candidate|response|sol|solution|hypothesis|mcanswer|completion|a|o|c"
)
# The words that give a longer name its meaning, as in "Quiz question" or "List of choices".
_KEYWORDS = {
    "question": {"question", "questions", "problem", "prompt", "query", "stem", "statement"},
    "context": {
        "context",
        "passage",
        "article",
        "paragraph",
        "story",
        "scenario",
        "background",
        "reading",
    },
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
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "development"},
    "test": {"test", "testing"},
}

# The columns of one series of options, by their labels.
_Series = dict[str, str]


def named(kind: str, names: Iterable[str]) -> list[str]:
    """Return the names that usually mean `kind`, likeliest first."""
    ranks = {name: rank for name in names if (rank := _rank(kind, name)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def is_named(kind: str, name: str) -> bool:
    """Return whether a name usually means `kind`."""
    return _rank(kind, name) is not None


def loosely_named(kind: str, names: Iterable[str]) -> list[str]:
    """Return the names that add a few words to a usual one. Only their cells can confirm them."""
    return [
        name
        for name in names
        if _KEYWORDS[kind].intersection(_words(name)) and not is_named(kind, name)
    ]


def says_correct(name: str) -> bool:
    """Return whether a longer name for the answer says that it is the right one."""
    words = _words(name)
    return "key" in words or not _RIGHT_WORDS.isdisjoint(words)


def option_series(names: Iterable[str]) -> list[str | None]:
    """Return names like option_a, option_b or ans0, ans1 in order, with None for a gap."""
    by_stem: dict[str, _Series] = defaultdict(dict)
    by_words: dict[tuple[str, ...], _Series] = defaultdict(dict)
    for name in names:
        if len(name) < 100 and (match := _NUMBERED.fullmatch(normalise(_without_remark(name)))):
            stem, label = match.groups()
            by_stem[stem].setdefault(_as_label(label), name)
        # "Possible answer 1" and "Possible answer 2" differ in their label alone.
        words = _words(name)
        if _KEYWORDS["one option"].intersection(words) and _RIGHT_WORDS.isdisjoint(words):
            for index, word in enumerate(words):
                if len(word) == 1 or word.isdecimal() or word in _NUMBER_WORDS:
                    by_words[words[:index] + words[index + 1 :]][_as_label(word)] = name
    candidates = [by_stem[stem] for stem in _OPTION_STEMS.split("|") if stem in by_stem]
    candidates += by_words.values()
    for series in candidates:
        if _in_label_order(series):
            return _in_label_order(_with_reworded_members(series, by_words))
    return []


def _with_reworded_members(series: _Series, by_words: dict[tuple[str, ...], _Series]) -> _Series:
    """Add members that have words of their own, as "Extra option C" after "Option B"."""
    nouns = _KEYWORDS["one option"].intersection(_words(next(iter(series.values()))))
    members = dict(series)
    for words, other in by_words.items():
        if nouns and nouns.issubset(words) and "0" not in other:
            members = other | members
    return members


def _in_label_order(series: _Series) -> list[str | None]:
    """List two or more names from the first label on, up to the first gap of two."""
    first = 0 if "0" in series else 1
    numbers = [str(number) for number in range(first, len(series) + 2)]
    for labels in (ascii_lowercase, numbers):
        names = [series.get(label) for label in labels] + [None, None]
        end = next(i for i in range(len(names)) if names[i : i + 2] == [None, None])
        if names[0] is not None and end >= 2:
            return names[:end]
    return []


def _as_label(word: str) -> str:
    """Return "2" for "02", "two" and "second", and a letter as it is."""
    return str(int(word)) if word.isdecimal() else _NUMBER_WORDS.get(word, word)


@lru_cache(maxsize=4096)
def split_in_name(name: str) -> str | None:
    """Return the one split that a name such as "arc_dev" mentions."""
    words = set(re.findall("[a-z]+", name.lower()))
    if "auxiliary" in words:  # MMLU's auxiliary_train holds other benchmarks' questions.
        return None
    splits = [split for split, synonyms in _SPLIT_WORDS.items() if words & synonyms]
    return splits[0] if len(splits) == 1 else None


@lru_cache(maxsize=4096)
def normalise(name: str) -> str:
    """Reduce a name to its letters and digits, in small letters."""
    return "".join(c for c in unicodedata.normalize("NFKC", name).casefold() if c.isalnum())


@lru_cache(maxsize=4096)
def _without_remark(name: str) -> str:
    """Cut the remark from "Answer (A-D)" or "Answer - pick one", but not from "Option (A)"."""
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
    """Return a sort key that is lower for a likelier name, or None if it does not mean `kind`."""
    head = _without_remark(name)
    key = normalise(head.replace("(s)", ""))
    if len(key) > 40:
        return None
    for rank, pattern in enumerate(_COMPILED[kind]):
        if pattern.fullmatch(key):
            return rank, head != name
    return None


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    """Split a short name into words. A sentence has none, nor has a name like "Student answer"."""
    head = _without_remark(name).strip()
    words = tuple(word.lower() for word in _WORD.findall(head[:100]))
    if len(words) > _MOST_WORDS or head.endswith(("?", ".")) or _RECORD_PIECE.search(name):
        return ()
    return () if any(map(_OTHER_MEANING.fullmatch, words)) else words
