"""Measure the gap between the probes and the model, and how far to doubt each answer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.origin import check_option_counts, check_overlap, require_same_stream
from kappa_lens.data.prompts import questions_of
from kappa_lens.maths.detection import COVERAGES, accuracy_by_coverage, auroc, auroc_lead
from kappa_lens.maths.intervals import mean_bands, standard_error
from kappa_lens.maths.options import commonest_slot, divergences, is_right
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.categories import joined_by_value, questions_by_row, rows_by_value
from kappa_lens.probing.fitting import by_site
from kappa_lens.probing.from_study import StudyLike, activations_of, probes_of
from kappa_lens.probing.probes import (
    Probes,
    at_probed_layers,
    read_knowledge,
    read_layer,
    require_match,
    site_frame,
    temperatures,
)
from kappa_lens.utils.errors import warn

SIGNALS = ("doubt", "uncertainty")

Parts = Sequence[tuple[Probes, Activations]]
Measures = dict[str, Float[Tensor, "prompt site"]]


def measure_gap(
    probes: Probes | StudyLike,
    activations: Activations | None = None,
    *,
    by: str | None = None,
    split: str | None = "test",
    bands: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Measure the gap at each layer, on `split` (None for every row).

    `prediction_accuracy` and `agr` are how often the prediction probe and the knowledge probe
    match the model's choice, and `kld` is KL(model ‖ knowledge probe) in nats, with the probe
    calibrated on validation. `option_accuracy` is the option probe's, where there is one.
    Accuracies are over the prompts whose answer is known. `bands` adds the 95% interval of each
    measure, as `<column>_low` and `<column>_high`, by resampling whole questions or groups.

    A study may stand for the probes. It brings its own activations, and the test questions of all
    its folds.

    `by` is "category", or another column of the source. The same probes are then measured within
    each of its values. That column comes first in the result, and `questions` counts each value's.
    """
    parts = measured_parts(probes, activations, split)
    _, first_rows = parts[0]
    warn(*check_slots(first_rows))
    bands_seed = seed if bands else None
    return gap_by_layer(parts, bands_seed) if by is None else _gap_by_value(parts, by, bands_seed)


def gap_by_layer(parts: Parts, bands_seed: int | None = None) -> pd.DataFrame:
    """Measure the gap over all `parts`, such as folds, each of which is read by its own probes."""
    clusters = [cluster for _, rows in parts for cluster in rows.clusters]
    _, first_rows = parts[0]
    return _means(site_frame(first_rows), gap_by_prompt(parts), clusters, bands_seed)


def _gap_by_value(parts: Parts, column: str, bands_seed: int | None) -> pd.DataFrame:
    questions = [question for _, rows in parts for question in questions_by_row(rows, "by=")]
    divided = rows_by_value(questions, column)
    clusters = [cluster for _, rows in parts for cluster in rows.clusters]
    _, first_rows = parts[0]
    measures, frames = gap_by_prompt(parts), {}
    for value, places in divided.items():
        own = {name: by_prompt[places] for name, by_prompt in measures.items()}
        sites = site_frame(first_rows).assign(questions=len({questions[n].id for n in places}))
        frames[value] = _means(sites, own, [clusters[n] for n in places], bands_seed)
    return joined_by_value(frames, column)


def _means(
    sites: pd.DataFrame, measures: Measures, clusters: Sequence[int], bands_seed: int | None
) -> pd.DataFrame:
    """Add each measure's mean to the sites, and with a seed also its interval."""
    frame, ends = sites.copy(), {}
    for column, values in measures.items():
        frame[column] = values.nanmean(0).expand(len(frame)).tolist()
        if bands_seed is not None and column != "chance":
            found = mean_bands(values.numpy(), clusters, bands_seed, are_shares=column != "kld")
            for end, by_layer in zip(("low", "high"), found, strict=True):
                ends[f"{column}_{end}"] = np.broadcast_to(by_layer, len(frame))
    return frame.assign(**ends)


def gap_by_prompt(parts: Parts) -> Measures:
    """Return each measure by prompt and site. The model's accuracy and chance have one site."""
    by_part = [_measures_of(probes, rows) for probes, rows in parts]
    return {column: torch.cat([part[column] for part in by_part]) for column in by_part[0]}


def _measures_of(probes: Probes, rows: Activations) -> Measures:
    model, temperature = rows.option_logits, iter(temperatures(probes, rows.layers))
    columns = defaultdict(list)
    for place, layer in enumerate(rows.layers):
        readings = map(by_site, read_layer(probes, rows, layer))
        for knowledge, prediction in zip(*readings, strict=True):
            columns["knowledge_accuracy"].append(is_right(knowledge, rows.answers))
            columns["prediction_accuracy"].append(is_right(model, prediction.argmax(-1)))
            columns["agr"].append(is_right(model, knowledge.argmax(-1)))
            columns["kld"].append(divergences(model, knowledge / next(temperature)))
        if rows.lens_logits is not None:
            columns["lens_accuracy"].append(is_right(rows.lens_logits[:, place], rows.answers))
        if probes.option is not None and rows.has_options:
            options = probes.read_options(rows, layer)
            columns["option_accuracy"].append(is_right(options, rows.answers))
    columns["model_accuracy"].append(is_right(model, rows.answers))
    columns["chance"].append(rows.n_answers.double().reciprocal())
    return {column: torch.stack(sites, 1) for column, sites in columns.items()}


