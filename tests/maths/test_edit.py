import numpy as np
import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

from kappa_lens.edits.kappa import target_logits, write_matrices


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_the_edit_hits_its_centred_target_with_minimum_norm(seed, count):
    rng = np.random.default_rng(seed)
    weight, wanted = torch.tensor(rng.normal(size=(12, 5))), torch.tensor(rng.normal(size=5))
    weight -= weight.mean(-1, keepdim=True)  # as a fitted softmax is, which makes WᵀW singular
    edit = wanted @ write_matrices(weight)[count - 2]
    weight, wanted = weight[:, :count], wanted[:count]
    moved = edit @ weight
    assert_close(moved - moved.mean(), wanted - wanted.mean())
    shortest = scipy.linalg.lstsq((weight[:, 1:] - weight[:, :1]).T, wanted[1:] - wanted[0])[0]
    np.testing.assert_allclose(edit, shortest, atol=1e-9)


def test_a_probe_that_reads_nothing_gives_no_edit():
    assert write_matrices(torch.zeros(6, 3)).abs().max() == 0


def test_the_target_is_centred_over_the_real_options_before_its_sign_is_taken():
    knowledge = torch.tensor([[13.0, 10.5, 9.5, 99.0]])
    target = target_logits(knowledge, torch.tensor([3]), alpha=2, beta=10)
    assert target.tolist() == [[14, -11, -13, 0]]
