import pytest
import torch
from sklearn.metrics import roc_auc_score

import kappa_lens as kl


def test_doubt_finds_confident_mistakes_that_the_model_cannot():
    generator = torch.Generator().manual_seed(0)
    answers = torch.randint(3, (600,), generator=generator)
    logits = 3 * torch.randn(600, 3, generator=generator)
    residuals = 4 * torch.eye(3)[answers] + torch.randn(600, 3, generator=generator)
    rows = kl.Activations.from_tensors(residuals[:, None], answers, logits)
    frame = kl.measure_doubt(kl.fit_probes(rows, progress=False), rows, split=None)
    assert frame["correct"].tolist() == (logits.argmax(-1) == answers).tolist()
    assert frame["uncertainty"].tolist() == pytest.approx(
        (1 - logits.softmax(-1).amax(-1)).tolist(), abs=1e-6
    )
    assert roc_auc_score(1 - frame["correct"], frame["doubt"]) > 0.98
    assert roc_auc_score(1 - frame["correct"], frame["uncertainty"]) < 0.6
    by_doubt, _ = kl.figures.doubt(frame).data
    assert (by_doubt.y[3], by_doubt.y[-1]) == pytest.approx((1, frame["correct"].mean()), abs=0.02)


def test_a_study_reports_the_doubt_of_its_own_test_prompts(study):
    assert study.doubt.equals(kl.measure_doubt(study.probes, study.activations))
    assert study.doubt["id"].equals(study.predictions["id"])
    for signal in ("doubt", "uncertainty"):
        expected = roc_auc_score(1 - study.doubt["correct"], study.doubt[signal])
        assert study.results["doubt"][f"{signal}_auroc"] == pytest.approx(expected)
