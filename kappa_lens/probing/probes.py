"""The knowledge probe and the prediction probe, at every layer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.origin import record_of
from kappa_lens.data.prompts import questions_of
from kappa_lens.maths.calibration import fit_temperature
from kappa_lens.maths.mlp import PENALTY, MlpProbe, fit_mlp
from kappa_lens.maths.options import accuracy, slot_mask
from kappa_lens.maths.softmax import PENALTIES, Examples, LinearProbe, fit_on, fit_softmax
from kappa_lens.probing.activations import Activations, require_answers
from kappa_lens.probing.option_probe import best_option_layer, fit_option_probe, score_options
from kappa_lens.utils import storage
from kappa_lens.utils.display import ShowsFrame
from kappa_lens.utils.errors import KappaLensError, require_kind
from kappa_lens.utils.files import write_file
from kappa_lens.utils.progress import progress_bar
from kappa_lens.utils.schema import Schema

RECIPES = ("paper", "default")
_FEATURES_A_FIT = 2**22  # values; layers are fitted together up to this, which bounds memory


@dataclass(frozen=True, eq=False, repr=False)
class Probes(ShowsFrame):
    """Both probes at every layer, from `fit_probes`.

    Attributes:
        knowledge: Has `weight` [layer, d, option] and `bias` [layer, option], in raw coordinates.
            Index it to pick a layer, and call `.logits(residuals)` on that. A hook point with
            heads adds that axis after the layer's. An MLP has two such parts, `hidden` and
            `output`.
        prediction: Likewise, and always linear.
        validation: What `to_frame` returns.
        recipe: "default" or "paper".
        hook_point: Where they read.
        origin: The model, the prompt format and the questions that they were fitted on.
        option: The option probe's vector at each layer, if the activations had the options.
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
    def best_layer(self) -> int:
        """The layer whose knowledge probe is most accurate on validation; ties go by loss."""
        return best_site(self)[0]

    @property
    def option_layer(self) -> int:
        """The layer whose option probe has the lowest loss on validation."""
        option_vectors(self)
        return best_option_layer(self.validation)

    def read_options(
        self, activations: Activations, layer: int | None = None
    ) -> Float[Tensor, "prompt option"]:
        """The option probe's logits, by default at `option_layer`, for any number of options."""
        _require_same_sites(self, activations)
        layer = self.option_layer if layer is None else layer
        return score_options(option_vectors(self)[layer], activations, layer)

    def to_frame(self) -> pd.DataFrame:
        """Each probe's accuracy, loss and chosen penalty on validation, and KLD's temperature."""
        return self.validation.copy()

    def save(self, path: str | Path) -> None:
        """One small safetensors file. Of the questions it holds only short hashes.

        It also holds the prompt format, and so any examples that the prompts begin with.
        """
        tensors = probe_tensors({"knowledge": self.knowledge, "prediction": self.prediction})
        if self.option is not None:
            tensors["option"] = self.option
        about = {name: getattr(self, name) for name in ("recipe", "hook_point", "origin")}
        about["validation"] = self.validation.to_dict("list")
        write_file(path, storage.serialise("probes", about, tensors))

    @classmethod
    def load(cls, path: str | Path) -> "Probes":
        """What `save` wrote, in this or any earlier release."""
        about, tensors = storage.read(path, "probes")
        knowledge, prediction = (stored_probe(tensors, n) for n in ("knowledge", "prediction"))
        about["validation"] = pd.DataFrame(about["validation"])
        probes = {"knowledge": knowledge, "prediction": prediction, "option": tensors.get("option")}
        return PROBES_SCHEMA.build(about | probes)


PROBES_SCHEMA = Schema(
    "probes", Probes, "knowledge prediction validation recipe hook_point origin option"
)


def probe_tensors(probes: Mapping[str, LinearProbe | MlpProbe]) -> dict[str, Tensor]:
    """As stored files name them."""
    tensors: dict[str, Tensor] = {}
    for name, probe in probes.items():
        parts = {f"{name}.{part}": value for part, value in vars(probe).items()}
        tensors |= probe_tensors(parts) if isinstance(probe, MlpProbe) else parts
    return tensors


def stored_probe(tensors: Mapping[str, Tensor], name: str) -> Any:
    """The `LinearProbe` or `MlpProbe` that `probe_tensors` gave that name."""
    if f"{name}.weight" in tensors:
        return LinearProbe(tensors[f"{name}.weight"], tensors[f"{name}.bias"])
    return MlpProbe(*(stored_probe(tensors, f"{name}.{part}") for part in ("hidden", "output")))


