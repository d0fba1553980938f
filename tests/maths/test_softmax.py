import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.maths.options import centered, centered_features, slot_mask
from kappa_lens.maths.softmax import PENALTIES, Examples, fit_shared, fit_softmax


def sample(rows, width, seed=0, sites=1):
    """Correlated features of very different scales, far from zero, like a residual stream."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(sites, rows, width))
    labels = (latent[0, :, :3] + rng.normal(size=(rows, 3))).argmax(-1)
    mixed = latent + 0.5 * latent.sum(-1, keepdims=True)
    return mixed * np.geomspace(0.01, 100, width) + 5, labels


def examples(features, targets, counts=None):
    targets = torch.eye(3)[targets] if targets.ndim == 1 else torch.as_tensor(targets).float()
    counts = torch.full((len(targets),), 3) if counts is None else counts
    return Examples(torch.as_tensor(features).float(), targets[None], slot_mask(counts, 3)[None])


def referee(penalty, rows):
    classifier = LogisticRegression(C=1 / (rows * penalty), tol=1e-10, max_iter=10_000)
    return make_pipeline(StandardScaler(), classifier)


@pytest.mark.parametrize(("rows", "width"), [(300, 12), (40, 90)])
@pytest.mark.parametrize("penalty", [1.0, 0.01, 0.001])
def test_agrees_with_scikit_learn_at_every_site(rows, width, penalty):
    features, labels = sample(rows + 50, width, sites=2)
    train = examples(features[:, :rows], labels[:rows])
    probes, _, _ = fit_softmax(train, train, [penalty])
    for site, at_site in enumerate(features):
        expected = (
            referee(penalty, rows).fit(at_site[:rows], labels[:rows]).predict_proba(at_site[rows:])
        )
        found = probes[site, 0].logits(torch.tensor(at_site[rows:])).softmax(-1)
        np.testing.assert_allclose(found, expected, atol=0.02)
        assert np.abs(found.numpy() - expected).mean() < 0.003


@pytest.mark.parametrize("n_axes", [None, 1, 8, 500])
@pytest.mark.parametrize(("rows", "rank"), [(150, 30), (150, 4), (6, 30)])
def test_a_shared_vector_agrees_with_scipy_whatever_axes_it_is_solved_in(rows, rank, n_axes):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(rows, 3, rank))
    by_option = torch.tensor(latent @ (rng.normal(size=(rank, 30)) + 2))
    counts = torch.tensor(rng.integers(2, 4, rows))
    valid = slot_mask(counts, 3).numpy()
    labels = np.where(valid, latent[..., 0] + rng.normal(size=(rows, 3)), -np.inf).argmax(-1)
    differences = centered_features(by_option, counts)
    assert_close(differences, centered(by_option.mT, counts[:, None]).mT)

    flat = differences.transpose(0, 1).flatten(0, 1)
    train = examples(flat[None], labels, counts)
    (vector,), _, _ = fit_shared(train, train, [0.03], n_axes)

    scale = flat.numpy().std(0)

    def objective(weight):
        logits = np.where(valid, differences.numpy() / scale @ weight, -np.inf)
        losses = logsumexp(logits, -1) - logits[np.arange(rows), labels]
        return losses.mean() + 0.03 / 2 * weight @ weight

    np.testing.assert_allclose(
        vector.numpy() * scale, minimize(objective, np.zeros(30)).x, atol=0.01
    )


def test_soft_labels_equal_weighted_copies():
    (features,), _ = sample(120, 8)
    soft = torch.tensor(features[:, 5:] / features[:, 5:].std(0)).softmax(-1).numpy()
    train = examples(features[None], soft)
    probes, _, _ = fit_softmax(train, train, [0.01])
    expected = referee(0.01, 120).fit(
        features.repeat(3, 0),
        np.tile(range(3), 120),
        logisticregression__sample_weight=soft.ravel(),
    )
    found = probes[0, 0].logits(torch.tensor(features)).softmax(-1)
    np.testing.assert_allclose(found, expected.predict_proba(features), atol=5e-3)


def test_the_penalty_is_the_one_with_the_lowest_validation_loss():
    (features,), labels = sample(200, 40)
    train, validation = (examples(features[None, s], labels[s]) for s in np.s_[:100, 100:])
    _, loss, penalty = fit_softmax(train, validation)
    fits = [referee(p, 100).fit(features[:100], labels[:100]) for p in PENALTIES]
    losses = [log_loss(labels[100:], fit.predict_proba(features[100:])) for fit in fits]
    assert penalty.item() == pytest.approx(PENALTIES[np.argmin(losses)])
    assert loss.item() == pytest.approx(min(losses), abs=2e-3)


def test_an_empty_slot_is_not_a_wrong_answer():
    # All slots are equally likely where they exist, so masking must give equal biases.
    labels = np.array([0, 1] * 60 + [0, 1, 2] * 10)
    counts = torch.tensor([2] * 120 + [3] * 30)
    train = examples(np.ones((1, 150, 4)), labels, counts)
    probes, _, _ = fit_softmax(train, train)
    assert_close(probes.bias, torch.zeros(1, 1, 3), atol=1e-2, rtol=0)


def test_features_that_vary_by_rounding_alone_get_no_weight():
    labels = np.arange(90) % 3
    features = 7 + 1e-6 * np.eye(3)[labels][None]
    probes, _, _ = fit_softmax(examples(features, labels), examples(features, labels))
    assert probes.weight.abs().max() == 0


def test_probes_are_the_same_when_memory_allows_one_layer_at_a_time(
    activations, probes, monkeypatch
):
    monkeypatch.setattr("kappa_lens.probing.fitting._FEATURES_A_FIT", 1)
    apart, together = (
        fitted.knowledge[2].logits(activations.layer(2), activations.n_options).softmax(-1)
        for fitted in (kl.fit_probes(activations, progress=False), probes)
    )
    torch.testing.assert_close(apart, together, atol=5e-3, rtol=0)
