"""Load the built-in general set: short everyday questions, written by a language model.

Each line of `general_set/` is a family of questions that share their options. Question i is
answered by option i, so the options alone say nothing about the answer.
"""

import json
import random
from functools import cache
from importlib.resources import files

from kappa_lens.data.questions import Question, QuestionSet

_FILES = ("science", "everyday", "reading", "knowledge", "negated")
_SPLITS = ("train", "validation", "train", "train", "test", "train", "validation")
_NEGATED_SPLITS = ("validation", "test")


@cache
def general_questions() -> QuestionSet:
    """Load the set, with each family in one split. `extra["hard"]` marks the hard families."""
    questions = []
    for name in _FILES:
        lines = (files(__package__) / "general_set" / f"{name}.jsonl").read_text("utf-8")
        splits = _NEGATED_SPLITS if name == "negated" else _SPLITS
        for number, family in enumerate(map(json.loads, lines.splitlines())):
            group = f"general-{name}-{number}"
            for index, text in enumerate(family["questions"]):
                if text is None:  # no negated question has this option for its answer
                    continue
                options = _shuffled(family["options"], seed=f"{group}-{index}")
                question = Question(
                    text,
                    options,
                    options.index(family["options"][index]),
                    id=f"{group}-{index}",
                    group=group,
                    split=splits[number % len(splits)],
                    category=family["kind"],
                    extra={"hard": family["hard"]},
                )
                questions.append(question)
    return QuestionSet(tuple(questions), "general")


def is_negated(question: Question) -> bool:
    """Return whether a question is one of this set's negated ones, which are never fitted on."""
    return str(question.group).startswith("general-negated-")


def _shuffled(options: list[str], seed: str) -> list[str]:
    # Only `random()` gives the same numbers in every version of Python.
    rng = random.Random(seed)
    return sorted(options, key=lambda _: rng.random())
