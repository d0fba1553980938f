import pytest

from kappa_lens._questions.checks import question_warnings
from kappa_lens._questions.question import Question


def balanced(options=lambda n: ["x", "y", "z"], answer=lambda n: n % 3):
    return [Question(f"Which {n}?", options(n), answer(n)) for n in range(30)]


@pytest.mark.parametrize(
    ("questions", "expected"),
    [
        (balanced(), []),
        (balanced(answer=lambda n: 0), ["always first"]),
        (balanced(lambda n: ["xyz"[i] * (1 + (i == n % 3)) for i in range(3)]), ["longest"]),
        (balanced(lambda n: ["x", "y", "none of these" if n == 0 else "z"]), ["refer to other"]),
        ([*balanced(), Question("Which 0?", ["z", "y", "x"], 2)], ["duplicated"]),
        ([*balanced(), Question("Which 0?", ["z", "y", "x"], 0)], ["duplicated", "disagree"]),
        ([*balanced(), Question("Which 0?", ["v", "w"], 0)], []),
    ],
)
def test_each_flaw_gives_its_own_warning(questions, expected):
    found = question_warnings(questions)
    assert all(words in warning for words, warning in zip(expected, found, strict=True))


def test_duplicates_are_what_the_splits_take_for_them():
    pair = [Question("Is it red?", ["yes", "no"], 0), Question("is it red", ["No", "yes."], 0)]
    said = " ".join(question_warnings(pair))
    assert "is duplicated by 1 question" in said
    assert "disagree on the right answer" in said
