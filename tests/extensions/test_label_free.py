"""A hook plants the right option: at its own token, and by slot where the model ignores it."""

import json
import random
from dataclasses import replace

import pandas as pd
import pytest
import tiny
from command import main

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
SETTINGS = tiny.NO_EXTRAS | {"alphas": [3], "betas": [0], "first_layers": [2]}
WORDS = [w for q in kl.load_questions("demo") if len(w := q.options[q.answer]) == 5]


def make_questions(counts=(3,), total=90):
    rng, made = random.Random(0), []
    for index in range(total):
        options = rng.sample(WORDS, counts[index % len(counts)])
        answer = rng.randrange(len(options))
        made.append(kl.Question(f"Which is {options[answer]}?", options, answer))
    return made


def plant(residual, hook):
    """Of a study's questions it reads the text, never the key."""
    for row, prompt in zip(residual, hook.ctx["prompts"], strict=True):
        question = prompt.question
        for slot, option in enumerate(prompt.order):
            is_general = str(question.id).startswith("general")
            is_right = (
                option == question.answer
                if is_general
                else question.options[option] in question.text
            )
            row[-1, 6 * slot : 6 * slot + 6] = 2.0 * is_right
            if prompt.option_ends:
                row[prompt.option_ends[slot], :12] = 20.0 * is_right


def run(model, questions, **settings):
    settings = SETTINGS | {"baselines": ["cyclic", "pride"], "label_free": True} | settings
    return kl.run_study(
        model, questions, fwd_hooks=[("blocks.1.hook_resid_post", plant)], **settings
    )


@pytest.fixture(scope="module")
def keyed(model):
    return run(model, make_questions())


def test_planted_knowledge_is_found_and_used_without_labels(keyed):
    rows = keyed.methods.set_index("name")
    assert rows.loc["label_free_probe", "accuracy"] > 0.95
    assert rows.loc["kappa-label-free", "gain"] > 0.8 * rows.loc["kappa-1", "gain"] > 0.1
    leads = {row["over"]: row["gain"] for row in keyed.results["comparisons"]}
    behind = rows.loc["kappa-label-free", "accuracy"] - rows.loc[["cyclic", "pride"], "accuracy"]
    assert leads.pop("knowledge_probe") == pytest.approx(
        rows.loc["kappa", "accuracy"] - rows.loc["knowledge_probe", "accuracy"]
    )
    assert leads == pytest.approx(behind.to_dict())
    assert keyed.kappa is keyed.edits["kappa-label-free"]


@pytest.mark.parametrize("key", ["scrambled", "absent", "test only"])
def test_the_answer_key_has_no_effect_on_the_edit(model, keyed, key):
    rng, tested = random.Random(1), set(keyed.predictions["id"])

    def answer(index, question):
        if key == "scrambled":
            return rng.randrange(3)
        return question.answer if key == "test only" and str(index) in tested else None

    study = run(model, [replace(q, answer=answer(i, q)) for i, q in enumerate(make_questions())])
    assert tiny.content(study.kappa) == tiny.content(keyed.kappa)
    assert study.predictions["kappa-label-free"].equals(keyed.predictions["kappa-label-free"])
    found, expected = (
        s.methods.set_index("name")["accuracy"]["kappa-label-free"] for s in (study, keyed)
    )
    assert {"absent": pd.isna(found), "test only": found == expected, "scrambled": found < 0.6}[key]


@pytest.mark.exhaustive
def test_mixed_counts_and_pinned_questions_all_get_a_guess(model):
    questions = make_questions(counts=(3, 4), total=120)
    questions[:6] = [replace(q, options=[*q.options, "None of the above"]) for q in questions[:6]]
    study = run(model, questions)
    assert study.methods.set_index("name")["accuracy"]["label_free_probe"] > 0.9


def test_guesses_that_follow_a_kind_of_option_are_called_out(model, keyed):
    questions = [
        replace(q, text=f"Is {index} other?", options=["other", *q.options[1:]])
        for index, q in enumerate(make_questions())
    ]
    assert any("words alone predict" in warning for warning in run(model, questions).warnings)
    assert not any("words alone predict" in warning for warning in keyed.warnings)


def test_the_command_takes_a_file_without_answers(model_folder, tmp_path, capsys):
    rows = [[q.text, *q.options] for q in make_questions(counts=(2,), total=30)]
    pd.DataFrame(rows, columns=["question", "A", "B"]).to_csv(tmp_path / "q.csv", index=False)
    flags = ["run", "--model", str(model_folder), "--data", str(tmp_path / "q.csv")]
    assert main([*flags, "--out", str(tmp_path)]) == 1
    assert main([*flags, "--out", str(tmp_path), "--label-free"]) == 0
    assert "Without answers" in " ".join(capsys.readouterr().out.split())
    results = json.loads((tmp_path / "results.json").read_text())
    assert {(row["accuracy"], row["gain"]) for row in results["methods"]} == {(None, None)}
    assert pd.read_csv(tmp_path / "predictions.csv")["kappa-label-free"].isin([0, 1]).all()
    assert pd.read_csv(tmp_path / "doubt.csv")["doubt"].between(0, 1).all()
    saved = kl.Kappa.load(tmp_path / "kappa.safetensors").settings
    assert {row["name"]: row["settings"] for row in results["methods"]}["kappa-label-free"] == saved


def test_blank_answers_and_an_unanswered_split_are_kept_when_allowed(tmp_path):
    (tmp_path / "train.csv").write_text("question,A,B\nUp?,sky,soil\n")
    (tmp_path / "test.csv").write_text("question,A,B,answer\nWet?,sand,sea,B\nHot?,sun,ice,\n")
    found = {q.text: q.answer for q in kl.load_questions(tmp_path, allow_unanswered=True)}
    assert found == {"Up?": None, "Wet?": 1, "Hot?": None}


def test_folds_score_only_the_answered_questions(model):
    questions = make_questions(total=60)
    questions[1:] = [replace(question, answer=None) for question in questions[1:]]
    study = run(model, questions, folds=2)
    assert study.methods.set_index("name")["accuracy"]["knowledge_probe"] == 1
    assert study.layers["knowledge_accuracy"][1] == 1


def test_an_edit_that_cannot_help_is_declined(model, tmp_path):
    unkeyed = [replace(question, answer=None) for question in make_questions(total=40)]
    study = run(model, unkeyed, alphas=[-3])
    assert not study.kappa.hooks()
    study.write_report(tmp_path)


def test_any_orders_will_do(model):
    study = run(model, make_questions(), prompt_format=kl.PromptFormat(orders=2))
    assert study.methods.set_index("name")["accuracy"]["label_free_probe"] > 0.9
