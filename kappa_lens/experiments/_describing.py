"""Describe the gap: the main table, the gap by set, its geometry, and how those go together."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from kappa_lens.edits.kappa import PAPER, RECIPES
from kappa_lens.experiments._paper import KINDS
from kappa_lens.experiments._subject import (
    PAPER_BASELINES,
    Row,
    Subject,
    Subjects,
    measures,
    safeguards,
    tabulate,
)
from kappa_lens.maths.intervals import Estimate
from kappa_lens.maths.subspaces import compare
from kappa_lens.probing.gap import check_slots
from kappa_lens.probing.geometry import geometry_by_layer, probe_bases
from kappa_lens.study.diagnostics import check_overflow
from kappa_lens.utils.errors import warn


def main(subjects: Subjects) -> pd.DataFrame:
    """Score the model, the probe, CAA, DoLa and KAPPA by accuracy, AGR and KLD, in both recipes.

    `kappa-N-tuned` has α chosen on validation in place of the published one. `lead3` and `lead6`
    are the paired leads of that recipe's `kappa-3` and `kappa-6` over the row.
    """
    return tabulate(subjects, main_rows)


def main_rows(subject: Subject) -> Iterator[Row]:
    for recipe in RECIPES:
        baselines = {name: subject._fold(PAPER.name).tested[name] for name in PAPER_BASELINES}
        tested = subject._fold(recipe).tested | baselines
        del tested["kappa"]
        scores = subject._score({name: result.logits for name, result in tested.items()})
        warn(*check_overflow(scores, tested))
        for name, result in tested.items():
            row = {"recipe": recipe, "method": name} | measures(scores, name)
            for count in (3, 6):
                row |= scores.gain(f"kappa-{count}", name).columns(f"lead{count}")
            settings = result.settings
            layers = settings.get("layers", [])
            row |= {"first_layer": min(layers, default=None), "n_layers": len(layers)}
            row |= {key: settings.get(key) for key in ("alpha", "beta")} | result.side_effects()
            yield row | safeguards(scores, name)


def gap(subjects: Subjects) -> pd.DataFrame:
    """Measure the knowledge probe's lead over the model: by set, then as the mean of each kind."""
    return with_kinds(tabulate(subjects, gap_rows))


def gap_rows(subject: Subject) -> Iterator[Row]:
    scores = subject._score({})
    (reader,) = subject._fitted["knowledge"].readers
    warn(*check_slots(scores.rows))
    yield (
        {"kind": KINDS.get(subject._labels["data"]), "knowledge_layer": reader.layer}
        | {"test_questions": scores.n_questions, "model_accuracy": scores.accuracy("base")}
        | {"knowledge_accuracy": scores.accuracy("knowledge")}
        | scores.gain("knowledge").columns("gap")
        | scores.closeness("base")
        | safeguards(scores, "knowledge")
    )


def with_kinds(frame: pd.DataFrame) -> pd.DataFrame:
    """Add a row for the mean of each kind of benchmark."""
    means = [
        {"model": model, "data": f"mean: {kind}", "kind": kind}
        | {"test_questions": rows["test_questions"].sum(), "seen_share": rows["seen_share"].max()}
        | rows[["model_accuracy", "knowledge_accuracy", "agr", "kld"]].mean().to_dict()
        | pooled(rows, "gap").columns("gap")
        | pooled(rows, "slot_lead").columns("slot_lead")
        for (model, kind), rows in frame.groupby(["model", "kind"], sort=False)
    ]
    return pd.DataFrame([*frame.to_dict("records"), *means])


def pooled(rows: pd.DataFrame, column: str) -> Estimate:
    """Average over question sets, whose samples are independent. It is NaN if one has none."""
    values, lows, highs = rows[[column, f"{column}_low", f"{column}_high"]].to_numpy(float).T
    mean, count = float(values.mean()), len(rows)
    below, above = math.hypot(*lows - values) / count, math.hypot(*highs - values) / count
    return Estimate(mean, mean - below, mean + above)


def geometry(subjects: Subjects) -> pd.DataFrame:
    """Measure angles and CKA by layer, between the two subspaces and against the logit space."""
    return tabulate(subjects, geometry_rows)


def geometry_rows(subject: Subject) -> Iterator[Row]:
    for recipe in RECIPES:
        fold = subject._fold(recipe)
        frame = geometry_by_layer(fold.probes, fold.activations.split("test"))
        del frame["hook_point"]
        yield from ({"recipe": recipe} | row for row in frame.to_dict("records"))


def correlation(subjects: Subjects) -> pd.DataFrame:
    """Set each set's mean angle at its knowledge layer against 1 − AGR.

    `rho` is Spearman's over a model's sets, and `p_value` its two-sided permutation p-value.
    """
    return with_correlation(tabulate(subjects, correlation_rows))


def correlation_rows(subject: Subject) -> Iterator[Row]:
    scores, layer = subject._score({}), subject._fitted["knowledge"].readers[0].layer
    test, disagreement = scores.rows, 1 - scores.closeness("base")["agr"]
    for recipe in RECIPES:
        bases = probe_bases(subject._fold(recipe).probes, test, (layer,))
        angle, _ = compare(*bases, test.layer(layer))
        yield {"recipe": recipe, "mean_angle": angle, "disagreement": disagreement}


def with_correlation(frame: pd.DataFrame) -> pd.DataFrame:
    """Add the rank correlation over each model's sets."""
    frame = frame.assign(rho=np.nan, p_value=np.nan).astype({"mean_angle": float})
    for _, rows in frame.dropna(subset="mean_angle").groupby(["model", "recipe"]):
        angles, gaps = (stats.rankdata(rows[name]) for name in ("mean_angle", "disagreement"))
        if len(rows) > 2 and np.ptp(angles) and np.ptp(gaps):
            # Exact for up to eight sets, which have 40,320 orders.
            orders = stats.PermutationMethod(50_000, rng=np.random.default_rng(0))
            found = stats.pearsonr(angles, gaps, method=orders)
            frame.loc[rows.index, ["rho", "p_value"]] = found.statistic, found.pvalue
    return frame
