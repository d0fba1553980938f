"""A study's numbers, each worked out again by the plainest route."""

import itertools
from functools import cache
from unittest.mock import patch

import pytest
import tiny
import torch
from scipy import stats

import kappa_lens as kl
from kappa_lens.study.selection import choose


@pytest.fixture(scope="module")
def one_fold_edits(model_folder):
    """Gives a study of two folds, in which only the numbered one makes an edit."""
    model = kl.load_model(model_folder, device="cpu")

    @cache
    def run(editing_fold):
        folds = itertools.count()

        def choose_for_kappa(results, base, clusters):
            if len(results) == 1 or results[0] is not base:  # another method's candidates
                return choose(results, base, clusters)
            if next(folds) != editing_fold:
                return base
            # Not the one that kappa-3 chooses for itself.
            three = [each for each in results[1:] if len(each.settings["layers"]) == 3]
            own_choice = choose(three, base, clusters)
            return next(each for each in three if each is not own_choice)

        settings = {"alphas": [1, 3], "betas": [1], "first_layers": [0], "baselines": []}
        with (
            patch("kappa_lens.study.selection.choose", choose_for_kappa),
            pytest.warns(kl.KappaLensWarning),
        ):
            return kl.run_study(model, tiny.questions(24), folds=2, **settings, **tiny.NO_EXTRAS)

    return run


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_the_side_effect_on_text_puts_the_unedited_model_first(model):
    inputs, settings = [], {"alphas": [3], "betas": [0], "baselines": [], "progress": False}
    with model.embed.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        study = kl.run_study(model, tiny.questions(16), portable=False, **settings)
    tokens = next(rows for rows in inputs if "The ferry left" in model.tokenizer.decode(rows[0]))
    with torch.no_grad():
        before = model(tokens)[:, 1:].softmax(-1)
        with study.edits["kappa-3"].applied(model, start=1):
            after = model(tokens)[:, 1:].softmax(-1)
    found = study.methods.set_index("name")["text_kl"]["kappa-3"]
    assert found == pytest.approx(stats.entropy(before, after, axis=-1).mean(), rel=1e-4)


def test_coordinates_after_the_edit_are_at_its_target(one_fold_edits):
    study = one_fold_edits(0)
    kappa = study.kappa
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


def test_the_sweep_marks_the_setting_of_the_saved_edit_and_no_other(one_fold_edits):
    study = one_fold_edits(0)
    (row,) = study.sweep.query("chosen_overall").to_dict("records")
    assert (row["fold"], row["n_layers"], row["alpha"]) == (0, 3, study.kappa.alpha)
    assert not row["chosen"]
    (ring,) = kl.figures.layer_sweep(study.sweep).select_traces({"name": "Chosen in a fold"})
    assert ring.y == (row["accuracy"],)
    assert "is empty" not in " ".join(study.warnings)


def test_a_saved_edit_that_is_empty_while_other_folds_edit_is_called_out(one_fold_edits, tmp_path):
    study = one_fold_edits(1)
    study.write_report(tmp_path)
    assert not kl.load_edit(tmp_path / "kappa.safetensors").layers
    assert "KAPPA made an edit in 1 of 2 folds, but none in the first" in " ".join(study.warnings)
    assert "no edit in the first fold" in " ".join(str(study).split())
    assert set(study.coordinates["stage"]) == {"before"}

    first, second = study.methods.set_index("name")["fold_settings"]["kappa"]
    assert (first, second["layers"]) == ({}, [0, 1, 2])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<small>fold 1: no edit</small><small>fold 2: layers\u00a00–2" in page