def measure_doubt(
    probes: Probes | StudyLike,
    activations: Activations | None = None,
    *,
    split: str | None = "test",
) -> pd.DataFrame:
    """Measure the doubt in each prompt of `split` (None for all). It needs no answers.

    `doubt` is the probability that the knowledge probe gives to all options but the model's
    choice, and `uncertainty` is the same under the model itself. `correct` is 1, 0, or NaN where
    the answer is unknown. A study may stand for the probes, as in `measure_gap`.
    """
    parts = measured_parts(probes, activations, split)
    return pd.concat([doubt_by_prompt(*part) for part in parts], ignore_index=True)


def doubt_by_prompt(probes: Probes, rows: Activations) -> pd.DataFrame:
    choices = rows.option_logits.argmax(-1, keepdim=True)
    frame = rows.to_frame().filter(["id", "rotation"]).reindex(range(len(rows)))
    for signal, logits in zip(
        SIGNALS, (read_knowledge(probes, rows), rows.option_logits), strict=True
    ):
        # Summed over the others, because 1 − p rounds to zero where the model is sure.
        frame[signal] = logits.double().softmax(-1).scatter(1, choices, 0).sum(-1).tolist()
    return frame.assign(correct=is_right(rows.option_logits, rows.answers).tolist())


def compare_signals(
    frame: pd.DataFrame, clusters: Sequence[int], seed: int
) -> dict[str, Any] | None:
    """Score both signals as detectors of wrong answers. It needs both right and wrong ones."""
    known = frame.assign(cluster=clusters).dropna(subset="correct")
    if known["correct"].nunique() < 2:
        return None
    wrong, groups = 1 - known["correct"], known["cluster"].tolist()
    found = auroc_lead(known["doubt"], known["uncertainty"], wrong, groups, seed).columns("lead")
    curves = pd.DataFrame({"coverage": COVERAGES})
    for signal in SIGNALS:
        found |= auroc(known[signal], wrong, groups, seed).columns(f"{signal}_auroc")
        curves[f"{signal}_accuracy"] = accuracy_by_coverage(known[signal], wrong)
    return found | {"coverage": curves.to_dict("records")}


def measured_parts(
    fitted: Probes | StudyLike, activations: Activations | None, split: str | None
) -> list[tuple[Probes, Activations]]:
    """Pair the probes with the rows of `split`. A study's own test rows give a pair a fold."""
    if isinstance(fitted, StudyLike) and activations is None and split == "test":
        return fitted.by_fold()
    probes = probes_of(fitted)
    return [(probes, measured_rows(probes, activations_of(fitted, activations), split, depth=3))]


def measured_rows(
    probes: Probes, activations: Activations, split: str | None, depth: int = 2
) -> Activations:
    """Check that the probes suit the activations, and return the rows of `split`.

    `depth` is as for `warn`.
    """
    require_match(probes, activations)
    require_same_stream(probes.origin, activations.origin, depth)
    fitted, given = probes.origin, activations.origin
    if "position" in fitted and "position" in given and fitted["position"] != given["position"]:
        warn(
            f"The probes were fitted at position {fitted['position']}, but these activations are "
            f"from {given['position']}.",
            depth=depth,
        )
    rows = activations.split(split) if split else activations
    warn(*check_option_counts(int(rows.n_answers.max()), [fitted]), depth=depth)
    if split == "test":
        warn(*check_overlap(questions_of(rows.prompts), [fitted]), depth=depth)
    return at_probed_layers(probes, rows)


def check_slots(rows: Activations) -> Iterator[str]:
    """Warn if a probe could beat chance by learning where the answers tend to stand."""
    if not (known := rows.answers >= 0).any():
        return
    rows = rows.select(known.tolist())
    guess = commonest_slot(rows.answers, rows.n_answers, rows.option_logits.shape[1])
    right, chance = is_right(guess, rows.answers), rows.n_answers.double().reciprocal()
    # Three standard errors, because the best of several slots is above chance by luck alone.
    if (right - chance).mean() > max(0.02, 3 * standard_error(right - chance, rows.clusters)):
        yield (
            f"The right answer's slot is unbalanced: always picking the commonest scores "
            f"{right.mean():.0%}, where chance is {chance.mean():.0%}, and a probe can learn that "
            "from noise. Compare with that figure, or show every rotation."
        )
