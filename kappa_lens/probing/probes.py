"""Fit the knowledge probe and the prediction probe at every layer, and read with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.origin import fitted_record
from kappa_lens.data.prompts import questions_of
from kappa_lens.maths.calibration import fit_temperature
from kappa_lens.maths.mlp import PENALTY, MlpProbe
from kappa_lens.maths.options import Logits, accuracy
from kappa_lens.maths.softmax import LinearProbe
from kappa_lens.probing.activations import Activations, at_layers, model_depth
from kappa_lens.probing.display import ShowsFrame
from kappa_lens.probing.fitting import (
    by_site,
    fit_layers,
    fit_mlp_layers,
    fit_option_layers,
    for_target,
)
from kappa_lens.probing.kinds import (
    KnowledgeProbe,
    MlpKnowledgeProbe,
    OptionProbe,
    Probe,
    read_slots,
)
from kappa_lens.utils.disk import storage
from kappa_lens.utils.disk.files import write_file
from kappa_lens.utils.disk.migrations import upgraded
from kappa_lens.utils.disk.schema import Schema
from kappa_lens.utils.errors import KappaLensError, require_kind
from kappa_lens.utils.layers import place_of

# What the prediction probe learns in each recipe. edits/kappa.py has the rest of the recipes.
_PREDICTION_TARGETS = {"paper": "choice", "default": "distribution"}


@dataclass(frozen=True, eq=False, repr=False)
class Probes(ShowsFrame):
    """Both probes at every layer that was collected, from `fit_probes`.

    Attributes:
        knowledge: Has `weight` [layer, d, option] and `bias` [layer, option], in raw coordinates.
            That axis follows `layers`. Index the probe with a layer's number in the model, and
            call `.logits(residuals)` on that. A hook point with heads adds that axis after the
            layer's. An MLP has two such parts, `hidden` and `output`.
        prediction: Likewise, and always linear.
        validation: What `to_frame` returns.
        recipe: "default" or "paper".
        hook_point: Where they read.
        origin: The model, the prompt format and the questions that they were fitted on.
        option: The option probe's vector at each of `layers`, if the activations had the options.
    """

    knowledge: LinearProbe | MlpProbe
    prediction: LinearProbe
    validation: pd.DataFrame
    recipe: str
    hook_point: str
    origin: Mapping[str, Any]
    option: Float[Tensor, "layer d"] | None = None

    def __repr__(self) -> str:
        return f"<Probes on {self.hook_point}: knowledge is best read at layer {self.best_layer}>"

    @property
    def layers(self) -> list[int]:
        """The model's layers that have probes, in order."""
        return list(self.prediction.layers or range(len(self.prediction.weight)))

    @property
    def best_layer(self) -> int:
        """The layer whose knowledge probe is most accurate on validation; ties go by loss."""
        return knowledge_probe(self).best_layer

    @property
    def option_layer(self) -> int:
        """The layer whose option probe has the lowest loss on validation."""
        return option_probe(self).best_layer

    def read_options(self, activations: Activations, layer: int | None = None) -> Logits:
        """Return the option probe's logits at `layer`, by default `option_layer`.

        The questions may have any number of options.
        """
        _require_same_sites(self, activations)
        probe = option_probe(self)
        layer = probe.best_layer if layer is None else int(layer)
        require_layers(self, [layer])
        return probe.read_layer(probe.weights, activations, layer)

    def to_frame(self) -> pd.DataFrame:
        """List each probe's accuracy, loss and penalty on validation, and KLD's temperature."""
        return self.validation.copy()

    def save(self, path: str | Path) -> None:
        """Write one small safetensors file. Of the questions it holds only short hashes.

        It also holds the prompt format, and so any examples that the prompts begin with.
        """
        tensors = probe_tensors({"knowledge": self.knowledge, "prediction": self.prediction})
        if self.option is not None:
            tensors["option"] = self.option
        about = {
            "recipe": self.recipe,
            "hook_point": self.hook_point,
            "layers": self.prediction.layers,
            "origin": self.origin,
            "validation": self.validation.to_dict("list"),
        }
        write_file(path, storage.serialise("probes", about, tensors))

    @classmethod
    def load(cls, path: str | Path) -> "Probes":
        """Open what `save` wrote, in this or any earlier release. `path` may begin with hf://."""
        record, tensors = storage.read(path, "probes")
        record["validation"] = pd.DataFrame(record["validation"])
        layers = upgraded("probe", record)["layers"]
        for name in ("knowledge", "prediction"):
            record[name] = stored_probe(tensors, name, layers and tuple(layers))
        record["option"] = tensors.get("option")
        return PROBES_SCHEMA.build(record)


PROBES_SCHEMA = Schema(
    "probes", Probes, "knowledge prediction validation recipe hook_point origin option"
)


