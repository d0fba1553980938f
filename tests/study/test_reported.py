"""A study's numbers, each worked out again by the plainest route."""

import pytest
import tiny
import torch
from scipy import stats

import kappa_lens as kl


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_the_side_effect_on_text_puts_the_unedited_model_first(model):
    inputs, settings = [], {"alphas": [3], "betas": [0], "baselines": [], "progress": False}
    with model.embed.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        study = kl.run_study(model, tiny.questions(16), portable=False, **settings)
    tokens = inputs[-1]
    assert "The ferry left" in model.tokenizer.decode(tokens[0])
    with torch.no_grad():
        before = model(tokens)[:, 1:].softmax(-1)
        with study.edits["kappa-3"].applied(model, start=1):
            after = model(tokens)[:, 1:].softmax(-1)
    found = study.methods.set_index("name")["text_kl"]["kappa-3"]
    assert found == pytest.approx(stats.entropy(before, after, axis=-1).mean(), rel=1e-4)


def test_coordinates_after_the_edit_are_at_its_target(study):
    kappa = study.kappa if study.kappa.layers else study.edits["kappa-1"]
    test, (reader, *_), (step, *_) = study.activations.split("test"), kappa.readers, kappa.steps
    expected = {"before": [], "after": []}
    for row, (answer, k) in enumerate(zip(test.answers, test.n_options, strict=True)):
        knowledge = reader.knowledge.logits(test.layer(reader.layer)[row])[:k]
        target = kappa.alpha * knowledge + kappa.beta * (knowledge - knowledge.mean()).sign()
        prediction = step.prediction.logits(test.layer(step.layer)[row])[:k]
        for stage, logits in (("before", prediction), ("after", target)):
            expected[stage].append((logits[answer] - logits.mean()).item())
    for stage, rows in study.coordinates.groupby("stage"):
        assert rows["prediction"].tolist() == pytest.approx(expected[stage], abs=1e-3)
