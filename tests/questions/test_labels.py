"""An option's own label decides what "B" means, and a bare label points into the question."""

import pytest

import kappa_lens as kl

PLAIN = {"question": "How?", "options": ["v", "w"], "answer": "A"}
STYLES = ["({}){}", "({}) {}", "{}) {}", "{}. {}", "{}: {}", "[{}] {}"]
STYLES += ["{}.{}", "{}:{}", "({}):  {}", "{}):{}", "({}). {}", "（{}）{}"]
STYLES += ["Option {}: {}"]


def first(*records):
    question = kl.load_questions(records)[0]
    return question.text, question.options, question.options[question.answer]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("labels", ["ACB", "BAC", "CAB", "CBA", "acb", "132"])
@pytest.mark.parametrize("layout", ["list", "columns", "cell", "lines", "one line"])
def test_labels_in_any_order(layout, labels, style):
    options = [style.format(*pair) for pair in zip(labels, ["cat", "dog", "eel"], strict=True)]
    record = {
        "list": {"question": "Who?", "options": options},
        "columns": {"question": "Who?", **dict(zip("ABC", options, strict=True))},
        "cell": {"question": "Who?", "options": " | ".join(options)},
        "lines": {"question": "\n".join(["Who?", *options])},
        "one line": {"question": " ".join(["Who?", *options])},
    }[layout]
    for label, right in zip(labels, ["cat", "dog", "eel"], strict=True):
        assert first(record | {"answer": label}) == ("Who?", ("cat", "dog", "eel"), right)


@pytest.mark.parametrize(
    "options",
    [
        "A. cat   B. dog   C.eel   D.owl",
        "A.cat B. dog C.eel D. owl",
        "A. cat B. dog C. eel D.owl",
        "A. cat  B. dog\nC.eel  D.owl",
        "A. cat\nB. dog\nC. eel   D. owl",
        "A. cat\nB. dog C. eel D. owl",
        "(A) cat\n(B): dog\n(C):eel\n(D) : owl\nAnswer:",
        "A. cat B. dog C. eel D. owl Answer:",
    ],
)
def test_labels_may_be_spaced_unevenly(options):
    record = {"question": f"Who?\n{options}", "answer": "B"}
    assert first(record) == ("Who?", ("cat", "dog", "eel", "owl"), "dog")


@pytest.mark.parametrize(
    "options",
    [
        ("300 B.C.", "20 A.D.", "Washington D.C."),
        ("S.aureus", "C.difficile", "yeast"),
        ("a ratio A:B", "a call of B.run()", "a.txt or b.txt"),
        ("1.5", "2.5", "3:45"),
        (".5", ":)", "::x"),
    ],
)
@pytest.mark.parametrize("style", [" {}. {}", "\n{}. {}", " ({}) {}"])
def test_what_only_resembles_a_label_stays_in_its_option(options, style):
    text = "Which?" + "".join(style.format(*pair) for pair in zip("ABC", options, strict=True))
    assert first({"question": text, "answer": "A"}) == ("Which?", options, options[0])


@pytest.mark.parametrize(
    "doubtful", ["Who? A. x B. toxin of C.tetani", "Who?\nA. x\nB. y\nC. z D. w"]
)
def test_a_last_label_that_is_in_doubt_is_pointed_out(doubtful):
    records = [{"question": text, "answer": "A"} for text in (*["How? A. v B.w"] * 2, doubtful)]
    with pytest.warns(kl.KappaLensWarning, match="row 3 was read with 3 options") as caught:
        kl.load_questions(records)
    assert len(caught) == 1


def test_text_after_the_options_belongs_to_the_question():
    record = {"question": "One barks.\nA. cat\nB. dog\n\nWhich is it?\nAnswer:", "answer": "B"}
    assert first(record) == ("One barks.\n\nWhich is it?", ("cat", "dog"), "dog")


def test_a_gap_in_the_labels_and_a_lone_labelled_row():
    gap = {"question": "Who?", "options": ["(A) cat", "(C) dog", "(D) eel"], "answer": "C"}
    assert first(gap)[2] == first(gap, PLAIN, PLAIN)[2] == "dog"
    with pytest.raises(kl.KappaLensError, match="'B' is outside"):
        first(gap | {"answer": "B"})


@pytest.mark.parametrize("options", [["(A) x", "(C) y", "z"], ["(A) x", "(A) y", "(B) z"]])
def test_broken_labels_are_not_read_by_place(options):
    good = PLAIN | {"options": ["(A) v", "(B) w"]}
    with pytest.raises(kl.KappaLensError, match=r"row 1: .*repeated or incomplete"):
        first({"question": "Who?", "options": options, "answer": "B"}, good, good)


