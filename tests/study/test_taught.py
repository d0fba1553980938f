"""What the labels can teach without the model's knowledge."""

import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.engine import untrained
from kappa_lens.engine.engine import Engine
from kappa_lens.study.controls import combined

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
QUICK = {"alphas": [1], "betas": [0], "baselines": [], "portable": False, "progress": False}
WORDS = sorted({option for q in kl.load_questions("demo") for option in q.options})


def accuracy_at(activations, layer):
    """Of probes that are fitted by the public calls."""
    probes = kl.fit_probes(activations, progress=False)
    return kl.measure_gap(probes, activations)["knowledge_accuracy"][layer]


@pytest.fixture(scope="module")
def extended(model):
    extras = ["label_curve", "held_out_categories"]
    questions = [replace(q, category="xyz"[n % 3]) for n, q in enumerate(tiny.questions(60))]
    return kl.run_study(model, questions, extras=extras, **QUICK)


@pytest.mark.parametrize(("kind", "family"), tiny.KINDS)
@pytest.mark.exhaustive("llama", "qwen3_5", "gpt2", "mixtral")
def test_the_untrained_model_owes_nothing_to_the_trained_one(kind, family, tmp_path):
    model, questions = tiny.build(kind, family, tmp_path), tiny.questions(4)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    random_state = torch.get_rng_state()

    def residuals(seed):
        twin = Engine(model, progress=False).untrained(seed)
        return twin.collect(twin.prompts(questions)).residuals

    first = residuals(0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(dict(model.state_dict()), weights, atol=0, rtol=0)
    assert first[:, -1].std(0).min() > 0
    assert not torch.allclose(residuals(1), first)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)
    assert torch.equal(residuals(0), first)


def test_a_large_untrained_model_takes_a_fraction_of_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(untrained, "_SPARE_VALUES", 2**12)
    model = kl.load_model(tiny.save(tmp_path, num_hidden_layers=16))
    twin = Engine(model, progress=False).untrained(0).model.raw

    def storages(of):
        return {
            p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in of.parameters()
        }

    own = {at: size for at, size in storages(twin).items() if at not in storages(model)}
    assert sum(own.values()) < sum(storages(model).values()) / 10
    matrices = [block.mlp.W_in.flatten() for block in twin.blocks]
    assert (torch.stack(matrices).corrcoef() - torch.eye(16)).abs().max() < 0.15


def test_the_untrained_control_is_the_same_probe_at_its_best_layer(model, extended):
    twin = Engine(model, progress=False).untrained(0).model.raw
    questions = [p.question for p in extended.activations.prompts if p.rotation == 0]
    rows = kl.collect(twin, questions, fast=False, progress=False)
    early = kl.fit_probes(rows, progress=False).to_frame()[: extended.probes.best_layer + 1]
    tied = early[early["knowledge_accuracy"] == early["knowledge_accuracy"].max()]
    best = tied["knowledge_loss"].idxmin()
    assert extended.controls["untrained_model_accuracy"] == pytest.approx(accuracy_at(rows, best))


def test_a_model_that_cannot_be_rebuilt_costs_only_that_control(model, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("no such constructor")

    monkeypatch.setattr(untrained, "_fill", refuse)
    study = kl.run_study(model, tiny.questions(16), **QUICK)
    assert "untrained_model_accuracy" not in study.controls
    assert "cloze_accuracy" in study.controls
    assert "No untrained model of this shape could be run (no such" in " ".join(study.warnings)


def test_each_category_is_read_by_a_probe_that_never_saw_it(extended):
    rows, right = extended.activations, 0
    for category in "xyz":
        own = [prompt.question.category == category for prompt in rows.prompts]
        tested = [split == "test" for split in rows.splits]
        some = rows.select([a == b for a, b in zip(own, tested, strict=True)])
        right += accuracy_at(some, extended.probes.best_layer) * len(some.split("test"))
    expected = right / len(rows.split("test"))
    assert extended.controls["held_out_categories_accuracy"] == pytest.approx(expected)


def test_the_label_curve_refits_on_whole_questions_and_ends_at_the_real_probe(extended):
    curve = pd.DataFrame(extended.results["label_curve"]).set_index(["model", "questions"])
    rows, count = extended.activations, extended.results["questions"]["train"]
    assert list(curve.loc["trained"].index) == [8, 16, count]
    probe = extended.methods.set_index("name")["accuracy"]["knowledge_probe"]
    assert curve["accuracy"]["trained", count] == pytest.approx(probe)
    untrained_probe = extended.controls["untrained_model_accuracy"]
    assert curve["accuracy"]["untrained", count] == pytest.approx(untrained_probe)

    ids, found = extended.results["splits"]["train"], []
    for draw in range(3):
        left_out = set(ids) - set(random.Random(draw).sample(ids, 16))
        some = rows.select([prompt.question.id not in left_out for prompt in rows.prompts])
        found.append(accuracy_at(some, extended.probes.best_layer))
    assert curve["accuracy"]["trained", 16] == pytest.approx(np.mean(found))


def test_the_model_plus_the_shortcut_is_a_logistic_mix_fitted_on_validation(model, monkeypatch):
    seen, mix = {}, combined.with_model

    def spy(shortcut, fold):
        seen.update(shortcut=shortcut, mixed=mix(shortcut, fold))
        return seen["mixed"]

    monkeypatch.setattr(combined, "with_model", spy)
    rng = random.Random(0)
    options = [rng.sample(WORDS, 3) for _ in range(90)]
    questions = [  # the longest option is often the right one
        kl.Question(f"Q{n}?", shown, shown.index(max(shown, key=len)) if n % 4 else 0)
        for n, shown in enumerate(options)
    ]
    study = kl.run_study(model, questions, **QUICK)
    assert seen["shortcut"].stands_for == "longest_option"

    def features(rows):
        lengths = [[len(p.question.options[index]) for index in p.order] for p in rows.prompts]
        slots = np.broadcast_to(np.eye(3), (len(rows), 3, 3))
        stacked = np.dstack([rows.option_logits.numpy(), lengths, slots])
        return stacked - stacked.mean(1, keepdims=True)

    validation, test = map(study.activations.split, ("validation", "test"))
    fitted, scale = features(validation), features(validation).std((0, 1))

    def loss(weights):
        log_probabilities = log_softmax(fitted / scale @ weights, axis=1)
        right = log_probabilities[range(len(fitted)), validation.answers]
        return -right.mean() + 0.01 / 2 * weights @ weights

    expected = features(test) / scale @ minimize(loss, np.zeros(5)).x
    assert seen["mixed"].logits.numpy() == pytest.approx(expected, abs=0.02)
    # From our logits, since the two fits may break a near tie differently.
    right = (seen["mixed"].logits.argmax(1) == test.answers).double().mean().item()
    assert study.controls["model_plus_shortcut_accuracy"] == pytest.approx(right)
    assert right > 0.6
