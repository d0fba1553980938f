"""Probes, gap and geometry on activations where the truth is planted."""

import math
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
from scipy import stats
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.probing.fitting import fit_layers


def planted(angle, rows=3000, seed=0):
    """Layer 0 is noise. In layer 1, two label vectors are read along directions `angle` apart."""
    generator = torch.Generator().manual_seed(seed)
    residuals = torch.randn(rows, 2, 8, generator=generator)
    axes = torch.linalg.qr(torch.randn(8, 8, generator=generator)).Q.T
    known, said = (
        axes[0],
        math.cos(math.radians(angle)) * axes[0] + math.sin(math.radians(angle)) * axes[1],
    )
    answers, predictions = (residuals[:, 1] @ direction > 0 for direction in (known, said))
    return kl.Activations.from_tensors(residuals, answers, predictions), axes


def fit(activations, **settings):
    return kl.fit_probes(activations, progress=False, **settings)


@pytest.mark.filterwarnings("ignore:.*read as one subspace")
@pytest.mark.parametrize("angle", [20, 55, 90])
def test_planted_subspaces_give_back_their_angle_cka_and_agreement(angle):
    activations, axes = planted(angle)
    probes = fit(activations)
    assert probes.best_layer == 1
    geometry = kl.measure_geometry(
        probes, activations, against={"second": axes[1], "plane": axes[:2]}
    )
    found, gap = geometry.iloc[1], kl.measure_gap(probes, activations)
    assert found["mean_angle"] == pytest.approx(angle, abs=2.5)
    assert found["cka"] == pytest.approx(math.cos(math.radians(angle)) ** 2, abs=0.06)
    assert found["prediction_second_angle"] == pytest.approx(90 - angle, abs=2.5)
    assert found["knowledge_plane_angle"] < 2.5
    assert gap["agr"][1] == pytest.approx(1 - angle / 180, abs=0.04)
    assert gap["knowledge_accuracy"].tolist() == pytest.approx([0.5, 0.99], abs=0.04)
    assert gap["prediction_accuracy"][1] > 0.97


def test_the_bands_bracket_chance_and_the_probes_own_reliability():
    activations, _ = planted(55)
    found = kl.measure_geometry(fit(activations), activations, bands=True).iloc[1]
    # In 8 dimensions, 95% of random lines lie 45° to 89.3° from a given one.
    assert found["null_angle_low"] == pytest.approx(45, abs=8)
    assert found["null_angle_high"] == pytest.approx(89, abs=2)
    assert 0 < found["ceiling_angle_low"] < found["ceiling_angle_high"] < 6
    assert found["ceiling_cka_low"] > 0.98 > found["null_cka_high"]


def test_label_vectors_may_have_different_numbers_of_classes():
    residuals = torch.randn(2000, 1, 6, generator=torch.Generator().manual_seed(0))
    activations = kl.Activations.from_tensors(
        residuals, residuals[:, 0, 5] > 0, residuals[:, 0, :4].argmax(-1)
    )
    probes = fit(activations)
    gap = kl.measure_gap(probes, activations).iloc[0]
    assert min(gap["knowledge_accuracy"], gap["prediction_accuracy"]) > 0.95
    assert gap["chance"] == 0.5
    assert kl.measure_geometry(probes, activations)["mean_angle"][0] > 85


def test_soft_labels_find_a_direction_that_hard_labels_cannot():
    residuals = torch.randn(600, 1, 5, generator=torch.Generator().manual_seed(0))
    always_b = torch.stack([0.3 * residuals[:, 0, 2], torch.full((600,), 3.0)], dim=1)
    activations = kl.Activations.from_tensors(residuals, residuals[:, 0, 0] > 0, always_b)
    soft, hard = (
        fit(activations, recipe=r).prediction[0].weight @ torch.tensor([1.0, -1])
        for r in ("default", "paper")
    )
    assert_close(soft, torch.tensor([0, 0, 0.3, 0, 0]), atol=0.01, rtol=0)
    assert hard.abs().max() < 0.01


