"""Questions typed as blocks of text."""

import pytest

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")

EXPECTED = [("Who, at night, barks?", ("cat", "dog"), 1), ("Who swims?", ("eel", "owl"), 0)]
FIRST = "Who, at night, barks?\nA. cat\nB. dog\nAnswer: B\n"
SECOND = "Who swims?\nA. eel\nB. owl\nAnswer: A\n"
BOTH = f"{FIRST}\n{SECOND}"
SAME = {
    "plain": BOTH,
    "no gap": (FIRST + SECOND).replace("Answer", "ANSWER"),
    "gaps everywhere": BOTH.replace("\n", "\n\n"),
    "numbers": f"1. {FIRST}2) {SECOND}",
    "words before": f"Question 1\n{FIRST}\nQ2: {SECOND}",
    "small letters": BOTH.replace("A. ", "  a) ").replace("B. ", "  b) "),
    "numbered options": BOTH.replace("A. ", "1) ").replace("B. ", "2) "),
    "one line": BOTH.replace("\nA.", " (A)").replace("\nB.", " (B)"),
    "answers in words": BOTH.replace("Answer: B", "Correct answer: dog").replace(": A", ": eel"),
    "explanations": f"{FIRST}Explanation: Dogs do.\nCats do not.\n\n{SECOND}\nSource: a book",
    "title and footer": f"Animal quiz\n\n{BOTH}\nGood luck",
    "title without a gap": f"Animal quiz\n1. {FIRST}2. {SECOND}",
    "fields": FIRST.replace("Answer", "Difficulty: easy\nAnswer") + f"Points: 2\n{SECOND}",
    "a remark under the answer": f"{FIRST}Because dogs do.\n\n{SECOND}",
    "a remark before a number": f"1. {FIRST}Because dogs do.\n2. {SECOND}",
    "a remark after each gap": f"{FIRST}\nDogs do.\n\n{SECOND}\nEels do.\n",
    "a dash or a stop": BOTH.replace("Answer: B", "Answer - B").replace("Answer: A", "Ans. A"),
    "chinese": BOTH.replace("Answer: B", "答案：B").replace("Answer: A", "【答案】A"),
    "markdown": "# Quiz\n\n**1. Who, at night, barks?**\n- A) cat\n- B) dog\n\n**Answer:** B\n\n"
    "---\n\n### 2. Who swims?\n- A) eel\n- B) owl\n\n**Answer: A**\n",
}


def triples(path, **overrides):
    return [(q.text, q.options, q.answer) for q in kl.load_questions(path, **overrides)]


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_questions(write, form):
    assert triples(write(SAME[form], "quiz.txt")) == EXPECTED


def test_a_folder_of_them_keeps_its_splits(write, tmp_path):
    write(FIRST, "train.txt")
    write(SECOND, "test.txt")
    assert [q.split for q in kl.load_questions(tmp_path)] == ["train", "test"]


def test_a_question_keeps_its_passage_and_its_statements(write):
    text = "Dogs bark.\n\nWhich hold?\n1. Cats bark.\n2. Dogs bark."
    path = write(f"{text}\nA. the first\nB. the second\nAnswer: B\n")
    assert triples(path) == [(text, ("the first", "the second"), 1)]


def test_statements_need_no_options(write):
    path = write("Snow is white.\nAnswer: True\n\nSnow is red.\nAnswer: False\n")
    assert triples(path)[1] == ("Snow is red.", ("True", "False"), 1)


def test_blocks_inside_cells_are_still_a_table(write):
    path = write('"Who swims?\nA. eel\nB. owl\nAnswer:",A\n' * 2)
    assert triples(path) == EXPECTED[1:] * 2


def test_blocks_without_answers_load_on_request(write):
    path = write(BOTH.replace("Answer: B\n", "").replace("Answer: A\n", ""))
    with pytest.raises(kl.KappaLensError, match="blocks of questions, but no answer under them"):
        triples(path)
    assert triples(path, allow_unanswered=True) == [(t, o, None) for t, o, _ in EXPECTED]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BOTH.replace("Answer: B\n", ""), "row 1: it has no answer"),
        (BOTH.replace("Answer: A\n", ""), "row 6: it has no answer"),
        (BOTH.replace("Answer: B\n\n", ""), "row 1: it runs into the next question"),
        (BOTH.replace("Answer: B\n", "").replace(". ", ": "), "row 1: it runs into the next"),
        (BOTH.replace("Answer: A", "Answer: C"), "row 6: the answer 'C' is outside"),
        (BOTH.replace("A. ", "").replace("B. ", ""), "no labelled options"),
        ("Who swims?\neel\nowl\n\nWho barks?\ncat\ndog\n", "only one column.*blocks of text"),
    ],
)
def test_a_refusal_names_the_real_cause(write, content, message):
    with pytest.raises(kl.KappaLensError, match=message):
        triples(write(content, "quiz.txt"))


def test_a_paragraph_after_an_explanation_is_pointed_out(write):
    path = write(f"{FIRST}Explanation: Dogs do.\n\nCats do not.\n\n{SECOND}")
    (warning,) = kl.load_questions(path).warnings
    assert "row 7 was read as the next question's passage" in warning
