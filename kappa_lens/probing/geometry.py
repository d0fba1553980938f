"""Compare the two probes' subspaces, layer by layer."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.splits import assign_clusters
from kappa_lens.maths.softmax import LinearProbe
from kappa_lens.maths.subspaces import cka_band, compare, orthonormal, readout_basis
from kappa_lens.probing.activations import Activations, at_layers, model_depth
from kappa_lens.probing.fitting import fit_layers, for_target
from kappa_lens.probing.from_study import StudyLike, activations_of, probes_of
from kappa_lens.probing.gap import measured_rows
from kappa_lens.probing.probes import Probes, linear_knowledge, site_frame
from kappa_lens.utils.errors import KappaLensError, warn

_NULL_DRAWS = 100
_HALVINGS = 3


def measure_geometry(
    probes: Probes | StudyLike,
    activations: Activations | None = None,
    *,
    against: Float[Tensor, "*direction d"] | Mapping[str, Tensor] | None = None,
    jacobian: Float[Tensor, "layer d label"] | None = None,
    bands: bool = False,
    split: str | None = "test",
    seed: int = 0,
) -> pd.DataFrame:
    """Measure the mean principal angle (degrees) and CKA between the probes' subspaces, by layer.

    Each subspace is also compared with the option tokens' unembedding, and with the span of your
    own directions in `against`: [d], [direction, d] or [layer, direction, d], alone or by name.
    That layer axis has either all of the model's layers, or those that are measured.
    `jacobian`, from `measure_jacobian`, is compared with both probes and with the unembedding.
    `bands` adds CKA's 95% interval, what random subspaces score, and what two knowledge probes
    from disjoint halves of the training questions score.

    A study may stand for the probes, and brings its own activations. Both are its first fold's.
    """
    probes, activations = probes_of(probes), activations_of(probes, activations)
    rows = measured_rows(probes, activations, split)
    if jacobian is not None:
        jacobian = _at_measured_layers(jacobian, rows)
        if jacobian.shape[:-1] != rows.shape[1:]:
            raise KappaLensError(
                f"The Jacobian has shape {list(jacobian.shape)}, but these activations have "
                f"{list(rows.shape[1:])} a prompt; measure both on one model's residual stream."
            )
    return geometry_by_layer(
        probes,
        rows,
        against=against,
        jacobian=jacobian,
        bands_from=at_layers(activations, rows.layers) if bands else None,
        with_interval=bands,
        seed=seed,
    )


def geometry_by_layer(
    probes: Probes,
    rows: Activations,
    *,
    against: Tensor | Mapping[str, Tensor] | None = None,
    jacobian: Float[Tensor, "layer d label"] | None = None,
    bands_from: Activations | None = None,
    with_interval: bool = True,
    seed: int = 0,
) -> pd.DataFrame:
    """Do `measure_geometry`'s work on `rows`. The bands need the training split of `bands_from`."""
    n_answers, n_options = _commonest(rows.n_answers), _commonest(rows.n_options)
    others = _named_bases(against, rows)
    if rows.option_directions is not None:
        others["unembedding"] = [readout_basis(rows.option_directions, n_options)] * rows.n_layers
    if jacobian is not None:
        others["jacobian"] = [readout_basis(layer, n_options) for layer in jacobian]
    halves = list(_half_probes(bands_from, seed)) if bands_from else []
    generator = torch.Generator().manual_seed(int(seed))

    records = []
    for layer, head in product(rows.layers, np.ndindex(*rows.shape[2:-1])):
        site = layer, *head
        seen = rows.layer(layer)[:, *head].double()
        knowledge, prediction = probe_bases(probes, rows, site)
        angle, cka = compare(knowledge, prediction, seen)
        record = {"mean_angle": angle, "cka": cka}
        record |= _against_others(knowledge, prediction, others, rows.layers.index(layer), seen)
        if with_interval:
            ends = cka_band(seen @ knowledge, seen @ prediction, rows.clusters, int(seed))
            record["cka_low"], record["cka_high"] = ends
        if bands_from:
            draws = torch.randn(_NULL_DRAWS, len(knowledge), n_options - 1, generator=generator)
            null = [compare(knowledge, draw, seen) for draw in torch.linalg.qr(draws.double()).Q]
            pairs = [[readout_basis(p[site].weight, n_answers) for p in pair] for pair in halves]
            ceiling = [compare(first, second, seen) for first, second in pairs]
            record |= _band("null", null, tail=0.025) | _band("ceiling", ceiling, tail=0)
        records.append(record)
    return site_frame(rows).assign(**pd.DataFrame(records).to_dict("list"))


