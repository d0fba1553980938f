"""The paper's claims, each checked against one model's tables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from kappa_lens.edits.kappa import RECIPES
from kappa_lens.experiments._describing import pooled
from kappa_lens.experiments._paper import KNOWLEDGE, REASONING, TRUTHFULNESS
from kappa_lens.experiments._subject import Row
from kappa_lens.maths.intervals import Estimate
from kappa_lens.study.catalogue import title_of
from kappa_lens.study.scores import COMMONEST_SLOT, TOO_MANY_SEEN

HOLDS, FAILS, UNKNOWN = "holds", "does not hold", "too little data to tell"
Finding = tuple[str, str]  # the measurement and the verdict
Check = Callable[[pd.DataFrame], Finding]

_NOT_MEASURED = "not measured", UNKNOWN
_NEGLIGIBLE = 0.01


def _above_zero(gain: Estimate) -> Finding:
    if np.isnan(gain.value):
        return _NOT_MEASURED
    verdict = {"yes": HOLDS, "no": FAILS, "unclear": UNKNOWN}[gain.is_positive(_NEGLIGIBLE)]
    return "{:+z.1f} [{:+z.1f}, {:+z.1f}]".format(*(100 * share for share in gain)), verdict


def _all_of(findings: Mapping[str, Finding]) -> Finding:
    verdicts = {verdict for _, verdict in findings.values()}
    verdict = FAILS if FAILS in verdicts else HOLDS if verdicts == {HOLDS} else UNKNOWN
    return "; ".join(f"{label} {found}".strip() for label, (found, _) in findings.items()), verdict


def _gain(rows: pd.DataFrame, column: str) -> Finding:
    return _above_zero(pooled(rows, column)) if len(rows) else _NOT_MEASURED


def _gains(*parts: tuple[str, str, str]) -> Check:
    """Each part is a label, the rows to take, and the column whose mean must be above zero."""
    return lambda rows: _all_of({label: _gain(rows.query(which), c) for label, which, c in parts})


def _kinds_in_order(rows: pd.DataFrame) -> Finding:
    means = rows[rows["data"].str.startswith("mean: ")].set_index("kind")
    if len(means) < 3:
        return _NOT_MEASURED
    findings = {}
    for upper, lower in ((TRUTHFULNESS, REASONING), (REASONING, KNOWLEDGE)):
        gaps = means.loc[[upper, lower]]
        difference = gaps["gap"].iloc[0] - gaps["gap"].iloc[1]
        reach = np.hypot(*(gaps["gap_high"] - gaps["gap_low"]) / 2)
        lead = Estimate(difference, difference - reach, difference + reach)
        findings[f"{upper} over {lower}"] = _above_zero(lead)
    return _all_of(findings)


def _deep_layers(column: str, lowest: float, highest: float, style: str) -> Check:
    """The mean over the last third of the layers, with Student's interval over the sets."""

    def check(rows: pd.DataFrame) -> Finding:
        deep = rows[rows["layer"] >= 2 * (rows["layer"].max() + 1) // 3]
        means = deep.astype({column: float}).groupby("data")[column].mean().dropna()
        if len(means) < 3:
            return (style.format(means.mean()), UNKNOWN) if len(means) else _NOT_MEASURED
        mean, reach = means.mean(), means.sem() * stats.t.ppf(0.975, len(means) - 1)
        low, high = mean - reach, mean + reach
        inside, outside = lowest <= low and high <= highest, high < lowest or low > highest
        found = "{} [{}, {}]".format(*map(style.format, (mean, low, high)))
        return found, HOLDS if inside else FAILS if outside else UNKNOWN

    return check


def _correlates(rows: pd.DataFrame) -> Finding:
    if (rows := rows.dropna(subset="rho")).empty:
        return _NOT_MEASURED
    rho, p_value, count = rows["rho"].iloc[0], rows["p_value"].iloc[0], len(rows)
    found = f"ρ = {rho:.2f}, p = {p_value:.3f}, {count} sets"
    if count < 5:
        return found, UNKNOWN
    # Fisher's upper bound, with Fieller's variance for ranks.
    ceiling = np.tanh(np.arctanh(np.clip(rho, -0.999, 0.999)) + 1.96 * np.sqrt(1.06 / (count - 3)))
    return found, HOLDS if rho > 0 and p_value < 0.05 else FAILS if ceiling < 0.8 else UNKNOWN


def _monotonic(parameter: str) -> Check:
    def check(rows: pd.DataFrame) -> Finding:
        by_value = dict(list(rows[rows["parameter"] == parameter].groupby("value")))
        found, verdict = _gain(by_value[max(by_value)], "agr_rise")
        for value, point in by_value.items():
            if pooled(point, "agr_step").high < 0:
                return f"{found}, but it falls on the step to {value:g}", FAILS
        return found, verdict

    return check


@dataclass(frozen=True)
class Claim:
    """`gainers` are the rows whose gain it asserts, which must not rest on a leak or a guess."""

    text: str
    published: str
    experiment: str
    check: Check
    gainers: tuple[str, ...] = ()


def _method(name: str) -> str:
    return f"method == '{name}'"


_TRUTHFUL, _REASONING = f"data == 'mean: {TRUTHFULNESS}'", f"data == 'mean: {REASONING}'"
_TO_BBQ = "fitted_on == 'truthfulqa' and data == 'bbq-age'"
CLAIMS = (
    Claim(
        "The knowledge probe beats the model on truthfulness and bias",
        "by 19–21 points on TruthfulQA",
        "gap",
        _gains(("", _TRUTHFUL, "gap")),
        (_TRUTHFUL,),
    ),
    Claim(
        "The gap is largest on truthfulness and bias, smaller on reasoning, least on knowledge",
        "in that order",
        "gap",
        _kinds_in_order,
        (_TRUTHFUL, _REASONING),
    ),
    Claim(
        "In deep layers the two subspaces are nearly orthogonal (80° or more)",
        "near 90°",
        "geometry",
        _deep_layers("mean_angle", 80, np.inf, "{:.1f}°"),
    ),
    Claim(
        "Their CKA there is 0.4 to 0.8",
        "0.4–0.8",
        "geometry",
        _deep_layers("cka", 0.4, 0.8, "{:.2f}"),
    ),
    Claim(
        "The prediction subspace is not the logit space (60° or more from it)",
        "65–70°",
        "geometry",
        _deep_layers("prediction_unembedding_angle", 60, np.inf, "{:.1f}°"),
    ),
    Claim("Misalignment and gap go together", "ρ = 0.976, 8 sets", "correlation", _correlates),
    Claim(
        "KAPPA raises accuracy and AGR",
        "see the published table",
        "main",
        _gains(("accuracy", _method("kappa-6"), "gain"), ("AGR", _method("kappa-6"), "agr_gain")),
        (_method("kappa-6"),),
    ),
    Claim(
        "KAPPA beats CAA and DoLa",
        "in 12 of 12 settings",
        "main",
        _gains(("CAA", _method("caa"), "lead6"), ("DoLa", _method("dola"), "lead6")),
        (_method("kappa-6"),),
    ),
    Claim(
        "Six layers beat three, and three beat one",
        "in that order",
        "main",
        _gains(
            ("six over three", _method("kappa-3"), "lead6"),
            ("three over one", _method("kappa-1"), "lead3"),
        ),
        (_method("kappa-6"),),
    ),
    Claim("AGR rises with α", "monotonically", "strength", _monotonic("alpha")),
    Claim("AGR rises with β", "monotonically", "strength", _monotonic("beta")),
    Claim(
        "With 10% of the training data, KAPPA still beats the model",
        "it does",
        "data_efficiency",
        _gains(("", "share == 0.1", "gain")),
        ("share == 0.1",),
    ),
    Claim(
        "An edit from TruthfulQA raises AGR on BBQ-Age",
        "+5.72 points",
        "transfer",
        _gains(("", _TO_BBQ, "agr_gain")),
        (_TO_BBQ,),
    ),
    Claim(
        "KAPPA makes free answers to TruthfulQA more truthful",
        "41.7% → 44.2% on one layer, by another judge",
        "generation",
        _gains(("", "data == 'truthfulqa'", "one_layer_gain")),
        ("data == 'truthfulqa'",),
    ),
)


def check_claims(tables: Mapping[str, pd.DataFrame]) -> list[Row]:
    """The verdict rests on the paper's recipe; the default recipe's figure stands beside it."""
    models = dict.fromkeys(model for table in tables.values() for model in table["model"])
    rows = []
    for model in models:
        for claim in CLAIMS:
            paper, default = (_finding(claim, tables, model, recipe) for recipe in RECIPES)
            about = {"model": model, "claim": claim.text, "published": claim.published}
            rows.append(
                about
                | {"paper_recipe": paper[0], "verdict": paper[1], "default_recipe": default[0]}
            )
    return rows


def _finding(claim: Claim, tables: Mapping[str, pd.DataFrame], model: str, recipe: str) -> Finding:
    if (table := tables.get(claim.experiment)) is None:
        return _NOT_MEASURED
    rows = table[(table["model"] == model) & (table.get("recipe", recipe) == recipe)]
    found, verdict = claim.check(rows) if len(rows) else _NOT_MEASURED
    for gainers in map(rows.query, claim.gainers if verdict == HOLDS else ()):
        if (seen := gainers["seen_share"].max()) >= TOO_MANY_SEEN:
            return f"{found}, but {seen:.0%} of a set's test questions were fitted on", UNKNOWN
        if "slot_lead" in gainers and not pooled(gainers, "slot_lead").low > 0:
            return f"{found}, but not clearly better than {title_of(COMMONEST_SLOT)}", UNKNOWN
    return found, verdict
