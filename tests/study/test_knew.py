"""Whole studies of tasks that the model cannot have known."""

import random

import pytest
import tiny
import torch
import transformers

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
QUICK = {"alphas": [3], "betas": [0], "baselines": ["cyclic"], "progress": False}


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
def test_a_rule_that_the_labels_teach_is_not_knowledge(model_folder, seed):
    questions = made_up_rule("lucky words", WORDS, seed)
    study = kl.run_study(kl.load_model(model_folder), questions, **QUICK)
    assert study.methods.set_index("name")["accuracy"]["option_probe"] > 0.9
    assert answers_of(study)["gap"] == "yes"
    assert answers_of(study)["knew"] == "no"


@pytest.mark.slow
def test_an_untrained_model_knows_nothing(tmp_path):
    torch.manual_seed(0)
    fresh = transformers.AutoModelForCausalLM.from_config(tiny.hugging_face().config)
    for part in (fresh, tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    study = kl.run_study(kl.load_model(tmp_path), kl.load_questions("demo", limit=120), **QUICK)
    assert answers_of(study)["knew"] in ("no", "unclear", "not checked")
    assert not study.results["knew"]["said"]
