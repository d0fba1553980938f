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


def test_a_split_without_duplicates_reads_like_the_others():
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


def test_words_that_fill_a_template_join_it_whatever_the_options():
    records = [
        {"question": "Pick the synonym.", "word": word, "options": options, "answer": "A"}
        for word, options in [("big", ["large", "tiny"]), ("cold", ["icy", "hot"])]
    ]
    assert texts(records) == ["Pick the synonym.\n\nbig", "Pick the synonym.\n\ncold"]


def plain_questions(count, **fields):
    return [
        {"question": f"Who is {n}?", "options": ["x", "y"], "answer": "A"} | fields
        for n in range(count)
    ]


def test_a_column_that_few_rows_fill_joins_those():
    records = plain_questions(9) + [
        {"question": "Which is a verb?", "snippet": snippet, "options": options, "answer": "A"}
        for snippet, options in [("Cats sat.", ["sat", "cats"]), ("Dogs ran.", ["ran", "dogs"])]
    ]
    assert texts(records)[-3:] == [
        "Who is 8?",
        "Which is a verb?\n\nCats sat.",
        "Which is a verb?\n\nDogs ran.",
    ]


def test_sentences_tell_rows_apart_even_if_their_answers_agree():
    records = plain_questions(9, utterance="Go away.") + plain_questions(1, utterance="Shut up.")
    assert texts(records)[-1] == "Who is 0?\n\nShut up."


@pytest.mark.parametrize(("first", "repeat"), [("Spring 2019", "Autumn 2020"), ("", "seen before")])
def test_a_question_that_two_exams_repeat_pulls_in_no_metadata(first, repeat):
    records = plain_questions(9, exam=first) + plain_questions(1, exam=repeat)
    assert texts(records)[-1] == "Who is 0?"


def test_numbers_join_a_question_that_has_no_answer_without_them_but_an_index_does_not():
    def records(numbers):
        pairs = zip(numbers, ["yes", "no", "yes", "no"], strict=True)
        return [{"question": "Is it prime?", "n": n, "answer": answer} for n, answer in pairs]

    assert texts(records([7, 8, 11, 12]))[0] == "Is it prime?\n\n7"
    assert texts(records([1, 2, 3, 4]))[0] == "Is it prime?"


def test_what_may_give_the_answer_away_is_left_to_the_user():
    with pytest.raises(kl.KappaLensError, match="differ only in 'reason'; give --column context="):
        texts(excuses(2, name="reason"), **VERDICTS)


def test_an_unused_sentence_is_pointed_out_where_no_rows_are_equal():
    questions = kl.load_questions(excuses(2)[1:3], **VERDICTS)
    assert "--column context=excuse" in questions.warnings[0]
