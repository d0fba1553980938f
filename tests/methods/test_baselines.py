"""Each baseline against a slow, literal version of its paper's formula."""

import random

import numpy as np
import pytest
import tiny
import torch
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
BARE = tiny.NO_EXTRAS | {"alphas": [1], "betas": [0]}


def reported(study, name):
    """Each test prompt with that method's probabilities, in the order shown."""
    prompts, stored = study.activations.split("test").prompts, study.predictions
    pairs = zip(prompts, stored[f"{name}_probabilities"], strict=True)
    return [(prompt, np.array(found)[prompt.order]) for prompt, found in pairs]


def chosen(study, name):
    return study.methods.set_index("name")["settings"][name]


def shown(rows, row):
    return softmax(rows.option_logits[row, : rows.n_options[row]].numpy())


def test_caa_adds_the_mean_right_minus_wrong_residual_after_the_users_turn(model, study):
    caa = study.edits["caa"]
    name, differences = f"blocks.{caa.layer}.hook_resid_post", []
    for prompt in study.activations.split("train").prompts:
        answered = torch.tensor([[*prompt.tokens, token] for token in prompt.option_ids])
        at_symbol = list(model.run_with_cache(answered, names_filter=name)[1][name][:, -1])
        right = at_symbol.pop(prompt.answer)
        differences.append(torch.stack([right - wrong for wrong in at_symbol]).mean(0))
    vector = torch.stack(differences).mean(0)
    assert_close(caa.vector, vector, atol=1e-4, rtol=1e-3)

    prompt = study.activations.prompts[0]
    end_of_turn = prompt.tokens.index(model.tokenizer.eos_token_id)

    def add(residual, hook):
        residual[:, end_of_turn:] += caa.multiplier * vector

    expected = tiny.last_logits(model, prompt.tokens, [(name, add)])
    assert_close(
        tiny.last_logits(model, prompt.tokens, caa.hooks()), expected, atol=1e-3, rtol=1e-3
    )


def test_dola_contrasts_with_each_prompts_most_distant_early_layer(tmp_path):
    model = kl.load_model(tiny.save(tmp_path, num_hidden_layers=10))
    referee = tiny.hugging_face(num_hidden_layers=10).requires_grad_(False)
    study = kl.run_study(model, tiny.questions(40), baselines=["dola"], **BARE)
    assert study.sweep.query("method == 'dola'")["early_layers"].tolist() == [[1, 3], [5, 7]]
    exits, picked = [layer + 1 for layer in chosen(study, "dola")["early_layers"]], set()
    for prompt, found in reported(study, "dola"):
        output = referee(torch.tensor([prompt.tokens]), output_hidden_states=True)
        final, states = softmax(output.logits[0, -1].numpy()), output.hidden_states
        early = {
            j: softmax(referee.lm_head(referee.model.norm(states[j][0, -1])).numpy()) for j in exits
        }
        picked.add(layer := max(exits, key=lambda j: jensenshannon(final, early[j])))
        expected = softmax(np.log(final / early[layer])[list(prompt.option_ids)])
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert len(picked) == 2


def test_cyclic_averages_each_option_over_its_rotations(study):
    test = study.activations.split("test")
    for row, (prompt, found) in enumerate(reported(study, "cyclic")):
        count, first = len(prompt.option_ids), row - prompt.rotation
        expected = [
            np.mean([shown(test, first + r)[(option - r) % count] for r in range(count)])
            for option in prompt.order
        ]
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_pride_divides_by_the_mean_prior_over_symbols(study):
    assert study.sweep.query("method == 'pride'")["share"].tolist() == [0.05, 0.2, 1]
    train, test = map(study.activations.split, ("train", "test"))
    firsts = [row for row, prompt in enumerate(train.prompts) if prompt.rotation == 0]
    random.Random(0).shuffle(firsts)
    sample, changed = firsts[: round(chosen(study, "pride")["share"] * len(firsts))], 0
    for row, (prompt, found) in enumerate(reported(study, "pride")):
        count = len(prompt.option_ids)
        priors = [
            softmax(np.mean([np.log(shown(train, first + r)) for r in range(count)], axis=0))
            for first in sample
            if train.n_options[first] == count
        ]
        debiased, changed = shown(test, row) / np.mean(priors or [1], axis=0), changed + len(priors)
        np.testing.assert_allclose(found, debiased / debiased.sum(), atol=1e-5)
    assert changed


def test_recalibration_is_logistic_regression_on_the_option_logits(model):
    def hint(logits, hook):
        for row, prompt in zip(logits, hook.ctx["prompts"], strict=True):
            row[-1, prompt.option_ids[prompt.answer]] += 0.5

    settings = {"baselines": ["recalibration"], "fwd_hooks": [("unembed.hook_out", hint)]}
    study = kl.run_study(model, kl.load_questions("demo", limit=24), **settings | BARE)
    train, test = map(study.activations.split, ("train", "test"))
    penalty = chosen(study, "recalibration")["penalty"]
    classifier = LogisticRegression(C=1 / (len(train) * penalty), tol=1e-8, max_iter=1000)
    seen, unseen = (r.option_logits - r.option_logits.mean(-1, keepdim=True) for r in (train, test))
    expected = make_pipeline(StandardScaler(), classifier).fit(seen, train.answers)
    found = np.stack([probabilities for _, probabilities in reported(study, "recalibration")])
    assert found.std() > 0.05
    np.testing.assert_allclose(found, expected.predict_proba(unseen), atol=5e-3)
