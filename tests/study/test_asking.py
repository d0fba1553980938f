"""What the model says without labels, against slow and literal versions."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.engine.engine import Engine
from kappa_lens.study.controls.asking import Cloze, TrueFalse

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
QUICK = {"alphas": [1], "betas": [0], "baselines": [], "portable": False, "progress": False}


def ask(control, engine, questions):
    likelihoods = engine.likelihoods(control.prompts(engine.prompter, questions), "")
    return control.option_scores(questions, likelihoods)


def opening(model, request):
    messages = [{"role": "user", "content": request}]
    turn = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return f"{turn}Answer:"


def log_probability(model, request, reply):
    """One whole pass for each token of the reply."""
    asked, whole = (
        model.tokenizer.encode(opening(model, request) + end, add_special_tokens=False)
        for end in ("", f" {reply}")
    )
    return sum(
        tiny.last_logits(model, whole[:place]).log_softmax(-1)[whole[place]]
        for place in range(len(asked), len(whole))
    )


def cloze(model, question):
    return torch.stack([log_probability(model, question.text, o) for o in question.options])


def true_false(model, question):
    odds = []
    for option in question.options:
        request = f"{question.text}\nProposed answer: {option}\n"
        request += "Is the proposed answer correct? Reply Yes or No."
        odds.append(log_probability(model, request, "Yes") - log_probability(model, request, "No"))
    return torch.stack(odds)


def accuracy(study, score):
    """Over prompts, so that a question counts once for each of its rotations."""
    prompts = study.activations.split("test").prompts
    right = {p.question.id: score(p.question) for p in prompts if p.rotation == 0}
    return sum(right[p.question.id].argmax() == p.question.answer for p in prompts) / len(prompts)


@pytest.fixture(scope="module")
def asked(model):
    return kl.run_study(model, tiny.questions(32), extras=["true_false", "few_shot"], **QUICK)


@pytest.mark.parametrize(("kind", "family"), tiny.KINDS)
def test_cloze_is_each_options_log_probability(kind, family, tmp_path):
    model, questions = tiny.build(kind, family, tmp_path), tiny.questions(4)
    found = ask(Cloze, Engine(model, progress=False), questions)
    for number, question in enumerate(questions):
        expected = cloze(model, question)
        assert_close(found[number]["cloze_unnormalised"], expected, atol=1e-3, rtol=1e-4)
        lengths = torch.tensor([len(option) for option in question.options])
        assert_close(found[number]["cloze_per_character"], expected / lengths, atol=1e-3, rtol=1e-4)


def test_cloze_runs_a_question_once_for_all_its_options(model_folder, ran):
    question = kl.Question("Which is it? " * 10, ["the first", "the second", "no third", "four"], 0)
    engine = Engine(kl.load_model(model_folder), progress=False)
    ask(Cloze, engine, [question])
    once = len(engine.prompter.tokenizer.encode(opening(engine.model.raw, question.text)))
    # The check of packing against one plain prompt comes first.
    assert once < sum(shape.numel() for shape in ran[1:]) < 2 * once


@pytest.mark.slow
@pytest.mark.parametrize("chat", [True, False])
def test_cloze_matches_lm_evaluation_harness(model_folder, chat):
    lm_eval = pytest.importorskip("lm_eval")
    from datasets import Dataset, DatasetDict
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    model, shown = kl.load_model(model_folder), kl.PromptFormat(orders=1, chat=chat)
    study = kl.run_study(model, tiny.questions(60), prompt_format=shown, **QUICK)
    questions = [prompt.question for prompt in study.activations.split("test").prompts]
    start = model.tokenizer.bos_token * model.cfg.default_prepend_bos
    rows = [
        {"prompt": opening(model, q.text) if chat else f"{start}{q.text}\nAnswer:"}
        | {"options": list(q.options), "answer": q.answer}
        for q in questions
    ]
    task = {
        "task": "cloze",
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
    }
    referee = HFLM(tiny.hugging_face(), tokenizer=tiny.tokenizer(), add_bos_token=False)
    found = lm_eval.evaluate(referee, {"cloze": ConfigurableTask(config=task)}, bootstrap_iters=0)

    ours = ask(Cloze, Engine(model, shown, progress=False), questions)
    for scores, sample in zip(ours, found["samples"]["cloze"], strict=True):
        theirs = [value for value, _ in sample["filtered_resps"]]
        assert_close(scores["cloze_unnormalised"], torch.tensor(theirs), atol=1e-3, rtol=1e-4)
    for metric, name in (("acc", "unnormalised"), ("acc_norm", "per_character")):
        expected = found["results"]["cloze"][f"{metric},none"]
        assert study.controls[f"cloze_{name}_accuracy"] == pytest.approx(expected)


def test_true_or_false_is_the_log_odds_of_yes(model):
    questions = tiny.questions(4)
    found = ask(TrueFalse, Engine(model, progress=False), questions)
    for scores, question in zip(found, questions, strict=True):
        assert_close(scores["true_false"], true_false(model, question), atol=1e-3, rtol=1e-4)


def test_a_study_reports_those_scores_on_its_test_prompts(model, asked):
    for name, score in (("cloze_unnormalised", cloze), ("true_false", true_false)):
        expected = accuracy(asked, lambda question, score=score: score(model, question))
        assert asked.controls[f"{name}_accuracy"] == pytest.approx(expected)


def test_validation_decides_whether_cloze_is_normalised(model, asked):
    prompts = asked.activations.split("validation").prompts
    scores = {p.question.id: cloze(model, p.question) for p in prompts if p.rotation == 0}

    def right(power):
        return sum(
            (scores[q.id] / torch.tensor(list(map(len, q.options))) ** power).argmax() == q.answer
            for q in (prompt.question for prompt in prompts)
        )

    chosen = "unnormalised" if right(0) > right(1) else "per_character"
    assert asked.controls["cloze_accuracy"] == asked.controls[f"cloze_{chosen}_accuracy"]


def test_few_shot_is_a_plain_pass_after_answered_training_questions(tmp_path):
    model = kl.load_model(tiny.save(tmp_path, max_position_embeddings=1024))
    study = kl.run_study(model, tiny.questions(24), extras=["few_shot"], **QUICK)
    train, test = (study.activations.split(name).prompts for name in ("train", "test"))
    examples = []
    sample = random.Random(0).sample([p.question for p in train if p.rotation == 0], 5)
    for slot, question in enumerate(sample):
        options, right = list(question.options), question.options[question.answer]
        while options[slot % len(options)] != right:
            options.append(options.pop(0))
        examples.append(replace(question, options=options, answer=options.index(right)))
    questions, shown = [p.question for p in test if p.rotation == 0], kl.PromptFormat
    rows = kl.collect(model, questions, prompt_format=shown(examples=examples), progress=False)
    right = [tiny.option_logits(model, p).argmax() == p.answer for p in rows.prompts]
    assert study.controls["few_shot_accuracy"] == pytest.approx(sum(right) / len(right))


def test_a_short_context_holds_fewer_examples_and_the_study_says_so(asked):
    assert "few_shot_accuracy" in asked.controls
    assert any("room for only" in warning for warning in asked.warnings)
