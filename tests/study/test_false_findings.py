"""Believable numbers that would be wrong, and what is said in their place."""

import json
import random
import re
import warnings
from dataclasses import replace

import pandas as pd
import pytest
import tiny
import torch
from command import main, write_questions

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
BARE = tiny.NO_EXTRAS | {"alphas": [3], "betas": [0], "baselines": []}
WORDS = sorted({option for q in kl.load_questions("demo") for option in q.options})


@pytest.fixture(scope="module")
def bridge(model_folder):
    return kl.load_model(model_folder, device="cpu")


def answers(study):
    return {item["key"]: item["answer"] for item in study.results["verdict"]["answers"]}


def said(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call()
    return " ".join(str(warning.message) for warning in caught)


def right_answer_first(count):
    """Nothing in these tells the right option, but for its place in the file."""
    rng = random.Random(0)
    texts = (f"Which goes with {rng.choice(WORDS)}?" for _ in range(count))
    return [kl.Question(text, rng.sample(WORDS, 4), 0) for text in texts]


def unrotated(count):
    options = [
        [*q.options[:2], "All of the above", "None of the above"] for q in right_answer_first(count)
    ]
    return [kl.Question(f"Which is it, in case {n}?", shown, 1) for n, shown in enumerate(options)]


@pytest.mark.parametrize(
    ("orders", "make", "share"),
    [(1, right_answer_first, 1), (8, right_answer_first, 0.5), (None, unrotated, 1)],
)
def test_the_place_of_the_answer_is_no_knowledge(bridge, orders, make, share):
    questions, shown = make(150), kl.PromptFormat(orders=orders)
    study = kl.run_study(bridge, questions, prompt_format=shown, **BARE)
    assert study.methods.set_index("name")["gain_low"]["knowledge_probe"] > 0
    assert not {"yes", "partly"} & set(answers(study).values())
    assert "commonest slot" in study.results["verdict"]["answers"][0]["reason"]
    assert study.results["commonest_slot"] == share
    warning = f"always picking the commonest scores {share:.0%}, where chance is 25%"
    assert warning in " ".join(study.warnings)
    assert warning in said(lambda: kl.measure_gap(study.probes, study.activations))
    assert warning in said(lambda: kl.evaluate(bridge, study.probes, questions, progress=False))


def test_rotated_questions_leave_no_slot_ahead(study):
    assert study.results["commonest_slot"] == pytest.approx(study.results["chance"])
    assert "unbalanced" not in " ".join(study.warnings)


def paraphrased(splits=("train", "train", "train", "validation", "test")):
    """Each group keeps its answer in every wording, which a probe can learn by heart."""
    made = []
    for group, question in enumerate(right_answer_first(24)):
        for wording, split in enumerate(splits):
            text = f"{wording}. {question.text}"
            made.append(kl.Question(text, question.options, 0, group=f"g{group}", split=split))
    return made


def test_groups_that_are_all_in_both_training_and_test_give_no_finding(bridge):
    with pytest.raises(kl.KappaLensError, match="24 validation and 24 test questions have a dup"):
        kl.run_study(bridge, paraphrased(), **BARE)


def test_probes_warn_of_test_questions_whose_groups_they_were_fitted_on(bridge):
    first_wordings = paraphrased(["train"])
    fitted = [replace(q, split="validation") for q in first_wordings[:6]] + first_wordings[6:]
    probes = kl.fit_probes(kl.collect(bridge, fitted, progress=False), progress=False)
    reworded = [replace(q, split=None) for q in paraphrased([None, None])[1::2]]
    activations = kl.collect(bridge, reworded, progress=False)
    assert "or on members of their groups" in said(lambda: kl.measure_gap(probes, activations))


def test_splits_of_ones_own_tensors_that_divide_a_group_are_warned_of():
    labels, splits = [0, 1] * 3, ["train", "validation", "test"] * 2
    with pytest.warns(kl.KappaLensWarning, match="divide groups"):
        kl.Activations.from_tensors(
            torch.ones(6, 1, 2), labels, labels, splits=splits, groups=labels
        )


def reproduced(model_folder, tmp_path, questions, *flags):
    data = write_questions(tmp_path / "set.json", questions)
    flags = ["--experiments", "main", "--out", str(tmp_path / "out"), *flags]
    assert main(["reproduce", "--model", str(model_folder), "--data", data, *flags]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    claim = next(row for row in results["claims"] if row["claim"].startswith("KAPPA raises"))
    return claim, pd.read_csv(tmp_path / "out/main.csv").query("method == 'kappa-6'"), results


def test_a_reproduction_claims_no_gain_from_the_answers_place(model_folder, tmp_path):
    questions = unrotated(100)
    claim, rows, results = reproduced(model_folder, tmp_path, questions)
    assert rows[["gain_low", "agr_gain_low"]].min(axis=None) > 0
    assert "commonest slot" in claim["paper_recipe"]
    assert claim["verdict"] != "holds"
    assert any("unbalanced" in row["warning"] for row in results["warnings"])


def test_a_reproduction_refuses_a_test_split_of_duplicates(model_folder, tmp_path, capsys):
    questions = [
        replace(question, split=split)
        for split in ("train", "validation", "test")
        for question in right_answer_first(12)
    ]
    flags = ["--model", str(model_folder), "--out", str(tmp_path / "out")]
    data = write_questions(tmp_path / "set.json", questions)
    assert main(["reproduce", "--data", data, *flags]) == 1
    assert "nothing was written" in capsys.readouterr().err


class Overflow(kl.Edit):
    layers = (1,)

    def __init__(self, size):
        self.settings = {"size": size}

    def shift(self, layer, residual, n_options, state):
        # Only where there are two options, so that some prompts still have an answer.
        return (self.settings["size"] * (n_options == 2))[:, None, None].expand_as(residual)


def test_an_edit_that_overflows_has_no_score(model_folder, tmp_path):
    model = kl.load_model(model_folder, dtype="float16", device="cpu")
    methods = {
        "huge": lambda _: [Overflow(1e6)],
        "either": lambda _: [Overflow(1e6), Overflow(1.0)],
    }
    study = kl.run_study(model, tiny.questions(40), methods=methods, **BARE)
    rows = study.methods.set_index("name")
    assert rows.loc["huge", ["accuracy", "gain", "gain_low", "agr", "kld", "fixed"]].isna().all()
    assert rows.loc["either", "settings"] == {"size": 1.0}
    assert study.results["lead"]["baseline"] == "either"
    blank = study.predictions["huge"].isna()
    assert blank.tolist() == (study.predictions["options"].map(len) == 2).tolist()
    assert f"Under huge the model gave NaN or infinite logits on {blank.sum()} of" in " ".join(
        study.warnings
    )
    study.write_report(tmp_path)
    with pytest.warns(kl.KappaLensWarning, match="Under overflow the model gave NaN"):
        found = kl.evaluate(model, Overflow(1e6), tiny.questions(8), split=None, progress=False)
    assert found["accuracy"].isna().tolist() == [False, True]
    with pytest.raises(kl.KappaLensError, match="NaN or infinite values in float16"):
        kl.generate(model, Overflow(1e6), "Why?", max_new_tokens=2, progress=False)


def test_kappa_itself_may_overflow(model_folder):
    model = kl.load_model(model_folder, dtype="float16", device="cpu")
    study = kl.run_study(model, tiny.questions(16), recipe="paper", alphas=[1e9], progress=False)
    accuracy = study.methods.set_index("name")["accuracy"]
    assert accuracy[["kappa-1", "kappa-3", "kappa-6"]].isna().all()
    assert accuracy["kappa"] == accuracy["base"]
    assert "nan" not in json.dumps(study.results["verdict"]) + repr(study)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_label_free_headline_is_about_the_edit_that_the_study_hands_over(bridge, seed):
    settings = BARE | {"baselines": ["cyclic"], "label_free": True, "seed": seed}
    study = kl.run_study(bridge, tiny.questions(60), **settings)
    rows, summary = study.methods.set_index("name"), study.results["verdict"]["summary"]
    assert "abel-free KAPPA" in summary
    assert (f"{rows['accuracy']['kappa-label-free']:.1%} (" in summary) == bool(study.kappa.layers)
    lead = rows["accuracy"]["kappa-label-free"] - rows["accuracy"]["cyclic"]
    assert study.results["lead"]["gain"] == pytest.approx(lead)
    bold = re.findall(r'bold">\s*<td[^>]*>([\w-]+)', study._repr_html_())
    assert bold == (["kappa-label-free"] if study.kappa.layers else [])


def test_more_options_in_the_test_than_in_training_are_warned_of(bridge):
    splits = ["train"] * 8 + ["validation"] * 4 + ["test"] * 4
    questions = [
        replace(q, split=split, options=q.options[: 4 if split == "test" else 2])
        for q, split in zip(right_answer_first(16), splits, strict=True)
    ]
    study = kl.run_study(bridge, questions, **BARE)
    warning = "4 options, but no training question has more than 2"
    assert warning in " ".join(study.warnings)
    assert warning in said(lambda: kl.evaluate(bridge, study, progress=False))
    assert warning in said(lambda: kl.measure_gap(study.probes, study.activations))


def test_an_edit_that_overflows_in_one_fold_has_no_score(model_folder):
    model = kl.load_model(model_folder, dtype=torch.float16, device="cpu")
    sizes = iter([1.0, 1e6, 1.0])
    methods = {"once": lambda _: [Overflow(next(sizes))]}
    settings = tiny.NO_EXTRAS | {"baselines": [], "alphas": [1], "betas": [0]}
    with pytest.warns(kl.KappaLensWarning):
        study = kl.run_study(model, tiny.questions(30), methods=methods, folds=3, **settings)
    accuracies = study.methods.set_index("name")["accuracy"]
    assert accuracies.isna()["once"]
    assert accuracies.notna()["base"]
