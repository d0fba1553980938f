from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import tiny

import kappa_lens as kl

BARE = tiny.NO_EXTRAS | {"alphas": [1], "betas": [0], "baselines": []}


def made(count, **fields):
    return [
        kl.Question(f"Q{i}", ["x", "y"], 0, **{k: of(i) for k, of in fields.items()})
        for i in range(count)
    ]


@pytest.fixture
def split(model):
    def with_splits(questions, seed=0):
        rows = kl.collect(model, questions, seed=seed, progress=False)
        return [prompt.question for prompt in rows.prompts if prompt.rotation == 0]

    return with_splits


def counts(questions):
    return Counter(question.split for question in questions)


def test_splits_are_seeded_and_in_proportion(split):
    first, again, other = (split(made(100), seed) for seed in (0, 0, 1))
    assert first == again != other
    assert counts(first) == {"train": 50, "validation": 20, "test": 30}


@pytest.mark.parametrize("seed", range(5))
def test_groups_and_duplicates_stay_on_one_side(split, seed):
    twins = [kl.Question(f" q{i} ", ["Y", "x"], 1) for i in range(0, 60, 3)]
    sides = defaultdict(set)
    for question in split([*made(60, group=lambda i: str(i // 3)), *twins], seed):
        sides[int(question.text.strip()[1:]) // 3].add(question.split)
    assert {len(side) for side in sides.values()} == {1}


def test_a_sources_splits_are_kept_and_validation_is_cut_from_training(split):
    found = split(made(100, split=lambda i: "train" if i < 70 else "test"))
    assert counts(found[:70]) == {"train": 50, "validation": 20}
    assert counts(found[70:]) == {"test": 30}


def test_a_source_with_no_training_split_gives_up_part_of_its_largest(split):
    found = split(made(100, split=lambda i: "validation" if i < 20 else "test"))
    assert counts(found) == {"validation": 20, "train": 50, "test": 30}


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_every_question_is_tested_once_and_groups_never_straddle(model):
    fitted_on = []

    def spy(training):
        parts = training.train, training.validation
        fitted_on.append([{p.question.group for p in rows.prompts} for rows in parts])
        return [kl.Rescoring(lambda rows: rows.option_logits)]

    questions = made(30, group=lambda i: str(i // 2))
    study = kl.run_study(model, questions, folds=5, methods={"spy": spy}, **BARE)
    assert all(validation and train.isdisjoint(validation) for train, validation in fitted_on)
    uses = Counter(group for train, validation in fitted_on for group in train | validation)
    assert list(uses.values()) == [4] * 15
    assert len(study.predictions) == 60
    assert not any("earlier split" in warning for warning in study.warnings)


def test_held_out_questions_are_those_that_nothing_was_fitted_on(model):
    questions = made(10, id=str)
    splits = ["train"] * 4 + ["test"] * 5 + ["validation"]
    fitted = [replace(q, split=split) for q, split in zip(questions, splits, strict=True)]
    probes = kl.fit_probes(kl.collect(model, fitted, progress=False), progress=False)

    def asked(given, **settings):
        ids = set()
        note = (
            "hook_embed",
            lambda x, hook: ids.update(p.question.id for p in hook.ctx["prompts"]),
        )
        kl.evaluate(model, probes, given, fwd_hooks=[note], progress=False, **settings)
        return "".join(sorted(ids))

    assert asked(questions) == "45678"
    assert asked(questions, split="validation") == "9"
    with pytest.warns(kl.KappaLensWarning, match="1 test questions were fitted on"):
        assert asked(made(10, id=str, split=lambda i: "test" if i > 6 else "train")) == "78"