def fit_probes(
    activations: Activations, *, recipe: str = "default", mlp: bool = False, progress: bool = True
) -> Probes:
    """Fit on the training split, with each probe's L2 penalty chosen on validation.

    The prediction probe learns the model's distribution over the options, because a model that
    nearly always picks one symbol leaves hard labels nothing to teach. `recipe="paper"` uses them.
    With `mlp`, the knowledge probe has a hidden layer. Activations that have the options also
    give the option probe.
    """
    require_kind(activations, Activations, "kl.collect(model, questions)")
    require_recipe(recipe)
    train, validation = activations.split("train"), activations.split("validation")

    # The two linear probes share their features, so one fit serves both.
    targets = "knowledge", _PREDICTION_TARGETS[recipe]
    both, losses, penalties = fit_layers(train, validation, targets, progress=progress)
    knowledge: LinearProbe | MlpProbe = for_target(both, 0)
    prediction = for_target(both, 1)
    if mlp:
        knowledge = fit_mlp_layers(train, validation, progress)
        penalties[:, 0] = PENALTY

    table = site_frame(activations)
    _add_columns(table, "knowledge", KnowledgeProbe.scored(knowledge, validation), penalties[:, 0])
    choices = validation.option_logits.argmax(-1)
    predicted = _at_every_site(prediction, validation, validation.n_options)
    table["prediction_accuracy"] = [accuracy(logits, choices) for logits in predicted]
    table["prediction_loss"] = losses[:, 1].tolist()
    table["prediction_penalty"] = _rounded(penalties[:, 1])
    known = _at_every_site(knowledge, validation, validation.n_answers)
    table["knowledge_temperature"] = [fit_temperature(z, validation.answers) for z in known]

    vectors = None
    if activations.has_options:
        vectors, option_penalties = fit_option_layers(train, validation, progress)
        by_layer = dict(zip(train.layers, vectors, strict=True))
        _add_columns(table, "option", OptionProbe.scored(by_layer, validation), option_penalties)
    origin = _origin(train, validation, recipe)
    return Probes(knowledge, prediction, table, recipe, activations.hook_point, origin, vectors)


def _at_every_site(
    weights: LinearProbe | MlpProbe, rows: Activations, n_classes: Tensor
) -> list[Logits]:
    layers = (read_slots(weights, rows, layer, n_classes) for layer in rows.layers)
    return [site for logits in layers for site in by_site(logits)]


def _add_columns(table: pd.DataFrame, prefix: str, probe: Probe, penalties: Tensor) -> None:
    table[f"{prefix}_accuracy"] = probe.validation["accuracy"]
    table[f"{prefix}_loss"] = probe.validation["loss"]
    table[f"{prefix}_penalty"] = _rounded(penalties)


def _rounded(penalties: Tensor) -> list[float]:
    return [float(f"{penalty:.3g}") for penalty in penalties.tolist()]


def _origin(train: Activations, validation: Activations, recipe: str) -> dict[str, Any]:
    origin = {
        **train.origin,
        "recipe": recipe,
        "n_options": int(train.n_options.mode().values),
        "fewest_options": int(train.n_options.min()),
        "most_options": int(train.n_answers.max()),
    }
    if train.prompts:
        origin |= fitted_record(questions_of(train.prompts), questions_of(validation.prompts))
    return origin


def site_frame(activations: Activations) -> pd.DataFrame:
    """Make the columns that name each site: layer, head where there are heads, and hook point."""
    axes = [activations.layers, *map(range, activations.shape[2:-1])]
    sites = pd.MultiIndex.from_product(axes, names=["layer", "head"][: len(axes)])
    frame = sites.to_frame(index=False).assign(hook_point=activations.hook_point)
    frame.attrs["n_layers"] = model_depth(activations)  # the last row need not be the last layer
    return frame


def knowledge_probe(probes: Probes) -> KnowledgeProbe:
    """Return the knowledge probe alone."""
    kind = MlpKnowledgeProbe if isinstance(probes.knowledge, MlpProbe) else KnowledgeProbe
    return kind(probes.knowledge, _scores_of(probes, "knowledge"))


def option_probe(probes: Probes) -> OptionProbe:
    """Return the option probe alone."""
    if probes.option is None:
        raise KappaLensError("These probes have no option probe; collect with options=True.")
    by_layer = dict(zip(probes.layers, probes.option, strict=True))
    return OptionProbe(by_layer, _scores_of(probes, "option"))


def _scores_of(probes: Probes, prefix: str) -> pd.DataFrame:
    names = {f"{prefix}_accuracy": "accuracy", f"{prefix}_loss": "loss"}
    return probes.validation.filter(["layer", "head", *names]).rename(columns=names)


def read_layer(probes: Probes, activations: Activations, layer: int) -> tuple[Tensor, Tensor]:
    """Return the knowledge and the prediction logits at one layer, as [prompt, *head, option]."""
    knowledge = read_slots(probes.knowledge, activations, layer, activations.n_answers)
    prediction = read_slots(probes.prediction, activations, layer, activations.n_options)
    return knowledge, prediction


def read_knowledge(probes: Probes, activations: Activations) -> Logits:
    """Return the best knowledge probe's logits."""
    require_match(probes, activations)
    return knowledge_probe(probes).read(activations)


