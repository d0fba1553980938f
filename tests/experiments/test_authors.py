"""`protocol="paper:authors"`, against the published configurations and hooks written by hand."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import tiny
import torch
from scipy import stats
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.study import protocols
from kappa_lens.study.protocols import protocol_format

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
QUESTIONS = tuple(tiny.questions(12))
ONCE = kl.PromptFormat(orders=1)


def run(model, name="mine", prompt_format=ONCE, **settings):
    settings = tiny.NO_EXTRAS | {"baselines": [], "prompt_format": prompt_format} | settings
    return kl.run_study(
        model, kl.QuestionSet(QUESTIONS, name), protocol="paper:authors", **settings
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "Meta-Llama-3.1-8B-Instruct"
    return kl.load_model(tiny.save(folder, num_hidden_layers=32), device="cpu")


@pytest.fixture(scope="module")
def truthful(llama):
    return run(llama, "truthfulqa")


def test_a_published_configuration_is_followed(truthful):
    prompt = truthful.results["prompt"]
    assert prompt.endswith("assistant\nThe correct answer is (")
    assert "\n(1) " in prompt
    layers = [truthful.edits[f"kappa-{count}"].layers for count in (1, 3, 6)]
    assert layers == [[18], [18, 19, 20], [18, 19, 20, 21, 22, 23]]
    notes = " ".join(truthful.results["warnings"])
    assert "authors' configuration" in notes
    assert "the paper's rule" not in notes


def test_published_layers_may_have_a_gap_and_the_users_own_settings_win(llama):
    study = run(llama, "bbh-nlp", replace(ONCE, symbols="wxyz"))
    assert study.edits["kappa-3"].layers == [18, 22, 23]
    assert "Answer: (w) or Answer: (x)" in study.results["prompt"]
    assert run(llama, "bbh-nlp", first_layers=[2]).edits["kappa-3"].layers == [2, 3, 4]


def test_the_symbols_are_as_many_as_in_the_22_configurations():
    choices = [choice for sets in protocols._CONFIGURATIONS.values() for choice in sets.values()]
    assert Counter(choice.symbols[0] for choice in choices) == {"A": 9, "1": 9, "Q": 3, "i": 1}
    assert {len(choice.layers) for choice in choices} == {6}


def test_the_last_tokens_change_is_added_from_the_header_on(llama, truthful, tmp_path):
    truthful.edits["kappa-3"].save(tmp_path / "kappa.safetensors")
    edit, test = kl.Kappa.load(tmp_path / "kappa.safetensors"), truthful.activations.split("test")
    prompt = test.prompts[0]
    # The tiny tokenizer splits "assistant", whose last token ends the header.
    assert llama.tokenizer.decode(prompt.tokens[-edit.span :]) == "istant\nThe correct answer is ("

    def by_hand(residual, hook):
        count = len(prompt.option_ids)
        change = edit.change(residual[0, -1], layer=hook.layer(), n_options=count)
        residual[0, -edit.span :] += change

    hooks = [(f"blocks.{layer}.hook_resid_post", by_hand) for layer in edit.layers]
    expected = tiny.last_logits(llama, prompt.tokens, hooks)[list(prompt.option_ids)]
    assert_close(tiny.option_logits(llama, prompt, edit), expected, atol=2e-5, rtol=0)
    at_last = replace(edit, span=1)
    assert (tiny.option_logits(llama, prompt, at_last) - expected).abs().max() > 2e-4

    masses = [
        tiny.last_logits(llama, p.tokens, edit.hooks(n_options=len(p.option_ids)))
        .softmax(-1)[list(p.option_ids)]
        .sum()
        for p in test.prompts
    ]
    replayed = truthful.methods.set_index("name").loc["kappa-3", "option_mass"]
    assert replayed == pytest.approx(torch.stack(masses).mean().item(), rel=2e-5)


def test_otherwise_the_best_balanced_format_is_chosen_without_test_questions(model_folder, runs):
    model = kl.load_model(model_folder)  # the tiny HookedTransformer is lopsided in every format
    given = replace(ONCE, instruction="Choose.")
    study = run(model, prompt_format=given)
    chosen = kl.PromptFormat(**study.kappa.origin["prompt_format"])
    tried = [prompt for prompt in runs if not prompt.text.endswith(chosen.answer_prefix)]
    asked = list({p.question.id: p.question for p in tried}.values())
    assert {question.id for question in asked} == set(study.results["splits"]["train"])

    def entropy(prompt_format):
        rows = kl.collect(model, asked, prompt_format=prompt_format, fast=False, progress=False)
        return stats.entropy(rows.option_logits.argmax(-1).bincount())

    every = product(("ABCD", "1234", "QKEU"), ("Answer: (", "The correct answer is ("))
    entropies = [entropy(replace(given, symbols=s, answer_prefix=p)) for s, p in every]
    assert min(entropies) < max(entropies) - 0.01
    assert entropy(chosen) == pytest.approx(max(entropies))


@pytest.mark.exhaustive
def test_only_the_papers_recipe_edits_the_whole_reply(model):
    subject = kl.experiments.Subject(
        model, QUESTIONS, protocol="paper:authors", prompt_format=ONCE, progress=False
    )
    assert subject._kappa("paper").span > 1 == subject._kappa("default").span
    accuracies = kl.experiments.main(subject).query("method == 'kappa-6'")["accuracy"].tolist()
    assert kl.experiments.transfer(subject)["accuracy"].tolist() == accuracies
    assert run(model).methods.set_index("name").loc["kappa-6", "accuracy"] == accuracies[0]


def test_reasoning_is_refused(model):
    with pytest.raises(kl.KappaLensError, match="drop --reasoning"):
        run(model, prompt_format=kl.PromptFormat(reasoning=4))


def test_on_qwen_one_token_is_edited_and_the_departures_are_named(tmp_path):
    study = run(kl.load_model(tiny.save(tmp_path / "Qwen2.5-tiny", "qwen2")))
    assert study.edits["kappa-1"].span == 1
    assert any("differ from the authors' code" in note for note in study.warnings)


def test_gsm8k_and_pubmedqa_have_the_authors_orders():
    for data, orders in {"gsm8k": 8, "pubmedqa": 8, "arc-challenge": 1}.items():
        assert protocol_format("paper:authors", data, None).orders == orders
        assert protocol_format("paper", data, None).orders == 1