def best_site(probes: Probes, end: float = math.inf) -> list[int]:
    """The best layer before `end`, then its best head where there are heads."""
    ranked = probes.validation[probes.validation["layer"] < end].sort_values(
        ["knowledge_accuracy", "knowledge_loss"], ascending=[False, True], kind="stable"
    )
    return ranked.filter(["layer", "head"]).iloc[0].tolist()


def temperatures(probes: Probes) -> Float[Tensor, " site"]:
    """What KLD divides the knowledge logits by."""
    return torch.tensor(list(probes.validation["knowledge_temperature"]))


def best_temperature(probes: Probes) -> float:
    sites = probes.validation.filter(["layer", "head"])
    return temperatures(probes)[sites.to_numpy().tolist().index(best_site(probes))].item()


def read_layer(probes: Probes, activations: Activations, layer: int) -> tuple[Tensor, Tensor]:
    """The knowledge and the prediction logits, as [prompt, *head, option]."""
    residuals = activations.layer(layer)
    by_row = (-1,) + (1,) * (residuals.ndim - 2)
    knowledge = probes.knowledge[layer].logits(residuals, activations.n_answers.view(by_row))
    prediction = probes.prediction[layer].logits(residuals, activations.n_options.view(by_row))
    n_slots = activations.option_logits.shape[1]
    return knowledge[..., :n_slots], prediction[..., :n_slots]


def read_knowledge(probes: Probes, activations: Activations) -> Float[Tensor, "prompt option"]:
    """The best knowledge probe's logits."""
    require_match(probes, activations)
    layer, *head = best_site(probes)
    logits = read_layer(probes, activations, layer)[0]
    return logits[:, head[0]] if head else logits


def linear_knowledge(probes: Probes, use: str) -> LinearProbe:
    if not isinstance(probes.knowledge, LinearProbe):
        raise KappaLensError(f"{use} needs a linear knowledge probe; fit one without mlp=True.")
    return probes.knowledge


def option_vectors(probes: Probes) -> Float[Tensor, "layer d"]:
    if probes.option is None:
        raise KappaLensError("These probes have no option probe; collect with options=True.")
    return probes.option


def fitted_position(probes: Probes, use: str) -> int:
    """The token that the probes read."""
    if (position := probes.origin.get("position", -1)) is None:
        raise KappaLensError(
            f"{use} needs probes from one fixed position, not from a function; for those, use "
            "measure_gap on activations from collect."
        )
    return position


def require_recipe(recipe: str) -> None:
    if recipe not in RECIPES:
        raise KappaLensError(f"Unknown recipe {recipe!r}; use {' or '.join(map(repr, RECIPES))}.")


def require_last_residual(probes: Probes, use: str) -> None:
    if probes.hook_point != "resid_post" or probes.origin.get("position", -1) != -1:
        raise KappaLensError(f"{use} works on resid_post at the last token; fit the probes there.")


def _require_same_sites(probes: Probes, activations: Activations) -> None:
    fitted = probes.hook_point, list(probes.knowledge.shape[:-1])
    given = activations.hook_point, list(activations.shape[1:])
    if fitted != given:
        raise KappaLensError(
            "The probes read {} with shape {}, but these activations are {} with shape {}; "
            "collect them from the same model and hook point.".format(*fitted, *given)
        )


def require_match(probes: Probes, activations: Activations) -> None:
    _require_same_sites(probes, activations)
    require_slots(probes, activations.option_logits.shape[1])


def require_slots(probes: Probes, most: int) -> None:
    if most > probes.knowledge.shape[-1]:
        raise KappaLensError(
            f"The probes know {probes.knowledge.shape[-1]} options, but a question has "
            f"{most}; fit them on questions with as many."
        )


def by_site(values: Float[Tensor, "prompt *head d"]) -> Float[Tensor, "site prompt d"]:
    """A layer is one site, or one a head."""
    return rearrange(values, "prompt ... d -> (...) prompt d")


