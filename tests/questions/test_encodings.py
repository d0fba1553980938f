"""Bytes become the text that was typed."""

import pytest

import kappa_lens as kl

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
QUIZZES = [
    ("cp1251", ["Какой город является столицей России?", "Москва", "Казань"]),
    ("koi8-r", ["Какая река самая длинная в Европе?", "Волга", "Днепр"]),
    ("gbk", ["中国的首都是哪个城市？", "北京", "上海"]),
    ("big5", ["台灣最高的山是哪一座？", "玉山", "雪山"]),
    ("shift_jis", ["日本の首都はどこですか。", "東京", "大阪"]),
    ("cp949", ["한국의 수도는 어디입니까?", "서울", "부산"]),
    ("cp1250", ["Jakie miasto jest stolicą Polski?", "Warszawa", "Łódź"]),
    ("cp1252", ["Quelle est la capitale de la Suède ?", "Stockholm", "Genève"]),
    ("cp1252", ["Who’s at the café?", "Ann", "Bob"]),
]


def quiz(cells):
    return f"question,A,B,answer\n{','.join(cells)},A\n"


def cells_of(question):
    return [question.text, *question.options]


@pytest.mark.parametrize(("encoding", "cells"), QUIZZES, ids=[name for name, _ in QUIZZES])
def test_a_code_page_is_recognised_and_named(write, encoding, cells):
    path = write(quiz(cells).encode(encoding))
    with pytest.warns(kl.KappaLensWarning, match="is not UTF-8 and was read as"):
        assert cells_of(kl.load_questions(path)[0]) == cells
    assert kl.load_questions(path, encoding=encoding).warnings == ()


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("option", ["é", "苹果 ∀ 😀", "a+b-c +AGE-"])
def test_unicode_needs_no_warning(write, encoding, option):
    cells = ["Which of these is the name of a fruit?", option, "the other one"]
    questions = kl.load_questions(write(quiz(cells).encode(encoding)))
    assert (cells_of(questions[0]), questions.warnings) == (cells, ())


def test_a_first_accent_may_come_late(write):
    content = quiz(["Why " * 60_000, "x", "y"]) + "Where?,café,y,A\n"
    assert kl.load_questions(write(content))[1].options[0] == "café"


def test_a_given_encoding_is_never_replaced(write):
    path = write(quiz(["これは、猫です。", "x", "y"]).encode("shift_jis"))
    for wrong in ("utf-8", "no-such-encoding", "hex"):
        with pytest.raises(kl.KappaLensError, match=f"is not {wrong} text.*--encoding"):
            kl.load_questions(path, encoding=wrong)
    for spelling in ("Shift_JIS", "shift-jis", "sjis", "cp932"):
        assert kl.load_questions(path, encoding=spelling)[0].text == "これは、猫です。"
