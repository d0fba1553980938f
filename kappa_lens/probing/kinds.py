"""The kinds of probe that read the right answer. To add one, subclass `Probe` and list it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import pandas as pd
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from kappa_lens.maths.mlp import MlpProbe
from kappa_lens.maths.options import Logits, accuracy, centered, masked
from kappa_lens.maths.softmax import LinearProbe
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.fitting import (
    by_site,
    fit_layers,
    fit_mlp_layers,
    fit_option_layers,
    for_target,
)

VectorByLayer = Mapping[int, Float[Tensor, " d"]]


@dataclass(frozen=True)
class Probe(ABC):
    """A probe that reads the right answer, fitted at every layer.

    A subclass says how to fit its weights and how to read one layer. A study then gives it a row
    among the methods, at its best layer on validation, and the controls that every probe has.

    Attributes:
        weights: Whatever `fit_weights` returned.
        validation: Its `accuracy` and `loss` by `layer`, and by `head` where there are heads.
        name: Its row in a study's results.
        title: What a sentence calls it.
        about: What the report says under its name.
        control_suffix: Ends the names of its controls, as in `choices_only_mlp`.
        setting: The field of `StudyConfig` that turns it on, or None if every study has it.
        n_shuffles: How many draws the control on shuffled answers averages.
    """

    weights: Any
    validation: pd.DataFrame

    name: ClassVar[str]
    title: ClassVar[str]
    about: ClassVar[str]
    control_suffix: ClassVar[str]
    setting: ClassVar[str | None] = None
    n_shuffles: ClassVar[int] = 1

    @staticmethod
    @abstractmethod
    def fit_weights(train: Activations, validation: Activations) -> Any:
        """Fit at every layer. `validation` is there to choose a penalty or when to stop."""

    @staticmethod
    @abstractmethod
    def read_layer(
        weights: Any, rows: Activations, layer: int
    ) -> Float[Tensor, "prompt *head option"]:
        """Return the logits at one layer, with −inf past each row's last option."""

    @classmethod
    def fit(cls, train: Activations, validation: Activations) -> Self:
        """Fit at every layer, and score each on validation."""
        return cls.scored(cls.fit_weights(train, validation), validation)

    @classmethod
    def scored(cls, weights: Any, validation: Activations) -> Self:
        """Make the probe from weights that are already fitted."""
        table = []
        for layer in validation.layers:
            logits = cls.read_layer(weights, validation, layer)
            for head, site in enumerate(by_site(logits)):
                row: dict[str, Any] = {"layer": layer}
                if logits.ndim > 2:
                    row["head"] = head
                row["accuracy"] = accuracy(site, validation.answers)
                row["loss"] = cross_entropy(site, validation.answers).item()
                table.append(row)
        return cls(weights, pd.DataFrame(table))

    def best_site(self, last_layer: int | None = None) -> list[int]:
        """Return the best layer up to `last_layer`, then its best head where there are heads."""
        sites = self.validation
        if last_layer is not None:
            sites = sites[sites["layer"] <= last_layer]
        return self._ranked(sites).filter(["layer", "head"]).iloc[0].tolist()

    @property
    def best_layer(self) -> int:
        return self.best_site()[0]

    def read(self, rows: Activations) -> Logits:
        """Return the logits at the best site."""
        layer, *head = self.best_site()
        logits = self.read_layer(self.weights, rows, layer)
        return logits[:, head[0]] if head else logits

    def _ranked(self, sites: pd.DataFrame) -> pd.DataFrame:
        """Put the most accurate site first. Ties go to the lower loss."""
        return sites.sort_values(["accuracy", "loss"], ascending=[False, True], kind="stable")


class KnowledgeProbe(Probe):
    """The paper's knowledge probe: a linear classifier over the slots, at the last token."""

    name = "knowledge_probe"
    title = "the knowledge probe"
    about = "what KAPPA aims at"
    control_suffix = ""

    @staticmethod
    def fit_weights(train: Activations, validation: Activations) -> LinearProbe | MlpProbe:
        probes, _, _ = fit_layers(train, validation, ["knowledge"])
        return for_target(probes, 0)

    @staticmethod
    def read_layer(
        weights: LinearProbe | MlpProbe, rows: Activations, layer: int
    ) -> Float[Tensor, "prompt *head option"]:
        return read_slots(weights, rows, layer, rows.n_answers)


class MlpKnowledgeProbe(KnowledgeProbe):
    """The knowledge probe with a hidden layer."""

    name = "mlp_probe"
    title = "the MLP probe"
    about = "a knowledge probe with a hidden layer"
    control_suffix = "_mlp"
    setting = "mlp"

    @staticmethod
    def fit_weights(train: Activations, validation: Activations) -> MlpProbe:
        return fit_mlp_layers(train, validation)


class OptionProbe(Probe):
    """One vector a layer, which scores each option at the option's own last token.

    It has no slots, so neither the symbols nor the number of options enter.
    """

    name = "option_probe"
    title = "the option probe"
    about = "reads each option at its own last token"
    control_suffix = "_option"
    setting = "portable"
    # One vector leans towards or away from the right options in every question at once, so by
    # luck a single shuffle can land 30 points from chance.
    n_shuffles = 16

    @staticmethod
    def fit_weights(train: Activations, validation: Activations) -> VectorByLayer:
        vectors, _ = fit_option_layers(train, validation)
        return dict(zip(train.layers, vectors, strict=True))

    @staticmethod
    def read_layer(weights: VectorByLayer, rows: Activations, layer: int) -> Logits:
        scores = rows.option_layer(layer) @ weights[layer]
        return masked(centered(scores, rows.n_options), rows.n_options)

    def _ranked(self, sites: pd.DataFrame) -> pd.DataFrame:
        """Go by loss alone, which tells layers apart on fewer questions than accuracy does."""
        return sites.sort_values("loss", kind="stable")


PROBES: list[type[Probe]] = [KnowledgeProbe, MlpKnowledgeProbe, OptionProbe]


def read_slots(
    weights: LinearProbe | MlpProbe, rows: Activations, layer: int, n_classes: Tensor
) -> Float[Tensor, "prompt *head option"]:
    """Return the logits of a classifier over the slots. `n_classes` has a count for each row."""
    residuals = rows.layer(layer)
    over_heads = [1] * (residuals.ndim - 2)
    logits = weights[layer].logits(residuals, n_classes.view(-1, *over_heads))
    return logits[..., : rows.option_logits.shape[1]]
