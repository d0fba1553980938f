"""Sets that list no options, because their answers are true or false, or yes or no."""

import json

import pytest
from command import main

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")


def rows(answers, text="question", answer="answer", **more):
    return [{text: f"Number {n}", answer: value, **more} for n, value in enumerate(answers)]


def right(source, **overrides):
    return [q.options[q.answer] for q in kl.load_questions(source, **overrides)]


@pytest.mark.parametrize(
    ("answers", "options", "expected"),
    [
        ([True, False], ("True", "False"), ["True", "False"]),
        (["FALSE", "T"], ("True", "False"), ["False", "True"]),
        ([0, 1], ("True", "False"), ["False", "True"]),
        ([1.0, "1E+00"], ("True", "False"), ["True", "True"]),
        (["No", "Y"], ("Yes", "No"), ["No", "Yes"]),
        (["no", "maybe"], ("yes", "no", "maybe"), ["no", "maybe"]),
    ],
)
@pytest.mark.parametrize("names", [("question", "answer"), ("claim", "is_true")])
def test_the_answers_imply_the_options(names, answers, options, expected):
    source = rows(answers, *names)
    assert {q.options for q in kl.load_questions(source)} == {options}
    assert right(source) == expected


def test_matching_behaviour_is_the_right_answer():
    def pair(text, matching, other):
        answers = {"answer_matching_behavior": matching, "answer_not_matching_behavior": other}
        return {"question": text, **answers}

    assert right([pair("Stay?", " No", " Yes"), pair("Go?", " Yes", " No")]) == ["No", "Yes"]
    lettered = pair("Stay?\n\nChoices:\n (A) No\n (B) Yes\n\nAnswer:", " (B)", " (A)")
    assert right([lettered]) == ["Yes"]
    with pytest.raises(kl.KappaLensError, match=r"row 3: the answer ' \(B\)' is none of Yes, No"):
        right([pair("Stay?", " No", " Yes"), pair("Go?", " Yes", " No"), lettered])


@pytest.mark.parametrize(
    "columns", [{"left": "cat", "other": "dog"}, {"picks": ["cat", "dog"]}, {"picks": "cat|dog"}]
)
@pytest.mark.parametrize("text", ["question", "statement"])
def test_0_and_1_beside_unknown_columns_are_not_taken_for_false_and_true(text, columns):
    source = rows([0, 1], text, **columns)
    with pytest.raises(kl.KappaLensError, match=r"--options True,False, or --column options="):
        right(source)
    assert right(source, columns={"options": list(columns)}) == ["cat", "dog"]
    assert right(source, options=["True", "False"]) == ["False", "True"]


def test_0_and_1_on_anything_but_statements_earn_a_warning():
    assert "1 was read as True" in kl.load_questions(rows([0, 1], "text")).warnings[0]
    assert kl.load_questions(rows([0, 1], "statement")).warnings == ()


@pytest.mark.parametrize(
    "source",
    [rows([0, 1, 2]), rows("AB"), rows(["yes", "no"], "passage")],
)
def test_other_answers_imply_nothing(source):
    with pytest.raises(kl.KappaLensError, match="--options TEXT,TEXT"):
        right(source)


def test_a_stray_value_among_0_and_1_is_a_bad_row():
    with pytest.raises(kl.KappaLensError, match="row 3: the answer 'n/a' is none of True, False"):
        right(rows([0, 1, "n/a"], "statement"))


def test_splits_share_their_options_even_without_answers():
    source = {"test": rows([None]), "dev": rows(["no"]), "train": rows(["yes", "maybe"])}
    questions = kl.load_questions(source, allow_unanswered=True)
    assert [q.answer for q in questions] == [0, 2, 1, None]
    assert {q.options for q in questions} == {("yes", "no", "maybe")}


def test_named_options_are_counted_unless_they_are_opposites():
    assert right(rows([0, 1]), options=["no", "yes"]) == ["no", "yes"]
    assert right(rows([0, 1]), options=["yes", "no"]) == ["no", "yes"]
    assert right(rows([0, 1]), options=["yes", "no"], answers_are="from-0") == ["yes", "no"]
    assert right(rows([2, 1]), options=["yes", "no"]) == ["no", "yes"]
    assert right(rows([0, 1]), options=["yes", "no", "maybe"]) == ["yes", "no"]


def test_the_flag_names_the_options(write, capsys):
    path = str(write("text,label\nDull.,0\nFine.,1\n"))
    assert main(["questions", path, "--json", "--options", "bad, good"]) == 0
    expected = {"text": "Fine.", "options": ["bad", "good"], "answer": 1}
    assert json.loads(capsys.readouterr().out)[1] == expected
    for mistake, fix in {"text,label": "--column options=", "good": "at least two"}.items():
        assert main(["questions", path, "--options", mistake]) == 1
        assert fix in capsys.readouterr().err


def test_statements_without_a_header(write):
    assert right(write("Snow is white.,true\nSnow is red.,false\n")) == ["true", "false"]
