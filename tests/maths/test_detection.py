import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from kappa_lens.maths.detection import accuracy_by_coverage, auroc, auroc_lead


def test_auroc_matches_scikit_learn_with_ties_and_clusters():
    rng = np.random.default_rng(0)
    wrong = rng.integers(2, size=300)
    scores, clusters = (wrong + rng.normal(size=300)).round(), rng.integers(7, 90, 300).tolist()
    estimate, low, high = auroc(scores, wrong, clusters, 0)
    assert estimate == pytest.approx(roc_auc_score(wrong, scores))
    assert estimate - 0.1 < low < estimate < high < estimate + 0.1
    assert auroc_lead(scores, -scores, wrong, clusters, 0).value == pytest.approx(2 * estimate - 1)


def test_coverage_answers_the_least_doubted_first_and_splits_ties():
    curve = accuracy_by_coverage([0.9, 0.1, 0.5, 0.5], [1, 0, 0, 1])
    assert curve[[4, 9, 14, 19]].tolist() == pytest.approx([1, 0.75, 2 / 3, 0.5])


def test_a_perfect_ranking_of_a_few_is_no_certainty():
    wrong = np.arange(100) < 10
    assert auroc(wrong, wrong, range(100), 0) == pytest.approx((1, 0.7, 1))
    assert auroc(np.ones(100), wrong, range(100), 0) == pytest.approx((0.5, 0.2, 0.8))
    assert auroc_lead(wrong, wrong + 1, wrong, range(100), 0) == pytest.approx((0, -0.3, 0.3))
