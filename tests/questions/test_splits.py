from collections import Counter, defaultdict

import pytest

import kappa_lens as kl
from kappa_lens._origin import digest, select_split
from kappa_lens._questions.splits import assign_splits, count_overlap, cross_validation


def made(count, **fields):
    return [
        kl.Question(f"Q{i}", ["x", "y"], 0, **{k: of(i) for k, of in fields.items()})
        for i in range(count)
    ]


def counts(questions):
    return Counter(question.split for question in questions)


def test_splits_are_seeded_and_in_proportion():
    first, again, other = (assign_splits(made(100), seed) for seed in (0, 0, 1))
    assert first == again != other
    assert counts(first) == {"train": 50, "validation": 20, "test": 30}


@pytest.mark.parametrize("seed", range(5))
def test_groups_and_duplicates_stay_on_one_side(seed):
    twins = [kl.Question(f" q{i} ", ["Y", "x"], 1) for i in range(0, 60, 3)]
    split = assign_splits([*made(60, group=lambda i: str(i // 3)), *twins], seed)
    sides = defaultdict(set)
    for question in split:
        sides[int(question.text.strip()[1:]) // 3].add(question.split)
    assert {len(side) for side in sides.values()} == {1}
    assert count_overlap(split) == 0


def test_a_sources_splits_are_kept_and_validation_is_cut_from_training():
    split = assign_splits(made(100, split=lambda i: "train" if i < 70 else "test"), 0)
    assert counts(split[:70]) == {"train": 50, "validation": 20}
    assert counts(split[70:]) == {"test": 30}


def test_a_source_with_no_training_split_gives_up_part_of_its_largest():
    split = assign_splits(made(100, split=lambda i: "validation" if i < 20 else "test"), 0)
    assert counts(split) == {"validation": 20, "train": 50, "test": 30}


def test_overlap_in_a_sources_splits_is_counted():
    questions = made(6, split=lambda i: "train" if i < 3 else "test", group=lambda i: str(i % 5))
    assert count_overlap(questions) == 1


def test_every_question_is_tested_once_and_groups_never_straddle():
    plans = cross_validation(made(60, group=lambda i: str(i // 2)), folds=5, seed=0)
    assert [splits.count("test") for splits in zip(*plans, strict=True)] == [1] * 60
    assert all(plan[::2] == plan[1::2] and "validation" in plan for plan in plans)


def test_held_out_questions_are_those_that_nothing_was_fitted_on():
    questions = made(10, id=str)
    origin = {
        "fitted_on": {
            "train": list(map(digest, questions[:4])),
            "validation": [digest(questions[9])],
        }
    }
    assert select_split(questions, "test", [origin]) == questions[4:9]
    assert select_split(questions, "validation", [origin]) == questions[9:]
    marked = made(10, id=str, split=lambda i: "test" if i > 6 else "train")
    with pytest.warns(kl.KappaLensWarning, match="1 test questions were fitted on"):
        assert select_split(marked, "test", [origin]) == marked[7:9]
