"""Bytes become the text that was typed, however short the file."""

import warnings

import pytest

import kappa_lens as kl

WINDOWS_LETTERS = bytes(range(0x80, 0x100)).decode("cp1252", "ignore").replace("\xa0", "")
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def quiz(option):
    return f"q,A,B,key\nWhy?,{option},y,A"


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_a_single_accented_letter_survives(write, encoding):
    for letter in WINDOWS_LETTERS:
        with warnings.catch_warnings(action="ignore"):
            questions = kl.load_questions(write(quiz(letter).encode(encoding)))
        assert questions[0].options == (letter, "y")
        assert ("Windows-1252" in str(questions.warnings)) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_other_scripts_survive_with_and_without_a_mark(write, encoding, mark):
    path = write((mark + quiz("苹果 ∀ 😀")).encode(encoding))
    assert kl.load_questions(path)[0].options[0] == "苹果 ∀ 😀"


def test_another_encoding_is_named_and_never_guessed(write):
    path = write(quiz("これは、猫です。").encode("shift_jis"))
    for wrong in (None, "utf-8", "no-such-encoding"):
        with pytest.raises(kl.KappaLensError, match="--encoding"):
            kl.load_questions(path, encoding=wrong)
    for spelling in ("Shift_JIS", "shift-jis", "sjis", "cp932"):
        assert kl.load_questions(path, encoding=spelling)[0].options[0] == "これは、猫です。"