def _against_others(
    knowledge: Float[Tensor, "d rank"],
    prediction: Float[Tensor, "d rank"],
    others: Mapping[str, list[Tensor]],
    place: int,
    seen: Float[Tensor, "prompt d"],
) -> dict[str, float]:
    """Compare both probes with each other subspace, and the Jacobian with the unembedding."""
    pairs = {}
    for name, bases in others.items():
        pairs[f"knowledge_{name}"] = knowledge, bases[place]
        pairs[f"prediction_{name}"] = prediction, bases[place]
    if "jacobian" in others and "unembedding" in others:
        pairs["jacobian_unembedding"] = others["jacobian"][place], others["unembedding"][place]
    record = {}
    for name, (first, second) in pairs.items():
        record[f"{name}_angle"], record[f"{name}_cka"] = compare(first, second, seen)
    return record


def probe_bases(
    probes: Probes, rows: Activations, site: tuple[int, ...]
) -> tuple[Float[Tensor, "d rank"], Float[Tensor, "d rank"]]:
    """Return the knowledge and the prediction subspace, for the commonest number of options."""
    knowledge = linear_knowledge(probes, "Geometry")[site].weight
    prediction = probes.prediction[site].weight
    return (
        readout_basis(knowledge, _commonest(rows.n_answers)),
        readout_basis(prediction, _commonest(rows.n_options)),
    )


def _commonest(counts: Tensor) -> int:
    return int(counts.mode().values)


def _at_measured_layers(by_layer: Float[Tensor, "layer ..."], rows: Activations) -> Tensor:
    """Pick the rows' layers, if the tensor has all of the model's."""
    return by_layer[rows.layers] if len(by_layer) == model_depth(rows) else by_layer


def _named_bases(
    against: Tensor | Mapping[str, Tensor] | None, rows: Activations
) -> dict[str, list[Tensor]]:
    if against is None:
        return {}
    named = against if isinstance(against, Mapping) else {"against": against}
    bases, width, depth = {}, rows.shape[-1], model_depth(rows)
    for name, given in named.items():
        directions = _directions(name, given)
        if directions.ndim == 3:
            directions = _at_measured_layers(directions, rows)
        if directions.shape[-1] != width or directions.shape[:-2] not in ((), (rows.n_layers,)):
            raise KappaLensError(
                f"The directions {name!r} have shape {list(directions.shape)}; give [{width}], "
                f"[direction, {width}] or [{rows.n_layers}, direction, {width}]."
            )
        is_one_a_layer = directions.ndim == 2 and len(directions) in (rows.n_layers, depth)
        if is_one_a_layer and len(directions) > 1:
            warn(
                f"{name!r} is read as one subspace; for a direction a layer, pass it [:, None].",
                depth=3,
            )
        bases[name] = [orthonormal(layer.T) for layer in directions.expand(rows.n_layers, -1, -1)]
    return bases


def _directions(name: str, given: Any) -> Tensor:
    if name == "unembedding":
        raise KappaLensError("The name 'unembedding' is taken; give your directions another.")
    try:
        parts = list(map(torch.as_tensor, given))
        directions = torch.atleast_2d(torch.stack(parts).detach().cpu())
        if directions.isfinite().all():
            return directions
    except (TypeError, ValueError, RuntimeError):
        pass
    raise KappaLensError(f"The directions {name!r} must be a tensor of finite numbers.")


def _half_probes(activations: Activations, seed: int) -> Iterator[list[LinearProbe]]:
    """Yield two knowledge probes, from disjoint halves of the training questions."""
    train, validation = activations.split("train"), activations.split("validation")
    if len(set(train.clusters)) < 2:
        return
    for repeat in range(_HALVINGS):
        sides = np.array(
            assign_clusters(train.clusters, {"left": 0.5, "right": 0.5}, seed + repeat)
        )
        halves = [train.select(np.flatnonzero(sides == s).tolist()) for s in ("left", "right")]
        yield [for_target(fit_layers(half, validation, ["knowledge"])[0], 0) for half in halves]


def _band(name: str, scores: list[tuple[float, float]], tail: float) -> dict[str, float]:
    bounds = np.quantile(scores or [(np.nan, np.nan)], [tail, 1 - tail], axis=0)
    return {
        f"{name}_{measure}_{side}": float(bounds[row, column])
        for column, measure in enumerate(("angle", "cka"))
        for row, side in enumerate(("low", "high"))
    }
