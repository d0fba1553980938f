"""Compare studies of the same questions, layer by layer."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from kappa_lens.data.prompts import questions_of
from kappa_lens.data.questions import Question, content_key, normalise_text
from kappa_lens.maths.intervals import difference_bands
from kappa_lens.maths.softmax import LinearProbe
from kappa_lens.maths.subspaces import principal_angles
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.categories import joined_by_value, questions_by_row, rows_by_value
from kappa_lens.probing.gap import gap_by_prompt, measured_parts
from kappa_lens.probing.geometry import probe_bases
from kappa_lens.probing.probes import Probes, site_frame
from kappa_lens.study.result import Study
from kappa_lens.utils.errors import KappaLensError

# The largest difference that a measure can show. Any other is a share, whose largest is 1.
_LARGEST_DIFFERENCE = {"gap": 2.0, "kld": np.inf}
_ANGLES = ["knowledge_angle", "prediction_angle"]

Fitted = Study | tuple[Probes, Activations]


def compare(studies: Mapping[Any, Fitted], *, by: str | None = None, seed: int = 0) -> pd.DataFrame:
    """Compare each study with the first, by layer, on the test questions that they must share.

    There is a row for each other `study`, `measure` and `layer`. The measures are those of
    `measure_gap`, and `gap`, the knowledge probe's accuracy less the model's. `difference` is
    `value` less `reference_value`, which is the first study's at `reference_layer`: the same
    layer, or the nearest in relative `depth` where the models' depths differ. Its 95% interval
    resamples the same questions in both studies.

    Where the widths agree, `knowledge_angle` and `prediction_angle` give the mean principal angle,
    in degrees, between that probe and the first study's.

    Args:
        studies: By label, such as a name or a training step. A pair of probes and activations
            may stand for a study.
        by: "category", or another column of the source, to compare within each of its values.
        seed: Seeds the intervals.
    """
    if not isinstance(studies, Mapping) or len(studies) < 2:
        raise KappaLensError(
            "Pass two or more studies by label, such as {'base': study, 'tuned': other}."
        )
    reference, *others = (_Measured.of(label, fitted) for label, fitted in studies.items())
    for other in others:
        _require_same_questions(reference, other)
    layers = [_matched_layers(reference, other) for other in others]

    def on_rows(rows: Sequence[int]) -> pd.DataFrame:
        pairs = zip(others, layers, strict=True)
        frames = [_differences(reference, other, matched, rows, seed) for other, matched in pairs]
        return pd.concat(frames, ignore_index=True)

    if by is None:
        return on_rows(range(len(reference.questions)))
    divided = rows_by_value(reference.questions, by)
    return joined_by_value({value: on_rows(rows) for value, rows in divided.items()}, by)


@dataclass(frozen=True)
class _Measured:
    """One study's test prompts, over all of its folds.

    Attributes:
        parts: Each fold's probes and test rows.
        questions: Each prompt's.
        keys: Each prompt's question, in a form that another study's copy of it shares.
        clusters: Each prompt's.
        measures: By name, as [prompt, layer].
        layers: The model's numbers for the measured layers.
        last_layer: The number of the model's last, whether or not it was measured.
    """

    label: Hashable
    parts: list[tuple[Probes, Activations]]
    questions: list[Question]
    keys: list[Hashable]
    clusters: list[int]
    measures: dict[str, NDArray]
    layers: list[int]
    last_layer: int

    @classmethod
    def of(cls, label: Hashable, fitted: Fitted) -> "_Measured":
        parts = _test_parts(label, fitted)
        _, first_rows = parts[0]
        sites = site_frame(first_rows)
        if "head" in sites:
            raise KappaLensError(f"{label!r} has a probe for each head; compare whole hook points.")
        questions = [q for _, rows in parts for q in questions_by_row(rows, "A comparison")]
        by_prompt = gap_by_prompt(parts)
        by_prompt["gap"] = by_prompt["knowledge_accuracy"] - by_prompt["model_accuracy"]
        del by_prompt["chance"]
        return cls(
            label=label,
            parts=parts,
            questions=questions,
            keys=list(map(_key, questions)),
            clusters=[cluster for _, rows in parts for cluster in rows.clusters],
            measures={
                name: values.expand(-1, len(sites)).numpy() for name, values in by_prompt.items()
            },
            layers=sites["layer"].tolist(),
            last_layer=first_rows.origin["n_layers"] - 1,
        )

    def values(self, measure: str, rows: Sequence[int], layers: pd.Series) -> NDArray:
        places = [self.layers.index(layer) for layer in layers]
        return self.measures[measure][np.ix_(rows, places)]

    def subspaces(self, layer: int) -> tuple[Tensor, Tensor] | None:
        """Return those of the first fold's two probes, or None if one of them is an MLP."""
        probes, rows = self.parts[0]
        if not isinstance(probes.knowledge, LinearProbe):
            return None
        return probe_bases(probes, rows, (layer,))


