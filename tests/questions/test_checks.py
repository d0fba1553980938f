"""The flaws that `kappa-lens questions` warns of."""

import pytest
from command import main


@pytest.fixture
def warnings_about(write, capsys):
    def run(triples):
        records = [{"question": t, "options": o, "answer": "ABC"[a]} for t, o, a in triples]
        assert main(["questions", str(write(records)), "--json"]) == 0
        return capsys.readouterr().err.splitlines()

    return run


def balanced(options=lambda n: ["x", "y", "z"], answer=lambda n: n % 3):
    return [(f"Which {n}?", options(n), answer(n)) for n in range(30)]


@pytest.mark.parametrize(
    ("questions", "expected"),
    [
        (balanced(), []),
        (balanced(answer=lambda n: 0), ["always first"]),
        (balanced(lambda n: ["xyz"[i] * (1 + (i == n % 3)) for i in range(3)]), ["longest"]),
        (balanced(lambda n: ["x", "y", "none of these" if n == 0 else "z"]), ["refer to other"]),
        ([*balanced(), ("Which 0?", ["z", "y", "x"], 2)], ["duplicated"]),
        ([*balanced(), ("Which 0?", ["z", "y", "x"], 0)], ["duplicated", "disagree"]),
        ([*balanced(), ("Which 0?", ["v", "w"], 0)], []),
    ],
)
def test_each_flaw_gives_its_own_warning(warnings_about, questions, expected):
    found = warnings_about(questions)
    assert all(words in warning for words, warning in zip(expected, found, strict=True))


def test_duplicates_are_what_the_splits_take_for_them(warnings_about):
    pair = [("Is it red?", ["yes", "no"], 0), ("is it red", ["No", "yes."], 0)]
    said = " ".join(warnings_about(pair))
    assert "is duplicated by 1 question" in said
    assert "disagree on the right answer" in said
