"""The verdict "Did the model know?", and how the verdicts bear on each other."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
import transformers

import kappa_lens as kl
from kappa_lens.study.controls.robustness import Robustness
from kappa_lens.study.scores import Control, Scores
from kappa_lens.study.verdict.answers import Case, verdict
from kappa_lens.study.verdict.decomposition import GapDecomposition

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
QUICK = {"alphas": [3], "betas": [0], "baselines": ["cyclic"], "progress": False}
COUNT = 400
USUAL = {"base": 0.3, "knowledge_probe": 0.9, "kappa": 0.9, "cyclic": 0.3}
CONTROLS = ["choices_only", "untrained_model", "model_plus_shortcut", "shortcut", "cloze"]


def judged(texts=COUNT, **accuracies):
    """The verdict on methods with those accuracies. Controls are at chance unless named."""
    answers = torch.arange(COUNT) % 4
    questions = [kl.Question(f"Q{n % texts}", list("wxyz"), n % 4, id=n) for n in range(COUNT)]
    rows = replace(
        kl.Activations.from_tensors(torch.zeros(COUNT, 1, 1), answers, torch.zeros(COUNT, 4)),
        prompts=[kl.Prompt(question, 0, [0, 1, 2, 3], (), (), "") for question in questions],
        origin={"model": "made up"},
    )
    given = USUAL | dict.fromkeys([*CONTROLS, "other_format_blind"], 0.25) | accuracies
    given["other_format"] = given["cloze"]
    rank = torch.arange(COUNT) % texts / texts  # so that repeated texts are right together
    logits = {
        name if name in (*USUAL, "label_free_probe") else Control(name): torch.eye(4)[
            (answers + (rank >= share)) % 4
        ]
        for name, share in given.items()
    }
    scores, case = Scores(rows, logits, 0), Case("knowledge_probe", "kappa", ["kappa"], ["cyclic"])
    account = GapDecomposition(scores, "knowledge_probe", "cloze")
    found = verdict(scores, case, Robustness(), account)["answers"]
    return {item["key"]: item["answer"] for item in found}, account.record()


@pytest.mark.parametrize(
    ("accuracies", "answer", "said_held_taught"),
    [
        ({"cloze": 0.8}, "yes", (0.5, 0.1, 0)),
        ({"cloze": 0.45}, "partly", (0.15, 0.45, 0)),
        ({"cloze": 0.45, "untrained_model": 0.6}, "partly", (0.15, 0.15, 0.3)),
        ({"label_free_probe": 0.8}, "yes", (0, 0.6, 0)),
        ({"untrained_model": 0.9}, "no", (0, 0, 0.6)),
        ({"model_plus_shortcut": 0.9}, "no", (0, 0, 0.6)),
        ({}, "unclear", (0, 0.6, 0)),  # beating every control is not yet evidence
        ({"cloze": 0.8, "other_format_blind": 0.8}, "unclear", (0, 0.6, 0)),
        ({"cloze": 0.8, "texts": 5}, "unclear", (0, 0.6, 0)),
    ],
)
def test_only_a_witness_without_labels_shows_that_the_model_knew(
    accuracies, answer, said_held_taught
):
    answers, account = judged(**accuracies)
    assert list(answers)[-2:] == ["harm", "knew"]
    assert answers["knew"] == answer
    parts = account["said"], account["activations_only"], account["taught"]
    assert parts == pytest.approx(said_held_taught)
    assert sum(parts) == pytest.approx(account["gap"])


@pytest.mark.parametrize("rival", ["choices_only", "model_plus_shortcut", "cloze"])
def test_kappa_does_not_beat_the_cheaper_fixes_where_a_control_does_as_well(rival):
    assert judged()[0]["beats_baselines"] == "yes"
    assert judged(**{rival: 0.895})[0]["beats_baselines"] != "yes"


def test_without_a_clear_gap_nothing_is_closed_or_known():
    answers, _ = judged(knowledge_probe=0.305, cloze=0.6)
    assert answers["gap"] != "yes"
    assert not {"yes", "partly"} & set(answers.values())


def made_up_rule(kind, words, seed):
    """Rules that nothing in a model's training could tell it."""
    rng, questions = random.Random(seed), []
    lucky, others = (pool := rng.sample(words, 24))[:4], pool[4:]
    for number in range(120):
        if kind == "lucky words":
            text, options = f"Which is blicket {number}?", [rng.choice(lucky)]
            options += rng.sample(others, 2)
        else:  # each of four nonsense words stands for an option
            cue = number % 4
            text, options = f"What is a {['dax', 'wug', 'fep', 'toma'][cue]}?", [lucky[cue]]
            options += [rng.choice(lucky[:cue] + lucky[cue + 1 :]), rng.choice(others)]
            text += " " + rng.choice(others)
        questions.append(kl.Question(text, options, 0))
    return questions


WORDS = sorted({option for q in kl.load_questions("demo") for option in q.options})


def answers_of(study):
    return {item["key"]: item["answer"] for item in study.results["verdict"]["answers"]}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.exhaustive("[0]")
def test_a_rule_that_the_labels_teach_is_not_knowledge(model_folder, seed):
    questions = made_up_rule("lucky words", WORDS, seed)
    study = kl.run_study(kl.load_model(model_folder), questions, **QUICK)
    assert study.methods.set_index("name")["accuracy"]["option_probe"] > 0.9
    assert answers_of(study)["gap"] == "yes"
    assert answers_of(study)["knew"] == "no"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_untrained_model_knows_nothing(tmp_path):
    torch.manual_seed(0)
    fresh = transformers.AutoModelForCausalLM.from_config(tiny.hugging_face().config)
    for part in (fresh, tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    study = kl.run_study(kl.load_model(tmp_path), kl.load_questions("demo", limit=120), **QUICK)
    assert answers_of(study)["knew"] in ("no", "unclear")
    assert study.results["knew"]["said"] == 0
