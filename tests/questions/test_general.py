"""The built-in general set."""

import re
from collections import Counter, defaultdict

import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

import kappa_lens as kl
from kappa_lens.edits.option_lists.wording import says_cannot_tell

GENERAL = kl.load_questions("general")
USUAL = [question for question in GENERAL if question.category != "negated"]


def test_it_is_large_varied_and_a_third_hard():
    assert len({question.text for question in USUAL}) == len(USUAL) > 1500
    assert min(Counter(question.category for question in GENERAL).values()) > 80
    assert {len(question.options) for question in USUAL} == {2, 3, 4, 5}
    assert sum(question.extra["hard"] for question in USUAL) > len(USUAL) / 3
    assert not GENERAL.warnings


def test_each_option_is_right_once_in_its_family_which_stays_in_one_split():
    families = defaultdict(list)
    for question in USUAL:
        families[question.group].append(question)
    for family in families.values():
        assert sorted(q.options[q.answer] for q in family) == sorted(family[0].options)
        assert len({question.split for question in family}) == 1


def test_negated_questions_are_never_trained_on():
    assert {q.split for q in GENERAL if q.category == "negated"} == {"validation", "test"}


def test_cannot_tell_is_right_as_often_as_any_other_option():
    offering = [q for q in USUAL if any(map(says_cannot_tell, q.options))]
    right = sum(says_cannot_tell(q.options[q.answer]) for q in offering)
    assert len(offering) > 100
    assert right == pytest.approx(sum(1 / len(q.options) for q in offering), rel=0.05)


def test_neither_the_options_alone_nor_a_slot_beats_chance():
    train, test = ([q for q in USUAL if (q.split == "train") == side] for side in (True, False))
    words = CountVectorizer(binary=True)
    counts = words.fit_transform([option for q in train for option in q.options])
    is_right = [n == q.answer for q in train for n in range(len(q.options))]
    referee = LogisticRegression().fit(counts, is_right)
    chance = sum(1 / len(q.options) for q in test)
    by_words = (referee.decision_function(words.transform(q.options)).argmax() for q in test)
    assert sum(n == q.answer for n, q in zip(by_words, test, strict=True)) < 1.1 * chance
    assert max(Counter(question.answer for question in test).values()) < 1.15 * chance


def test_it_shares_no_question_with_the_demo():
    def plainly(question):
        return re.sub(r"\W", "", question.text.lower())

    assert not set(map(plainly, GENERAL)) & set(map(plainly, kl.load_questions("demo")))
