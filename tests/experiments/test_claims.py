"""Verdicts on made-up tables."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from kappa_lens.experiments._claims import FAILS, HOLDS, UNKNOWN, check_claims
from kappa_lens.experiments._describing import pooled, with_correlation, with_kinds


def claim(start, experiment, rows):
    usual = {"model": "m", "data": "d", "recipe": "paper", "seen_share": 0} | around("slot_lead", 1)
    table = pd.DataFrame([usual | row for row in rows])
    return next(row for row in check_claims({experiment: table}) if row["claim"].startswith(start))


def around(column, value, reach=0.02):
    return {column: value, f"{column}_low": value - reach, f"{column}_high": value + reach}


@pytest.mark.parametrize(("gain", "verdict"), [(0.03, HOLDS), (0.01, UNKNOWN), (-0.02, FAILS)])
def test_the_verdict_rests_on_the_papers_recipe(gain, verdict):
    rows = [
        {"share": 0.1} | around("gain", gain),
        {"share": 0.1, "recipe": "default"} | around("gain", 0.5),
    ]
    found = claim("With 10%", "data_efficiency", [*rows, {"share": 1} | around("gain", 0.9)])
    assert (found["verdict"], found["default_recipe"]) == (verdict, "+50.0 [+48.0, +52.0]")


@pytest.mark.parametrize(("over_dola", "verdict"), [(0.1, HOLDS), (0, UNKNOWN), (-0.1, FAILS)])
def test_a_claim_of_two_parts_needs_both(over_dola, verdict):
    rows = [
        {"method": m} | around("lead6", lead) for m, lead in (("caa", 0.1), ("dola", over_dola))
    ]
    rows.append({"method": "kappa-6"} | around("gain", 0) | around("agr_gain", 0))
    assert claim("KAPPA beats CAA", "main", rows)["verdict"] == verdict


@pytest.mark.parametrize(
    ("gaps", "verdict"),
    [
        ((0.3, 0.2, 0), HOLDS),
        ((0.3, 0, 0.2), FAILS),
        ((0.3, 0.29, 0), UNKNOWN),
        ((0.3, 0), UNKNOWN),
    ],
)
def test_the_order_of_the_kinds(gaps, verdict):
    kinds = zip(("truthfulness and bias", "reasoning", "knowledge"), gaps, strict=False)
    rows = [{"data": f"mean: {kind}", "kind": kind} | around("gap", gap) for kind, gap in kinds]
    assert claim("The gap is largest", "gap", rows)["verdict"] == verdict


@pytest.mark.parametrize(
    ("angles", "verdict"),
    [((86, 87, 88), HOLDS), ((60, 61, 62), FAILS), ((70, 85, 89), UNKNOWN), ((88, 88), UNKNOWN)],
)
def test_angles_are_judged_in_the_last_third_over_several_sets(angles, verdict):
    rows = [
        {"data": str(place), "layer": layer, "mean_angle": angle if layer >= 4 else 0}
        | {"cka": None, "prediction_unembedding_angle": 70}
        for place, angle in enumerate(angles)
        for layer in range(6)
    ]
    assert claim("In deep layers", "geometry", rows)["verdict"] == verdict


@pytest.mark.parametrize(
    ("rho", "p_value", "sets", "verdict"),
    [(0.9, 0.005, 8, HOLDS), (-0.3, 0.5, 8, FAILS), (0.6, 0.13, 8, UNKNOWN), (-1, 0.3, 3, UNKNOWN)],
)
def test_the_correlation(rho, p_value, sets, verdict):
    assert (
        claim("Misalignment", "correlation", [{"rho": rho, "p_value": p_value}] * sets)["verdict"]
        == verdict
    )


@pytest.mark.parametrize(("middle", "verdict"), [(0.01, HOLDS), (-0.1, FAILS)])
def test_one_clear_fall_breaks_monotonicity(middle, verdict):
    rows = [
        {"parameter": parameter, "value": value}
        | around("agr_step", step)
        | around("agr_rise", 0.2)
        for parameter in ("alpha", "beta")
        for value, step in enumerate((0.3, middle, 0))
    ]
    assert claim("AGR rises with α", "strength", rows)["verdict"] == verdict
    assert claim("Misalignment", "strength", rows)["paper_recipe"] == "not measured"


@pytest.mark.parametrize(
    ("doubt", "reason"),
    [({"seen_share": 0.1}, "10% of a set's test"), (around("slot_lead", 0.01), "commonest slot")],
)
@pytest.mark.parametrize(
    ("start", "experiment", "rows"),
    [
        ("The knowledge probe", "gap", [{"data": "mean: truthfulness and bias", "kind": ""}]),
        ("KAPPA raises", "main", [{"method": "kappa-6"}]),
        ("KAPPA beats", "main", [{"method": m} for m in ("kappa-6", "caa", "dola")]),
        ("Six layers", "main", [{"method": f"kappa-{n}"} for n in (6, 3, 1)]),
        ("With 10%", "data_efficiency", [{"share": 0.1}]),
    ],
)
def test_no_gain_holds_on_a_leak_or_a_slot(start, experiment, rows, doubt, reason):
    gains = {}
    for column in ("gap", "gain", "agr_gain", "lead3", "lead6"):
        gains |= around(column, 0.3)
    assert claim(start, experiment, [row | gains for row in rows])["verdict"] == HOLDS
    found = claim(start, experiment, [rows[0] | gains | doubt, *(row | gains for row in rows[1:])])
    assert found["verdict"] == UNKNOWN
    assert reason in found["paper_recipe"]


def test_a_set_without_a_score_is_not_averaged_away():
    rows = [{"share": 0.1} | around("gain", gain) for gain in (0.3, float("nan"))]
    assert claim("With 10%", "data_efficiency", rows)["paper_recipe"] == "not measured"


def test_the_p_value_is_the_share_of_orders_that_correlate_as_well():
    angles, gaps = [80, 81, 85, 83, 88], [0.1, 0.3, 0.4, 0.2, 0.9]
    frame = pd.DataFrame(
        {"model": "m", "recipe": "paper", "mean_angle": angles, "disagreement": gaps}
    )
    found, rho = with_correlation(frame).iloc[0], stats.spearmanr(angles, gaps).statistic
    others = [stats.spearmanr(angles, order).statistic for order in itertools.permutations(gaps)]
    assert found["rho"] == pytest.approx(rho)
    assert found["p_value"] == pytest.approx(np.mean(np.abs(others) >= rho - 1e-9))


def test_independent_sets_pool_like_independent_means():
    sets = pd.DataFrame({"gap": [0.1, 0.3], "gap_low": [0.04, 0.22], "gap_high": [0.16, 0.38]})
    assert pooled(sets, "gap") == pytest.approx((0.2, 0.15, 0.25))
    others = dict.fromkeys(
        ("test_questions", "model_accuracy", "knowledge_accuracy", "agr", "kld", "seen_share"), 1
    )
    mean = with_kinds(
        sets.assign(
            model="m", data=["a", "b"], kind="reasoning", **others, **around("slot_lead", 0)
        )
    ).iloc[-1]
    assert (mean["data"], mean["gap_low"]) == ("mean: reasoning", pytest.approx(0.15))
