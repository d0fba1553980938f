"""Each baseline against a slow, literal version of its paper's formula."""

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
from kappa_lens._methods import debiasing
from kappa_lens._methods.dola import Dola
from kappa_lens._edits import Training
from kappa_lens._engine.model import Model


@pytest.fixture
def training(activations, probes):
    return Training(activations.split("train"), activations.split("validation"), probes, 0)


def shown(rows, row, logits=None):
    logits = rows.option_logits if logits is None else logits
    return softmax(logits[row, : rows.n_options[row]].numpy())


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
    rows = kl.collect(model, tiny.questions(10), progress=False)
    candidates = Dola(Model(model).lens)(Training(rows, rows, None, 0))
    picked = set()
    for candidate, exits in zip(candidates, [(2, 4), (6, 8)], strict=True):
        scores = candidate.score(rows)
        for row, prompt in enumerate(rows.prompts):
            output = referee(torch.tensor([prompt.tokens]), output_hidden_states=True)
            final = softmax(output.logits[0, -1].numpy())
            early = {
                j: softmax(
                    referee.lm_head(referee.model.norm(output.hidden_states[j][0, -1])).numpy()
                )
                for j in exits
            }
            picked.add(layer := max(exits, key=lambda j: jensenshannon(final, early[j])))
            expected = softmax(np.log(final / early[layer])[list(prompt.option_ids)])
            np.testing.assert_allclose(shown(rows, row, scores), expected, atol=1e-3)
    assert len(picked) > 2


def test_cyclic_averages_each_option_over_its_rotations(activations, training):
    scores = debiasing.cyclic(training)[0].score(activations)
    for row, prompt in enumerate(activations.prompts):
        count, first = len(prompt.option_ids), row - prompt.rotation
        expected = [
            np.mean([shown(activations, first + r)[(option - r) % count] for r in range(count)])
            for option in prompt.order
        ]
        np.testing.assert_allclose(shown(activations, row, scores), expected, atol=1e-6)


def test_pride_divides_by_the_mean_prior_over_symbols(activations, training):
    candidates = debiasing.pride(training)
    assert [candidate.settings["share"] for candidate in candidates] == [0.05, 0.2, 1]
    scores, train = candidates[-1].score(activations), training.train
    for row, count in enumerate(activations.n_options.tolist()):
        priors = [
            softmax(np.mean([np.log(shown(train, first + r)) for r in range(count)], axis=0))
            for first, prompt in enumerate(train.prompts)
            if prompt.rotation == 0 and len(prompt.option_ids) == count
        ]
        debiased = shown(activations, row) / np.mean(priors, axis=0)
        np.testing.assert_allclose(
            shown(activations, row, scores), debiased / debiased.sum(), atol=1e-5
        )


def test_recalibration_is_logistic_regression_on_the_option_logits():
    rng = np.random.default_rng(0)
    answers = rng.integers(3, size=400)
    logits = np.eye(3)[answers] + rng.normal(size=(400, 3)) + [0, 4, 0]
    rows = kl.Activations.from_tensors(torch.zeros(400, 1, 1), answers, torch.tensor(logits))
    train, validation, test = map(rows.split, ("train", "validation", "test"))
    (candidate,) = debiasing.recalibration(Training(train, validation, None, 0))
    classifier = LogisticRegression(C=1 / (len(train) * candidate.settings["penalty"]), tol=1e-8)
    seen, unseen = (r.option_logits - r.option_logits.mean(-1, keepdim=True) for r in (train, test))
    expected = (
        make_pipeline(StandardScaler(), classifier).fit(seen, train.answers).predict_proba(unseen)
    )
    np.testing.assert_allclose(candidate.score(test).softmax(-1), expected, atol=5e-3)
