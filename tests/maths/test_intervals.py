from dataclasses import replace

import numpy as np
import pytest
import tiny
from scipy import stats

import kappa_lens as kl
from kappa_lens.maths.intervals import paired_interval, standard_error


def score_table(rng, n_clusters, base=0.45, gain=0.1):
    """Clusters of one to six prompts that share a difficulty and a response to the method."""
    clusters = np.repeat(np.arange(n_clusters), rng.integers(1, 7, n_clusters))
    before = base + rng.uniform(-0.2, 0.2, n_clusters)
    after = before + gain + rng.choice([-0.25, 0.25], n_clusters)
    right = [rng.random(len(clusters)) < p[clusters] for p in (before, after)]
    return right[1].astype(float) - right[0], clusters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_clusters", "tables", "lowest", "highest"), [(100, 2000, 0.93, 0.97), (10, 600, 0.95, 0.995)]
)
@pytest.mark.exhaustive("[10-")
def test_intervals_cover_a_planted_gain(n_clusters, tables, lowest, highest):
    rng = np.random.default_rng(0)
    intervals = [paired_interval(*score_table(rng, n_clusters), seed) for seed in range(tables)]
    assert lowest <= np.mean([low <= 0.1 <= high for _, low, high in intervals]) <= highest


def test_copies_within_a_cluster_add_no_certainty():
    differences = np.random.default_rng(0).choice([-1, 0, 1], 50)
    once = paired_interval(differences, range(50))
    assert paired_interval(differences.repeat(4), np.arange(50).repeat(4)) == pytest.approx(once)


def test_few_clusters_get_students_width():
    differences = np.random.default_rng(1).uniform(-0.9, 0.9, 8)
    _, low, high = paired_interval(differences, range(8))
    student = stats.ttest_1samp(differences, 0).confidence_interval()
    assert high - low == pytest.approx(student.high - student.low, rel=0.06)
    assert standard_error(differences, range(8)) == pytest.approx(stats.sem(differences))


def test_no_change_in_a_few_clusters_does_not_prove_no_change():
    assert paired_interval([0] * 40, np.arange(40) // 2) == (0, -0.15, 0.15)


def test_one_cluster_says_nothing():
    assert paired_interval([1, 1, 1], [7, 7, 7]) == (1, -1, 1)


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_intervals_resample_groups_and_not_prompts(model):
    questions = [replace(q, group=str(i // 2)) for i, q in enumerate(tiny.questions(48))]
    sweep = {"first_layers": [2], "alphas": [3], "betas": [0], "progress": False}
    study = kl.run_study(model, questions, baselines=["cyclic"], controls=False, **sweep)
    table = study.predictions
    right = table.eq(table["answer"], axis=0).astype(float)
    for row in study.methods.query("name in ('knowledge_probe', 'cyclic')").itertuples():
        expected = paired_interval(right[row.name] - right["base"], table["group"].astype(int))
        assert (row.gain, row.gain_low, row.gain_high) == pytest.approx(expected)