@pytest.mark.parametrize("text", ["Who? (A) x (B) y (D) z", "Who?\nA. x\nB. y\nB. z\nC. w"])
def test_no_option_is_swallowed_by_another(text):
    good = {"question": "How? (A) v (B) w", "answer": "A"}
    with pytest.raises(kl.KappaLensError, match=r"row 1: .*without a gap"):
        first({"question": text, "answer": "A"}, good)


@pytest.mark.parametrize(
    ("question", "options"),
    [
        ("If (C) holds, what follows?", " (A) x (B) y"),
        ("C. elegans is what?", "\nA. x\nB. y"),
        ("Key:\nA: rain\nB: sun\nC: fog\nA & B", "\n(A) x\n(B) y"),
        ("Key:\nA. rain\nB. sun\nC. fog\nA & B", "\nChoices:\nA. x\nB. y"),
    ],
)
def test_the_questions_own_letters_are_not_options(question, options):
    assert first({"question": question + options, "answer": "B"}) == (question, ("x", "y"), "y")


@pytest.mark.parametrize(
    ("text", "options", "answer", "expected"),
    [
        ("Who?\nA. x\nB. y\nAnswer:", [" A", " B"], 0, (("x", "y"), "x")),
        ("Who? (A) x (B) y", ["(B)", "(A)"], 0, (("y", "x"), "y")),
        ("Who?\nB. y\nA. x", ["a", "b"], "b", (("x", "y"), "y")),
        ("Who?\n1. x\n2. y", ["1", "2"], "2", (("x", "y"), "y")),
    ],
)
def test_bare_labels_point_into_the_text(text, options, answer, expected):
    assert first({"question": text, "options": options, "answer": answer}) == ("Who?", *expected)


def test_letters_that_are_the_real_options_stay():
    for text in ("Which letter is first?", "Listen.\nA: Hello.\nB: Bye.\nWho greets?"):
        record = {"question": text, "options": ["A", "B"], "answer": "A"}
        assert first(record) == (text, ("A", "B"), "A")


@pytest.mark.parametrize(
    "text", ["How many bark?\n1. cat\n2. dog", "Steps:\n1. mix\n2. bake\nThe steps number"]
)
def test_numbers_that_count_a_list_stay(text):
    record = {"question": text, "options": ["1", "2"], "answer": "A"}
    assert first(record) == (text, ("1", "2"), "1")


def test_bare_labels_that_point_nowhere_are_a_bad_row():
    good = {"question": "How?\nA. x\nB. y", "options": ["A", "B"], "answer": "A"}
    with pytest.raises(kl.KappaLensError, match=r"row 1: .*labels that its text does not list"):
        first(good | {"options": ["A", "B", "C"]}, good, good)


def test_an_option_that_names_others_still_names_the_same_ones():
    record = {"question": "Who?", "options": ["(A) x", "(C) y", "(B) z", "(D) A and B"]}
    assert first(record | {"answer": "B"}) == ("Who?", ("x", "z", "y", "A and B"), "z")
    options = ("(A) and (B)", "(C) and (D)", "(B) only")
    record = {"question": "Which hold?", "options": options, "answer": "B"}
    assert first(record, PLAIN, PLAIN) == ("Which hold?", options, "(C) and (D)")


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Who?\nA : cat\nB : dog\nC : eel"},
        {"question": "Who?\nA: cat\nB:dog\nC : eel"},
        {"question": "Who?", "options": ["A : cat", "B : dog", "C : eel"]},
    ],
)
def test_a_space_may_come_before_the_colon(record):
    assert first(record | {"answer": "B"}) == ("Who?", ("cat", "dog", "eel"), "dog")


@pytest.mark.parametrize("options", [("1 : 2", "2 : 3"), ("a : b", "b : a"), ("Pro Choice", "No")])
def test_ratios_and_words_are_no_part_of_a_label(options):
    expected = ("Which?", options, options[0])
    assert first({"question": "Which?", "options": options, "answer": "A"}) == expected
    assert first({"question": "Which? A. {} B. {}".format(*options), "answer": "A"}) == expected


@pytest.mark.parametrize("options", ["A.猫 B.狗 C.鱼", "A．猫B．狗C．鱼", "（A）猫（B）狗（C）鱼"])
def test_chinese_needs_no_space_before_a_label(options):
    question = "维生素A、维生素B之外，谁会叫？"
    record = {"question": question + options, "answer": "B"}
    assert first(record) == (question, ("猫", "狗", "鱼"), "狗")
