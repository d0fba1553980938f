"""The answer key is read from the whole column, or refused."""

import pytest

import kappa_lens as kl

COLOURS = ["red", "green", "blue", "pink"]


def rows(answers, options=COLOURS, **more):
    return [
        {"question": f"Which {n}?", "options": options, "answer": answer}
        | {name: values[n] for name, values in more.items()}
        for n, answer in enumerate(answers)
    ]


def key(source, **overrides):
    return [question.answer for question in kl.load_questions(source, **overrides)]


@pytest.mark.parametrize(
    ("records", "readings"),
    [
        (rows([1, 2, 3]), {"from-0": [1, 2, 3], "from-1": [0, 1, 2]}),
        (rows([0, 3], ["3", "2", "1", "0"]), {"from-0": [0, 3], "text": [3, 0]}),
        (rows("AB", ["B", "A", "O"]), {"letter": [0, 1], "text": [1, 0]}),
    ],
)
def test_two_readings_are_refused_until_the_flag_settles_them(records, readings):
    with pytest.raises(kl.KappaLensError, match="ambiguous") as refusal:
        key(records, skip_invalid=True)
    for reading, expected in readings.items():
        assert f"--answers-are {reading}" in str(refusal.value)
        assert key(records, answers_are=reading) == expected


def test_numbered_column_names_do_not_say_where_counting_starts(write):
    with pytest.raises(kl.KappaLensError, match="ambiguous"):
        key(write("question,choice1,choice2,choice3,label\nWhy?,x,y,z,1\nHow?,x,y,z,2\n"))


def test_the_sources_own_labels_outrank_counting():
    options = {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}
    assert key(rows(["1", "2"], options)) == [0, 1]
    assert key(rows("AB", [{"label": "B", "text": "x"}, {"label": "A", "text": "y"}])) == [1, 0]


def test_ids_0_and_1_on_two_options_are_not_flags():
    for name in ("id", "label"):
        assert key(rows([0, 1], [{name: 0, "text": "x"}, {name: 1, "text": "y"}])) == [0, 1]


def test_one_late_row_settles_the_column_but_earns_a_warning():
    with pytest.warns(kl.KappaLensWarning, match="only row 91 speaks against"):
        assert key(rows([1, 2, 3] * 30 + [4])) == [0, 1, 2] * 30 + [3]


def test_answers_from_both_0_and_1_are_not_hidden_by_skipping():
    with pytest.raises(kl.KappaLensError, match="from-1 does not fit row 1"):
        key(rows([0, 1, 2, 3] * 12 + [1, 2, 3, 4] * 3), skip_invalid=True)


def test_values_that_are_sometimes_small_are_not_taken_for_indices():
    with pytest.raises(kl.KappaLensError, match="5 rows are invalid"):
        key(rows([0, 12, 40, 9, 3], ["$3", "$9", "$12", "$40"]), skip_invalid=True)


def test_a_small_split_follows_the_others_and_a_contrary_one_is_refused():
    assert key({"test": rows([2]), "train": rows([1, 4])}) == [0, 3, 1]
    with pytest.raises(kl.KappaLensError, match=r"from 0 in .*test but from 1 in .*train"):
        key({"test": rows([0, 2]), "train": rows([1, 4])})


def test_a_second_answer_column_settles_or_contradicts():
    assert key(rows([1, 2], answer_text=["red", "green"])) == [0, 1]
    assert key(rows("AB", label=["easy", "hard"])) == [0, 1]
    clash = rows("AB", gold="AC")
    with pytest.raises(kl.KappaLensError, match=r"row 2.*--column answer="):
        key(clash)
    assert key(clash, columns={"answer": "gold"}) == [0, 2]


@pytest.mark.parametrize("answer", ["A,C", "A and C", "AC", ["A", "C"], "red; blue", [1, 0, 1, 0]])
def test_several_right_answers_are_named_as_unsupported(answer):
    with pytest.raises(kl.KappaLensError, match=r"row 3: .*several right answers.*unsupported"):
        key(rows(["A", "B", answer]))


def test_text_answers_forgive_case_but_not_a_repeated_option():
    assert key(rows([" RED", "Blue."])) == [0, 2]
    assert key(rows(["us", "US"], ["US", "us"])) == [1, 0]
    assert key(rows([True, False], ["False", "True"])) == [1, 0]
    with pytest.raises(kl.KappaLensError, match="matches several options"):
        key(rows(["y", "x"], ["x", "y", "x"]))


def test_all_bad_rows_are_listed_or_skipped_with_stable_ids():
    records = rows(["A", "F", "B", None, "C", "D"])
    records[4]["options"] = ["x", "", "z"]
    with pytest.raises(kl.KappaLensError) as refusal:
        key(records)
    _, *lines = str(refusal.value).splitlines()
    causes = ["row 2: the answer 'F' is outside", "row 4: it has no answer", "row 5: option 2 is"]
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))

    with pytest.warns(kl.KappaLensWarning) as caught:
        questions = kl.load_questions(records, skip_invalid=True)
    assert [(q.id, q.answer) for q in questions] == [("q1", 0), ("q3", 1), ("q6", 3)]
    assert len(caught) == len(questions.warnings) == 3


def test_missing_answers_load_only_on_request_and_a_withheld_split_is_left_out():
    unknown = [{"question": "Why?", "options": COLOURS, "Lösung": "B"}]
    with pytest.raises(kl.KappaLensError, match="--column answer="):
        key(unknown)
    with pytest.warns(kl.KappaLensWarning, match="no answers"):
        assert key(unknown, columns={"answer": None}) == [None]
    with pytest.warns(kl.KappaLensWarning, match="test has no answers"):
        assert key({"train": rows([0, 3]), "test": rows([-1, -1])}) == [0, 3]