def site_frame(activations: Activations) -> pd.DataFrame:
    """The columns that name each site: layer, head where there are heads, and hook point."""
    counts = activations.shape[1:-1]
    names = ["layer", "head"][: len(counts)]
    sites = pd.MultiIndex.from_product([range(count) for count in counts], names=names)
    return sites.to_frame(index=False).assign(hook_point=activations.hook_point)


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
    kinds = ("knowledge", "choice" if recipe == "paper" else "distribution")
    probe, losses, penalties = fit_layers(train, validation, kinds, progress=progress)
    knowledge: LinearProbe | MlpProbe
    knowledge, prediction = (
        LinearProbe(probe.weight[..., i, :, :].contiguous(), probe.bias[..., i, :].contiguous())
        for i in range(2)
    )
    if mlp:
        knowledge, losses[:, 0] = fit_mlp_layers(train, validation, progress)
        penalties[:, 0] = PENALTY
    frame = site_frame(activations)
    origin = {**activations.origin, "recipe": recipe}
    origin["n_options"] = int(train.n_options.mode().values)
    origin["fewest_options"] = int(train.n_options.min())
    origin["most_options"] = int(train.n_answers.max())
    if train.prompts:
        origin |= record_of(questions_of(train.prompts), questions_of(validation.prompts))
    probes = Probes(knowledge, prediction, frame, recipe, activations.hook_point, origin)
    logits = [read_layer(probes, validation, layer) for layer in range(activations.n_layers)]
    labels = validation.answers, validation.option_logits.argmax(-1)
    for i, name in enumerate(("knowledge", "prediction")):
        frame[f"{name}_accuracy"] = [
            accuracy(site, labels[i]) for pair in logits for site in by_site(pair[i])
        ]
        frame[f"{name}_loss"] = losses[:, i].tolist()
        frame[f"{name}_penalty"] = [float(f"{p:.3g}") for p in penalties[:, i].tolist()]
    frame["knowledge_temperature"] = [
        fit_temperature(site, validation.answers) for pair in logits for site in by_site(pair[0])
    ]
    return with_option_probe(probes, activations, progress) if activations.has_options else probes


def with_option_probe(probes: Probes, activations: Activations, progress: bool) -> Probes:
    train, validation = activations.split("train"), activations.split("validation")
    vectors, by_layer = fit_option_probe(train, validation, progress)
    return replace(probes, validation=probes.validation.join(by_layer), option=vectors)


def fit_layers(
    train: Activations,
    validation: Activations,
    kinds: Sequence[str],
    penalties: Sequence[float] = PENALTIES,
    progress: bool = False,
) -> tuple[LinearProbe, Tensor, Tensor]:
    """Probes as [layer, *head, kind], then their losses and penalties as [site, kind]."""
    fit = partial(fit_on, train._device, partial(fit_softmax, penalties=penalties))
    chunks = _chunks(train, validation, kinds, progress)
    probes, losses, chosen = zip(*starmap(fit, chunks), strict=True)
    return _joined(probes, train), _on_cpu(losses), _on_cpu(chosen)


def fit_mlp_layers(
    train: Activations, validation: Activations, progress: bool = False
) -> tuple[MlpProbe, Float[Tensor, " site"]]:
    """Knowledge probes as [layer, *head], and their validation losses."""
    chunks = _chunks(train, validation, ["knowledge"], progress)
    probes, losses = zip(*starmap(partial(fit_on, train._device, fit_mlp), chunks), strict=True)
    hidden, output = [probe.hidden for probe in probes], [probe.output for probe in probes]
    return MlpProbe(_joined(hidden, train), _joined(output, train)), _on_cpu(losses)


def _chunks(
    train: Activations, validation: Activations, kinds: Sequence[str], progress: bool
) -> Iterator[tuple[Examples, Examples]]:
    """A few layers at a time, so that the whole need not fit in memory."""
    step = max(1, _FEATURES_A_FIT // train.layer(0).numel())

    def examples(rows: Activations, layers: range) -> Examples:
        features = torch.cat([by_site(rows.layer(layer)) for layer in layers])
        return Examples(features, *_targets(rows, kinds))

    for first in progress_bar(
        range(0, train.n_layers, step), "Fitting probes", disable=not progress
    ):
        layers = range(first, min(first + step, train.n_layers))
        yield examples(train, layers), examples(validation, layers)


def _joined(chunks: Sequence[LinearProbe], rows: Activations) -> LinearProbe:
    weight = _on_cpu([chunk.weight for chunk in chunks]).unflatten(0, rows.shape[1:-1])
    bias = _on_cpu([chunk.bias for chunk in chunks]).unflatten(0, rows.shape[1:-1])
    return LinearProbe(weight, bias)


def _on_cpu(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.cpu() for part in parts])


def _targets(activations: Activations, kinds: Sequence[str]) -> tuple[Tensor, Tensor]:
    require_answers(activations)
    logits = activations.option_logits
    one_hot = torch.eye(logits.shape[1])
    known = {
        "knowledge": (one_hot[activations.answers], activations.n_answers),
        "choice": (one_hot[logits.argmax(-1)], activations.n_options),
        "distribution": (logits.softmax(-1), activations.n_options),
    }
    targets, counts = zip(*(known[kind] for kind in kinds), strict=True)
    return torch.stack(targets), slot_mask(torch.stack(counts), logits.shape[1])
