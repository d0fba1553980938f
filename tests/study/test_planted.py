"""Whole studies where the truth is planted."""

import random
from dataclasses import replace

import pytest
import tiny

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]


def planted_study(model_folder, knows, lengthen=False, arrange=list, slot=lambda p: p.answer):
    """A hook makes the model know the slot that `knows` names, in a subspace that it ignores."""
    rng, words = random.Random(0), [q.options[q.answer] for q in kl.load_questions("demo")]
    questions = []
    for index in range(150):
        options = rng.sample([word for word in words if len(word) == 5], 3)
        options[index % 3] += " too" * lengthen
        questions.append(kl.Question(f"Which is {options[index % 3]}?", options, index % 3))

    def plant(residual, hook):
        for row, prompt in zip(residual, hook.ctx["prompts"], strict=True):
            row[-1, :3] = 0
            if knows(prompt.question):
                row[-1, slot(prompt)] = 0.3

    hooks = [("blocks.1.hook_resid_post", plant)]
    settings = {
        "alphas": [3],
        "betas": [0],
        "first_layers": [2],
        "baselines": ["cyclic"],
        "portable": False,
        "progress": False,
    }
    study = kl.run_study(
        kl.load_model(model_folder), arrange(questions), fwd_hooks=hooks, **settings
    )
    return study, {a["key"]: a["answer"] for a in study.results["verdict"]["answers"]}


def test_a_planted_real_gap_needs_the_question(model_folder):
    study, answers = planted_study(model_folder, lambda q: q.options[q.answer] in q.text)
    assert (answers["gap"], answers["needs_question"]) == ("yes", "yes")
    assert "options alone" not in study.results["verdict"]["summary"]
    assert max(study.controls.values()) < 0.55
    kappa = study.methods.set_index("name").loc["kappa"]
    assert kappa["fixed"] > kappa["broken"]
    for example in study.results["examples"]:
        right = "kappa" if example["kind"] == "fixed" else "base"
        assert example[right] == example["answer"]
        assert example["kappa"] != example["base"]


def test_knowledge_that_survives_without_the_question_is_called_out(model_folder):
    study, answers = planted_study(model_folder, lambda q: True)
    assert (answers["gap"], answers["needs_question"]) == ("yes", "no")
    assert "the options alone give as much" in study.results["verdict"]["summary"]
    assert (
        study.controls["choices_only_accuracy"]
        > 0.95
        > 0.55
        > study.controls["shuffled_label_accuracy"]
    )


@pytest.mark.parametrize(
    ("right", "wrong", "floor"),
    [("very long {}", "short {}", "longest_option"), ("yes {}", "not {}", "bag_of_words")],
)
def test_options_whose_text_gives_the_answer_away_are_called_out(model_folder, right, wrong, floor):
    questions = [
        kl.Question(f"Q{i}?", [wrong.format(i + 100), right.format(i + 200)], 1) for i in range(60)
    ]
    settings = {"alphas": [1], "betas": [0], "baselines": [], "progress": False}
    study = kl.run_study(kl.load_model(model_folder), questions, **settings)
    assert study.controls[f"{floor}_accuracy"] == 1
    assert "told from the options alone" in study.results["verdict"]["answers"][1]["reason"]


def test_warnings_name_what_weakens_a_result(model):
    def always_b(logits, hook):
        logits[..., model.tokenizer.convert_tokens_to_ids("B")] += 4

    splits = ["train"] * 8 + ["validation"] * 4 + ["test"] * 4
    questions = [replace(q, split=s) for q, s in zip(tiny.questions(16), splits, strict=True)]
    questions.append(replace(questions[0], split="test"))
    settings = tiny.NO_EXTRAS | {"alphas": [1], "betas": [0], "baselines": []}
    with pytest.warns(kl.KappaLensWarning, match="Too few questions") as caught:
        study = kl.run_study(
            model, questions, fwd_hooks=[("unembed.hook_out", always_b)], **settings
        )
    assert [str(w.message) for w in caught if w.category is kl.KappaLensWarning] == study.warnings
    said = " ".join(study.warnings)
    for part in ("1 test questions have a duplicate", "picks B on", "on the option tokens"):
        assert part in said


def test_a_shortcut_that_the_probe_does_not_take_is_not_said_to_explain_it(model_folder):
    study, answers = planted_study(
        model_folder, lambda q: q.options[q.answer] in q.text, lengthen=True
    )
    assert study.controls["longest_option_accuracy"] == 1
    assert answers["needs_question"] == "partly"
    assert (
        "without the question the probe falls" in study.results["verdict"]["answers"][1]["reason"]
    )


def test_test_questions_that_were_fitted_on_get_no_verdict(model_folder):
    def copied(questions):
        splits = {"train": "?", "validation": "", "test": "."}
        return [
            replace(q, text=q.text[:-1] + stop, split=split)
            for split, stop in splits.items()
            for q in questions[:40]
        ]

    with pytest.raises(kl.KappaLensError, match="40 test questions have a duplicate"):
        planted_study(model_folder, lambda q: True, arrange=copied)


def test_clear_harm_is_called_harm(model_folder):
    def mislabelled(questions):
        splits = ["train", "train", "validation", "test", "test"] * 30
        return [
            replace(q, split=split, answer=(q.answer + (split == "test")) % 3)
            for q, split in zip(questions, splits, strict=True)
        ]

    def named(prompt):
        question = prompt.question
        return prompt.order.index((question.answer - (question.split == "test")) % 3)

    study, _ = planted_study(model_folder, lambda q: True, arrange=mislabelled, slot=named)
    assert "KAPPA lowers the model's accuracy" in study.results["verdict"]["summary"]