def test_heads_are_probed_one_by_one():
    z = torch.randn(500, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    activations = kl.Activations.from_tensors(
        z, z[:, 1, 2, 0] > 0, z[:, 0, 1, 0] > 0, hook_point="z"
    )
    probes = fit(activations)
    gap = kl.measure_gap(probes, activations).set_index(["layer", "head", "hook_point"])
    assert gap["knowledge_accuracy"].idxmax() == (1, 2, "z")
    assert gap["prediction_accuracy"].idxmax() == (0, 1, "z")
    assert len(kl.measure_geometry(probes, activations, bands=True)) == 6


def test_fitting_layers_together_equals_fitting_them_apart(activations, probes):
    labels = activations.answers, activations.option_logits
    layer = activations.layer(2)
    alone = kl.Activations.from_tensors(layer[:, None], *labels, splits=activations.splits)
    apart, together = (
        probe.logits(layer, activations.n_options).softmax(-1)
        for probe in (fit(alone).knowledge[0], probes.knowledge[2])
    )
    assert_close(apart, together, atol=5e-3, rtol=0)


def test_a_users_own_cache_gives_what_collect_gives(model):
    collected = kl.collect(model, tiny.questions(8), hook_point="mlp_out", progress=False)
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, collected.tokens)), True)
    last = torch.tensor([len(row) - 1 for row in collected.tokens])
    _, cache = model.run_with_cache(tokens)
    groups = [prompt.question.id for prompt in collected.prompts]
    cached = kl.Activations.from_cache(
        cache,
        collected.answers,
        collected.option_logits,
        hook_point="mlp_out",
        position=last,
        groups=groups,
    )
    assert_close(cached.residuals, collected.residuals, atol=1e-4, rtol=1e-4)
    assert cached.clusters == collected.clusters
    assert cached.n_options.tolist() == collected.n_options.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(4, 3), [0] * 4, [0] * 4), r"\[prompt, layer, d\]"),
        ((torch.zeros(4, 1, 3), [0] * 3, [0] * 4), "answers has 3 entries but there are 4"),
        ((torch.zeros(2, 1, 3), ["A", "B"], [0, 1]), "whole numbers"),
        ((torch.zeros(2, 1, 3), [0, 1], [0.5, 1]), "whole numbers"),
        ((torch.zeros(2, 1, 3), [0, 2], torch.zeros(2, 2)), "column for every answer"),
    ],
)
def test_bad_tensors_are_named(arguments, message):
    with pytest.raises(kl.KappaLensError, match=message):
        kl.Activations.from_tensors(*arguments)


def test_mismatched_input_is_named(probes, activations):
    with pytest.raises(kl.KappaLensError, match="same model and hook point"):
        kl.measure_gap(probes, planted(0, rows=20)[0])
    with pytest.raises(kl.KappaLensError, match=r"have shape \[32, 2\]"):
        kl.measure_geometry(probes, activations, against=np.ones((32, 2)))
    with pytest.raises(kl.KappaLensError, match="Unknown recipe"):
        fit(activations, recipe="theirs")


def test_kld_puts_the_model_first(probes, activations):
    test = activations.split("test")
    model = test.option_logits.softmax(-1)
    knowledge = probes.knowledge[2].logits(test.layer(2), test.n_options)
    knowledge = (knowledge / probes.to_frame()["knowledge_temperature"][2]).softmax(-1)
    expected = stats.entropy(model.numpy(), knowledge.numpy(), axis=1).mean()
    assert kl.measure_gap(probes, activations)["kld"][2] == pytest.approx(expected, rel=1e-4)


def test_a_probes_scale_does_not_move_the_kld():
    """A penalty mostly scales a probe, and its steps between layers once showed in the KLD."""
    generator = torch.Generator().manual_seed(0)
    answers = torch.arange(900) % 3
    features = torch.randn(900, 3, generator=generator) + torch.eye(3)[answers]
    model_logits = torch.randn(900, 3, generator=generator)
    groups = torch.arange(900) // 3  # as rotations do, these keep the slots balanced
    rows = kl.Activations.from_tensors(features[:, None], answers, model_logits, groups=groups)
    curves = []
    for penalty in (1e-4, 1.0):
        with patch.object(fit_layers, "__defaults__", ([penalty], False)):
            probes = fit(rows)
        curves.append((probes.knowledge.weight.norm(), kl.measure_gap(probes, rows)["kld"][0]))
    (loose_norm, loose_kld), (tight_norm, tight_kld) = curves
    assert loose_norm > 3 * tight_norm
    assert loose_kld == pytest.approx(tight_kld, rel=0.02)


def test_the_test_split_plays_no_part_in_fitting(probes, activations):
    held_in = activations.select(sorted(activations.rows("train") + activations.rows("validation")))
    assert fit(held_in).to_frame().equals(probes.to_frame())