def _test_parts(label: Hashable, fitted: Fitted) -> list[tuple[Probes, Activations]]:
    if isinstance(fitted, Study):
        return fitted.by_fold()
    if isinstance(fitted, tuple | list) and len(fitted) == 2:
        probes, activations = fitted
        return measured_parts(probes, activations, "test")
    raise KappaLensError(
        f"{label!r} is a {type(fitted).__name__}; pass a study, or (probes, activations). To draw "
        "frames together, use kl.figures.overlay."
    )


def _key(question: Question) -> Hashable:
    """Identify a question by its wording and its answer, since ids may be mere row numbers."""
    right = None if question.answer is None else normalise_text(question.options[question.answer])
    return content_key(question), right


def _require_same_questions(reference: _Measured, other: _Measured) -> None:
    ours, theirs = (
        Counter(_key(question) for _, rows in each.parts for question in questions_of(rows.prompts))
        for each in (reference, other)
    )
    if ours != theirs:
        raise KappaLensError(
            f"{reference.label!r} and {other.label!r} were tested on different questions: they "
            f"have {ours.total()} and {theirs.total()}, and share {(ours & theirs).total()} with "
            "their answers. Run both on the same questions, with the same seed and folds."
        )


def _matched_layers(reference: _Measured, other: _Measured) -> pd.DataFrame:
    """Pair each of the other's layers with the reference's at the nearest relative depth."""
    matched = pd.DataFrame({"layer": other.layers})
    matched["depth"] = matched["layer"] / max(other.last_layer, 1)
    matched["reference_layer"] = (matched["depth"] * reference.last_layer).round().astype(int)
    matched = matched[matched["reference_layer"].isin(reference.layers)].reset_index(drop=True)
    if matched.empty:
        raise KappaLensError(
            f"{reference.label!r} has layers {reference.layers} and {other.label!r} has "
            f"{other.layers}, and none lie at the same relative depth; collect more layers."
        )
    pairs = zip(matched["reference_layer"], matched["layer"], strict=True)
    matched[_ANGLES] = [_angles(reference, first, other, second) for first, second in pairs]
    return matched


def _angles(
    reference: _Measured, reference_layer: int, other: _Measured, layer: int
) -> list[float]:
    """Return the angles between the two knowledge probes and the two prediction probes."""
    ours, theirs = reference.subspaces(reference_layer), other.subspaces(layer)
    if ours is None or theirs is None or len(ours[0]) != len(theirs[0]):
        return [np.nan, np.nan]
    return [principal_angles(*pair).mean().item() for pair in zip(ours, theirs, strict=True)]


def _differences(
    reference: _Measured, other: _Measured, layers: pd.DataFrame, rows: Sequence[int], seed: int
) -> pd.DataFrame:
    """Compare every measure on the questions that the reference has in these `rows`."""
    cluster_of = {reference.keys[row]: reference.clusters[row] for row in rows}
    other_rows = [row for row, key in enumerate(other.keys) if key in cluster_of]
    clusters = [cluster_of[reference.keys[row]] for row in rows]
    other_clusters = [cluster_of[other.keys[row]] for row in other_rows]

    frames = []
    for measure in [name for name in reference.measures if name in other.measures]:
        before = reference.values(measure, rows, layers["reference_layer"])
        after = other.values(measure, other_rows, layers["layer"])
        largest = _LARGEST_DIFFERENCE.get(measure, 1.0)
        difference, low, high = difference_bands(
            before, clusters, after, other_clusters, seed, largest
        )
        names = {"study": other.label, "reference": reference.label, "measure": measure}
        frame = pd.DataFrame([names] * len(layers)).join(layers.drop(columns=_ANGLES))
        frame["value"] = pd.DataFrame(after).mean()
        frame["reference_value"] = pd.DataFrame(before).mean()
        frame = frame.assign(difference=difference, difference_low=low, difference_high=high)
        frames.append(frame.join(layers[_ANGLES]))
    return pd.concat(frames, ignore_index=True)
