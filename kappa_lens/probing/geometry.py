"""How the two probes' subspaces lie, layer by layer."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.splits import deal
from kappa_lens.maths.subspaces import cka_band, compare, orthonormal, readout_basis
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.gap import measured_rows
from kappa_lens.probing.probes import Probes, fit_layers, linear_knowledge, site_frame
from kappa_lens.utils.errors import KappaLensError, warn

_NULL_DRAWS = 100
_HALVINGS = 3


def measure_geometry(
    probes: Probes,
    activations: Activations,
    *,
    against: Float[Tensor, "*direction d"] | Mapping[str, Tensor] | None = None,
    jacobian: Float[Tensor, "layer d label"] | None = None,
    bands: bool = False,
    split: str | None = "test",
    seed: int = 0,
) -> pd.DataFrame:
    """Mean principal angle (degrees) and CKA between the two probes' subspaces, one row a layer.

    Each subspace is also compared with the option tokens' unembedding, and with the span of your
    own directions in `against`: [d], [direction, d] or [layer, direction, d], alone or by name.
    `jacobian`, from `measure_jacobian`, is compared with both probes and with the unembedding.
    `bands` adds CKA's 95% interval, what random subspaces score, and what two knowledge probes
    from disjoint halves of the training questions score.
    """
    rows = measured_rows(probes, activations, split)
    if jacobian is not None and jacobian.shape[:-1] != rows.shape[1:]:
        raise KappaLensError(
            f"The Jacobian has shape {list(jacobian.shape)}, but these activations have "
            f"{list(rows.shape[1:])} a prompt; measure both on one model's residual stream."
        )
    bands_from = activations if bands else None
    return geometry_by_layer(probes, rows, against, bands_from, seed, jacobian, bands)


def geometry_by_layer(
    probes: Probes,
    rows: Activations,
    against: Tensor | Mapping[str, Tensor] | None = None,
    bands_from: Activations | None = None,
    seed: int = 0,
    jacobian: Float[Tensor, "layer d label"] | None = None,
    with_interval: bool = True,
) -> pd.DataFrame:
    n_answers, n_options = (
        int(counts.mode().values) for counts in (rows.n_answers, rows.n_options)
    )
    others = _named_bases(against, rows)
    if rows.option_directions is not None:
        others["unembedding"] = [readout_basis(rows.option_directions, n_options)] * rows.n_layers
    if jacobian is not None:
        others["jacobian"] = [readout_basis(layer, n_options) for layer in jacobian]
    halves = list(_half_probes(bands_from, seed)) if bands_from else []
    generator = torch.Generator().manual_seed(int(seed))
    records = []
    for site in np.ndindex(*rows.shape[1:-1]):
        seen = rows.layer(site[0])[:, *site[1:]].double()
        knowledge, prediction = probe_bases(probes, rows, site)
        record = dict(zip(("mean_angle", "cka"), compare(knowledge, prediction, seen), strict=True))
        for name, bases in others.items():
            for probe, basis in (("knowledge", knowledge), ("prediction", prediction)):
                angle, cka = compare(basis, bases[site[0]], seen)
                record |= {f"{probe}_{name}_angle": angle, f"{probe}_{name}_cka": cka}
        if jacobian is not None and "unembedding" in others:
            angle, cka = compare(others["jacobian"][site[0]], others["unembedding"][0], seen)
            record |= {"jacobian_unembedding_angle": angle, "jacobian_unembedding_cka": cka}
        if with_interval:
            ends = cka_band(seen @ knowledge, seen @ prediction, rows.clusters, int(seed))
            record["cka_low"], record["cka_high"] = ends
        if bands_from:
            draws = torch.randn(_NULL_DRAWS, len(knowledge), n_options - 1, generator=generator)
            null = [compare(knowledge, draw, seen) for draw in torch.linalg.qr(draws.double()).Q]
            pairs = [[readout_basis(half[site][0], n_answers) for half in pair] for pair in halves]
            ceiling = [compare(first, second, seen) for first, second in pairs]
            record |= _band("null", null, 0.025) | _band("ceiling", ceiling, 0)
        records.append(record)
    return site_frame(rows).join(pd.DataFrame(records))


def probe_bases(
    probes: Probes, rows: Activations, site: tuple[int, ...]
) -> tuple[Float[Tensor, "d rank"], Float[Tensor, "d rank"]]:
    """The knowledge and the prediction subspace, for the commonest option count."""
    return (
        readout_basis(
            linear_knowledge(probes, "Geometry").weight[site], int(rows.n_answers.mode().values)
        ),
        readout_basis(probes.prediction.weight[site], int(rows.n_options.mode().values)),
    )


def _named_bases(
    against: Tensor | Mapping[str, Tensor] | None, rows: Activations
) -> dict[str, list[Tensor]]:
    if against is None:
        return {}
    bases, width = {}, rows.shape[-1]
    for name, given in (against if isinstance(against, Mapping) else {"against": against}).items():
        directions = _directions(name, given)
        if directions.shape[-1] != width or directions.shape[:-2] not in ((), (rows.n_layers,)):
            raise KappaLensError(
                f"The directions {name!r} have shape {list(directions.shape)}; give [{width}], "
                f"[direction, {width}] or [{rows.n_layers}, direction, {width}]."
            )
        if directions.shape[:-1] == (rows.n_layers,) != (1,):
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


def _half_probes(activations: Activations, seed: int) -> Iterator[list[Tensor]]:
    train, validation = activations.split("train"), activations.split("validation")
    if len(set(train.clusters)) < 2:
        return
    for repeat in range(_HALVINGS):
        sides = np.array(deal(train.clusters, {"left": 0.5, "right": 0.5}, seed + repeat))
        halves = [train.select(np.flatnonzero(sides == s).tolist()) for s in ("left", "right")]
        yield [fit_layers(half, validation, ["knowledge"])[0].weight for half in halves]


def _band(name: str, scores: list[tuple[float, float]], tail: float) -> dict[str, float]:
    bounds = np.quantile(scores or [(np.nan, np.nan)], [tail, 1 - tail], axis=0)
    return {
        f"{name}_{measure}_{side}": float(bounds[row, column])
        for column, measure in enumerate(("angle", "cka"))
        for row, side in enumerate(("low", "high"))
    }