def temperatures(probes: Probes, layers: Sequence[int]) -> Float[Tensor, " site"]:
    """Return what KLD divides the knowledge logits by, at each site of those layers."""
    sites = probes.validation[probes.validation["layer"].isin(layers)]
    return torch.tensor(list(sites["knowledge_temperature"]))


def best_temperature(probes: Probes) -> float:
    """Return the temperature of the best knowledge probe."""
    sites = probes.validation.filter(["layer", "head"]).to_numpy().tolist()
    best = sites.index(knowledge_probe(probes).best_site())
    return temperatures(probes, probes.layers)[best].item()


def probe_tensors(probes: Mapping[str, LinearProbe | MlpProbe]) -> dict[str, Tensor]:
    """Name the probes' tensors as stored files do."""
    tensors: dict[str, Tensor] = {}
    for name, probe in probes.items():
        if isinstance(probe, MlpProbe):
            parts = {f"{name}.hidden": probe.hidden, f"{name}.output": probe.output}
            tensors |= probe_tensors(parts)
        else:
            tensors |= {f"{name}.weight": probe.weight, f"{name}.bias": probe.bias}
    return tensors


def stored_probe(
    tensors: Mapping[str, Tensor], name: str, layers: tuple[int, ...] | None = None
) -> Any:
    """Rebuild the `LinearProbe` or `MlpProbe` that `probe_tensors` gave that name."""
    if f"{name}.weight" in tensors:
        return LinearProbe(tensors[f"{name}.weight"], tensors[f"{name}.bias"], layers)
    hidden = stored_probe(tensors, f"{name}.hidden", layers)
    return MlpProbe(hidden, stored_probe(tensors, f"{name}.output", layers))


def linear_knowledge(probes: Probes, use: str) -> LinearProbe:
    """Return the knowledge probe's weights, for a `use` that needs them to be linear."""
    if not isinstance(probes.knowledge, LinearProbe):
        raise KappaLensError(f"{use} needs a linear knowledge probe; fit one without mlp=True.")
    return probes.knowledge


def fitted_position(probes: Probes, use: str) -> int:
    """Return the token that the probes read, for a `use` that needs it to be a fixed one."""
    position = probes.origin.get("position", -1)
    if position is None:
        raise KappaLensError(
            f"{use} needs probes from one fixed position, not from a function; for those, use "
            "measure_gap on activations from collect."
        )
    return position


def require_recipe(recipe: str) -> None:
    if recipe not in _PREDICTION_TARGETS:
        known = " or ".join(map(repr, _PREDICTION_TARGETS))
        raise KappaLensError(f"Unknown recipe {recipe!r}; use {known}.")


def require_last_residual(probes: Probes, use: str) -> None:
    if probes.hook_point != "resid_post" or probes.origin.get("position", -1) != -1:
        raise KappaLensError(f"{use} works on resid_post at the last token; fit the probes there.")


def require_layers(probes: Probes, layers: Sequence[int]) -> None:
    """Refuse layers that the model lacks, and those that have no probes."""
    depth = probed_model_depth(probes)
    if depth and not all(layer in range(depth) for layer in layers):
        raise KappaLensError(f"Layers {list(layers)} must lie in 0 to {depth - 1}.")
    for layer in layers:
        place_of(layer, probes.layers, "probes")


def at_probed_layers(probes: Probes, activations: Activations) -> Activations:
    """Keep the layers of the activations that have probes."""
    shared = [layer for layer in activations.layers if layer in probes.layers]
    if not shared:
        raise KappaLensError(
            f"The probes have layers {probes.layers}, but these activations have "
            f"{activations.layers}; pass layers=probes.layers to kl.collect."
        )
    return at_layers(activations, shared)


def require_match(probes: Probes, activations: Activations) -> None:
    _require_same_sites(probes, activations)
    require_slots(probes, activations.option_logits.shape[1])


def _require_same_sites(probes: Probes, activations: Activations) -> None:
    """Refuse another hook point or shape of model. The two may hold other layers of it."""
    depths = probed_model_depth(probes), model_depth(activations)
    fitted = [depths[0] or len(probes.layers), *probes.knowledge.shape[1:-1]]
    given = [depths[1] or activations.n_layers, *activations.shape[2:]]
    is_as_deep = None in depths or depths[0] == depths[1]
    if probes.hook_point != activations.hook_point or fitted[1:] != given[1:] or not is_as_deep:
        raise KappaLensError(
            f"The probes read {probes.hook_point} with shape {fitted}, but these activations are "
            f"{activations.hook_point} with shape {given}; collect them from the same model and "
            "hook point."
        )


def probed_model_depth(probes: Probes) -> int | None:
    """Return the model's number of layers, or None if only some were probed and it is unknown."""
    return probes.origin.get("n_layers") if probes.prediction.layers else len(probes.layers)


def require_slots(probes: Probes, most: int) -> None:
    if most > probes.knowledge.shape[-1]:
        raise KappaLensError(
            f"The probes know {probes.knowledge.shape[-1]} options, but a question has "
            f"{most}; fit them on questions with as many."
        )
