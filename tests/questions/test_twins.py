"""Text that tells two rows apart is part of their questions."""

import pytest

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")

REPLIES = {"I am in hospital.": 1, "I own a hat.": 0}
VERDICTS = {"options": ["weak", "sound"]}


def excuses(count, name="excuse"):
    return [
        {"label": label, "scenario": f"Will you feed cat {n}?", name: reply}
        for n in range(count)
        for reply, label in REPLIES.items()
    ]


def texts(source, **overrides):
    return [question.text for question in kl.load_questions(source, **overrides)]


def test_a_reply_follows_its_scenario_and_stays_in_its_split():
    first, second, *_ = kl.load_questions(excuses(20), **VERDICTS)
    assert (first.text, first.answer) == ("Will you feed cat 0?\n\nI am in hospital.", 1)
    assert (second.text, second.answer) == ("Will you feed cat 0?\n\nI own a hat.", 0)
    assert first.group == second.group == "Will you feed cat 0?"


def test_a_split_without_twins_reads_like_the_others():
    source = {"train": excuses(2), "test": excuses(3)[-1:]}
    assert texts(source, **VERDICTS)[-1] == "Will you feed cat 2?\n\nI own a hat."


def test_the_column_can_be_turned_off():
    assert texts(excuses(1), columns={"context": None}, **VERDICTS) == ["Will you feed cat 0?"] * 2


def test_every_such_column_keeps_its_place_and_the_options_stay_whole():
    question = "Do they agree?\nA. yes\nB. no"
    records = [
        {"one": "It is hot.", "question": question, "other": "It is warm.", "answer": "A"},
        {"one": "It is wet.", "question": question, "other": "It is dry.", "answer": "B"},
    ]
    first = kl.load_questions(records)[0]
    assert first.text == "It is hot.\n\nDo they agree?\n\nIt is warm."
    assert first.options == ("yes", "no")


@pytest.mark.parametrize("name", ["word", "comment", "subject"])
def test_a_word_or_a_remark_joins_a_question_that_has_no_answer_without_it(name):
    words = {"cat": "yes", "dog": "yes", "rock": "no"}
    records = [{"question": "Is it alive?", name: w, "answer": a} for w, a in words.items()]
    assert texts(records) == [f"Is it alive?\n\n{word}" for word in words]


@pytest.mark.parametrize(
    "column",
    [
        {"explanation": ["It is sound.", "It is weak."]},
        {"verdict_name": ["good", "bad"]},
        {"row": ["1", "2"]},
        {"source": ["an old book", "a new book"]},
    ],
)
def test_what_is_about_the_question_stays_out(column):
    ((name, values),) = column.items()
    records = [record | {name: values[n % 2]} for n, record in enumerate(excuses(2))]
    assert texts(records, **VERDICTS) == texts(excuses(2), **VERDICTS)


def test_one_mislabelled_duplicate_does_not_pull_in_a_column_of_words():
    records = [
        {
            "question": f"Is {n % 9} odd?",
            "answer": "yes" if n % 2 else "no",
            "by": f"team{'abc'[n // 4]}",
        }
        for n in range(10)
    ]
    questions = kl.load_questions(records)
    assert questions[0].text == "Is 0 odd?"
    assert "--column context=by" in questions.warnings[0]


def test_a_choice_between_remarks_is_left_to_the_user():
    records = [
        {"question": "Is it rude?", "comment": comment, "author": author, "answer": answer}
        for comment, author, answer in [("Go away.", "Ann", "yes"), ("Thank you.", "Bo", "no")]
    ]
    with pytest.raises(kl.KappaLensError, match=r"'comment', 'author'; give --column context="):
        texts(records)
    assert texts(records, columns={"context": "comment"})[0] == "Go away.\n\nIs it rude?"
