"""Intervals by layer, against SciPy's bootstrap."""

import numpy as np
import pytest
import torch
from scipy import stats

import kappa_lens as kl
from kappa_lens.maths.intervals import mean_bands, share_interval
from kappa_lens.maths.subspaces import linear_cka, readout_basis

QUESTIONS, SHOWN = 1000, 3


@pytest.fixture(scope="module")
def fitted():
    """A question's rows are nearly alike, so resampling rows would give too narrow an interval."""
    generator = torch.Generator().manual_seed(0)
    answers = torch.arange(QUESTIONS) % 3
    features = torch.randn(QUESTIONS, 2, 6, generator=generator)
    features[:, 1, :3] += torch.eye(3)[answers]
    features = features.repeat_interleave(SHOWN, 0)
    features += 0.1 * torch.randn(features.shape, generator=generator)
    groups = torch.arange(QUESTIONS).repeat_interleave(SHOWN)
    rows = kl.Activations.from_tensors(
        features, answers.repeat_interleave(SHOWN), features[:, 1, 1:4], groups=groups
    )
    return kl.fit_probes(rows, progress=False), rows


def referee(statistic, test):
    by_question = np.arange(len(test)).reshape(-1, SHOWN)
    found = stats.bootstrap(
        [np.arange(len(by_question))],
        lambda drawn: statistic(by_question[drawn].ravel()),
        n_resamples=2000,
        method="percentile",
        rng=0,
    )
    low, high = map(float, found.confidence_interval)
    return pytest.approx([low, high], abs=0.06 * (high - low))


def test_the_gaps_bands_resample_whole_questions(fitted):
    probes, rows = fitted
    test, found = rows.split("test"), kl.measure_gap(probes, rows, bands=True).iloc[1]
    logits = probes.knowledge[1].logits(test.layer(1))
    calibrated = (logits / probes.to_frame()["knowledge_temperature"][1]).softmax(-1)
    by_prompt = {
        "knowledge_accuracy": (logits.argmax(-1) == test.answers).numpy(),
        "agr": (logits.argmax(-1) == test.option_logits.argmax(-1)).numpy(),
        "kld": stats.entropy(test.option_logits.softmax(-1).numpy(), calibrated.numpy(), axis=1),
    }
    for column, values in by_prompt.items():
        expected = referee(lambda drawn, values=values: values[drawn].mean(), test)
        assert [found[f"{column}_low"], found[f"{column}_high"]] == expected
    assert not kl.measure_gap(probes, rows).filter(regex="_low|_high").size


def test_ckas_band_resamples_whole_questions(fitted):
    probes, rows = fitted
    test, found = rows.split("test"), kl.measure_geometry(probes, rows, bands=True).iloc[1]
    first, second = (
        test.layer(1).double() @ readout_basis(probe.weight[1], 3)
        for probe in (probes.knowledge, probes.prediction)
    )
    expected = referee(lambda drawn: linear_cka(first[drawn], second[drawn]), test)
    assert [found["cka_low"], found["cka_high"]] == expected


def test_a_band_is_the_same_interval_as_everywhere_else():
    values = np.random.default_rng(0).integers(2, size=(60, 3)).astype(float)
    values[:5] = np.nan
    clusters = [n // 4 for n in range(60)]
    for column, *ends in zip(values.T, *mean_bands(values, clusters, 7), strict=True):
        assert ends == pytest.approx(share_interval(column, clusters, 7)[1:])
