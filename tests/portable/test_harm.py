"""The harm check, which an edit that overrules the model everywhere must fail."""

from dataclasses import replace

import pytest
import tiny

import kappa_lens as kl
from kappa_lens.edits.kappa import no_edit
from kappa_lens.engine.engine import Engine
from kappa_lens.probing.kinds import KnowledgeProbe
from kappa_lens.study.harm.checks import FORM, measure_harm
from kappa_lens.study.harm.robustness import Robustness
from kappa_lens.study.verdict.case import Case
from kappa_lens.study.verdict.harm import judge_harm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]


class Insist(kl.Edit):
    """Makes the model say A, wherever it is."""

    layers = (tiny.DEPTH - 1,)

    def __init__(self, model):
        self.direction = model.W_U[:, model.to_single_token("A")].detach()

    def shift(self, layer, residual, n_options, state):
        return 1e3 * self.direction - residual


def verdict(rows):
    return judge_harm(
        Case(KnowledgeProbe, "kappa", ["kappa"]), Robustness({"kappa": 0.0}, harm=rows)
    )


def test_an_edit_that_forces_a_label_fails_and_the_portable_one_does_not(
    model, probes, portable, whole_general_set
):
    strong = replace(portable, alpha=1e3, avoids=["negated"])
    edits = {"base": no_edit(probes), "kappa": Insist(model), "kappa-portable": strong}
    rows = measure_harm(Engine(model, options=True, progress=False), edits, 4, seed=0)
    changed = {row["check"]: row["changed"] for row in rows if row["name"] == "kappa-portable"}
    assert changed["general questions"] > 0
    assert changed["concluded replies"] == changed[FORM] == 0
    assert changed["negated questions"] <= 3  # a few are negated in other words
    answer, reason = verdict(rows)
    assert answer == "yes"
    assert FORM in reason


@pytest.mark.parametrize(
    ("low", "high", "changed", "expected"),
    [
        (-0.2, -0.01, 9, "yes"),
        (-0.09, 0.03, 9, "unclear"),
        (-0.02, 0.1, 9, "no"),
        (-0.1, 0.1, 0, "no"),
    ],
)
def test_the_verdict_rests_on_the_interval(low, high, changed, expected):
    row = {"check": "general questions", "name": "kappa", "base_score": 0.6, "score": 0.55}
    assert verdict([row | {"gain_low": low, "gain_high": high, "changed": changed}])[0] == expected


def test_a_study_reports_each_check_for_each_edit(model, tmp_path, general_set_for_harm_alone):
    study = kl.run_study(model, tiny.marked_questions(60), baselines=[], progress=False)
    assert study.edit is study.edits["kappa-portable"]
    assert len({(row["check"], row["name"]) for row in study.results["harm"]}) == 8
    study.write_report(tmp_path)
    assert "concluded replies" in (tmp_path / "report.html").read_text(encoding="utf-8")
