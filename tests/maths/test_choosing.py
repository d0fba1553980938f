"""Choosing among the labels moves probability nowhere else."""

import math

import pytest
import torch
from torch.testing import assert_close

from kappa_lens.maths.labels import choose_among_labels

LABELS = torch.tensor([[0, 1, 2], [3, 4, 5]])


def chosen(logits, push, weight=1.0, **settings):
    edited = logits.double().clone()
    edited[LABELS] = choose_among_labels(logits, LABELS, push, weight, **settings)
    return edited


def test_a_known_answer():
    logits = torch.tensor([0.4, 0.2, 0.2, 0.02, 0.02, 0.02, 0.14]).log()
    found = chosen(logits, torch.tensor([1.0, 1.0, 5.0]).log()).exp()
    expected = [0.2, 0.1, 0.5, 0.06 / 7, 0.06 / 7, 0.3 / 7, 0.14]
    assert found.tolist() == pytest.approx(expected)


def test_labels_only_swap_where_they_would_pass_the_top_token():
    logits = torch.tensor([0.25, 0.2, 0.15, 0.03, 0.02, 0.01, 0.34]).log()
    found = chosen(logits, torch.tensor([0.0, -9.0, 9.0])).exp()
    assert found.tolist() == pytest.approx([0.2, 0.15, 0.25, 0.02, 0.01, 0.03, 0.34])


@pytest.mark.parametrize("cap", [math.inf, 4.0])
def test_totals_other_tokens_and_the_top_tokens_form_never_change(cap):
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        logits = 3.9 * torch.randn(9, generator=generator).tanh().double()
        push, weight = 3 * torch.randn(3, generator=generator), torch.rand(1, generator=generator)
        found = chosen(logits, push, weight.item(), cap=cap)
        assert found[6:].equal(logits[6:])
        assert_close(found[LABELS].logsumexp(-1), logits[LABELS].logsumexp(-1))
        assert min(found.argmax() // 3, 2) == min(logits.argmax() // 3, 2)
        assert found[LABELS].argmax(-1).equal((weight * logits[LABELS] + push).argmax(-1))
        assert found.abs().max() < cap


def test_scores_that_overflowed_change_nothing():
    logits = torch.arange(7.0)
    assert chosen(logits, torch.tensor([0, math.nan, 1])).equal(logits.double())
