import math

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch

from kappa_lens.maths.options import agreement, divergence
from kappa_lens.maths.subspaces import (
    compare,
    linear_cka,
    orthonormal,
    principal_angles,
    readout_basis,
)


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape))


@pytest.mark.parametrize("seed", range(3))
def test_angles_agree_with_scipy(seed):
    first, second = normal(20, 3, seed=seed), normal(20, 4, seed=seed + 10)
    expected = np.degrees(scipy.linalg.subspace_angles(first, second))[::-1]
    np.testing.assert_allclose(principal_angles(orthonormal(first), orthonormal(second)), expected)


def test_a_softmax_over_k_options_reads_k_minus_one_directions():
    weight = normal(10, 4)
    shifted = weight + normal(10, 1, seed=1)
    assert readout_basis(weight, 3).shape == (10, 2)
    assert principal_angles(readout_basis(weight, 3), readout_basis(shifted, 3)).max() < 1e-4


def test_cka_agrees_with_its_definition_by_gram_matrices():
    first, second = normal(30, 2) + 4, normal(30, 3, seed=1)
    second[:, 0] += first[:, 1]
    centring = np.eye(30) - 1 / 30
    k, m = (centring @ (x @ x.T).numpy() @ centring for x in (first, second))
    expected = (k * m).sum() / math.sqrt((k * k).sum() * (m * m).sum())
    assert linear_cka(first, second) == pytest.approx(expected)


def test_an_empty_subspace_has_no_angle():
    empty = readout_basis(torch.zeros(5, 3), 3)
    assert np.isnan(compare(empty, orthonormal(normal(5, 2)), normal(9, 5))).all()


def test_kld_puts_the_model_first_and_ignores_empty_slots():
    model, probe = (
        torch.tensor([[0.7, 0.3, 0], [0.1, 0.2, 0.7]]),
        torch.tensor([[0.4, 0.6, 0], [0.2, 0.2, 0.6]]),
    )
    expected = scipy.special.rel_entr(model.numpy(), probe.numpy()).sum(-1).mean()
    assert divergence(model.log() + 5, probe.log()) == pytest.approx(expected, rel=1e-4)
    assert agreement(model, probe) == 0.5
