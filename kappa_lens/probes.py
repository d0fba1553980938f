"""The knowledge probe and the prediction probe, at every layer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from kappa_lens.activations import Activations
from kappa_lens.display import ShowsFrame
from kappa_lens.errors import KappaLensError
from kappa_lens.maths.options import accuracy, slot_mask
from kappa_lens.maths.softmax import PENALTIES, Examples, LinearProbe, fit_softmax
from kappa_lens.questions.splits import digest
from kappa_lens.recipes import require_recipe

_FEATURES_A_FIT = 2**22  # values; layers are fitted together up to this, which bounds memory


@dataclass(frozen=True, eq=False, repr=False)
class Probes(ShowsFrame):
    """`knowledge.weight` is [layer, d, option] and `knowledge.bias` [layer, option], in raw
    coordinates; likewise `prediction`. A hook point with heads adds that axis after the layer's.
    """

    knowledge: LinearProbe
    prediction: LinearProbe
    validation: pd.DataFrame
    recipe: str
    hook_point: str
    origin: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"<Probes on {self.hook_point}: knowledge is best read at layer {self.best_layer}>"

    @property
    def best_layer(self) -> int:
        """The layer whose knowledge probe is most accurate on validation; ties go by loss."""
        return self._best_site()[0]

    def _best_site(self, end: float = math.inf) -> list[int]:
        """The best layer before `end`, then its best head where there are heads."""
        ranked = self.validation[self.validation["layer"] < end].sort_values(
            ["knowledge_accuracy", "knowledge_loss"], ascending=[False, True], kind="stable"
        )
        return ranked.filter(["layer", "head"]).iloc[0].tolist()

    def to_frame(self) -> pd.DataFrame:
        """Each probe's accuracy, loss and chosen penalty on the validation split."""
        return self.validation.copy()

    def _logits(self, activations: Activations, layer: int) -> tuple[Tensor, Tensor]:
        """Both probes' logits, as [prompt, *head, option]."""
        residuals = activations.layer(layer)
        by_row = (-1,) + (1,) * (residuals.ndim - 2)
        width = activations.option_logits.shape[1]
        return (
            self.knowledge[layer].logits(residuals, activations.n_answers.view(by_row))[
                ..., :width
            ],
            self.prediction[layer].logits(residuals, activations.n_options.view(by_row))[
                ..., :width
            ],
        )

    def _read(self, activations: Activations) -> Float[Tensor, "prompt option"]:
        """The best knowledge probe's logits."""
        self._require_match(activations)
        layer, *head = self._best_site()
        logits = self._logits(activations, layer)[0]
        return logits[:, head[0]] if head else logits

    def _require_match(self, activations: Activations) -> None:
        fitted = self.hook_point, list(self.knowledge.weight.shape[:-1])
        given = activations.hook_point, list(activations.stack.shape[1:])
        if fitted != given:
            raise KappaLensError(
                "The probes read {} with shape {}, but these activations are {} with shape {}; "
                "collect them from the same model and hook point.".format(*fitted, *given)
            )
        if (most := activations.option_logits.shape[1]) > self.knowledge.bias.shape[-1]:
            raise KappaLensError(
                f"The probes know {self.knowledge.bias.shape[-1]} options, but a question has "
                f"{most}; fit them on questions with as many."
            )


def require_answers(activations: Activations) -> None:
    if unknown := int((activations.answers < 0).sum()):
        raise KappaLensError(f"{unknown} prompts have no answer; this stage needs the answer key.")


def fit_probes(
    activations: Activations, *, recipe: str = "default", progress: bool = True
) -> Probes:
    """Fit on the training split, with each probe's L2 penalty chosen on validation.

    The prediction probe learns the model's distribution over the options, because a model that
    nearly always picks one symbol leaves hard labels nothing to teach. `recipe="paper"` uses them.
    """
    require_recipe(recipe)
    train, validation = activations.split("train"), activations.split("validation")
    kinds = ("knowledge", "choice" if recipe == "paper" else "distribution")
    probe, losses, penalties = fit_layers(train, validation, kinds, progress=progress)
    knowledge, prediction = (
        LinearProbe(probe.weight[..., i, :, :].contiguous(), probe.bias[..., i, :].contiguous())
        for i in range(2)
    )
    frame = site_frame(activations)
    origin = {
        **activations.origin,
        "recipe": recipe,
        "n_options": int(train.n_options.mode().values),
    }
    if train.prompts:  # so that later scoring can tell these questions from held-out ones
        parts = {"train": train.prompts, "validation": validation.prompts}
        origin["fitted_on"] = {
            name: sorted({digest(p.question) for p in own}) for name, own in parts.items()
        }
    probes = Probes(knowledge, prediction, frame, recipe, activations.hook_point, origin)
    logits = [probes._logits(validation, layer) for layer in range(activations.n_layers)]
    labels = validation.answers, validation.option_logits.argmax(-1)
    for i, name in enumerate(("knowledge", "prediction")):
        frame[f"{name}_accuracy"] = [
            accuracy(site, labels[i]) for pair in logits for site in by_site(pair[i])
        ]
        frame[f"{name}_loss"] = losses[:, i].tolist()
        frame[f"{name}_penalty"] = [float(f"{p:.3g}") for p in penalties[:, i].tolist()]
    return probes


def fit_layers(
    train: Activations,
    validation: Activations,
    kinds: Sequence[str],
    penalties: Sequence[float] = PENALTIES,
    progress: bool = False,
) -> tuple[LinearProbe, Tensor, Tensor]:
    """Probes as [layer, *head, kind], then their losses and penalties as [site, kind]."""
    parts = [(split, *_targets(split, kinds)) for split in (train, validation)]
    step = max(1, _FEATURES_A_FIT // train.layer(0).numel())
    device = "cuda" if torch.cuda.is_available() else "cpu"  # the process's current GPU
    fits = []
    for first in tqdm(range(0, train.n_layers, step), "Fitting probes", disable=not progress):
        layers = range(first, min(first + step, train.n_layers))
        fitting, tuning = (
            Examples(
                torch.cat([by_site(split.layer(layer)) for layer in layers]).to(device),
                targets.to(device),
                valid.to(device),
            )
            for split, targets, valid in parts
        )
        probe, loss, penalty = fit_softmax(fitting, tuning, penalties)
        fits.append([tensor.cpu() for tensor in (probe.weight, probe.bias, loss, penalty)])
    weight, bias, loss, penalty = map(torch.cat, zip(*fits, strict=True))
    sites = train.stack.shape[1:-1]
    return LinearProbe(weight.unflatten(0, sites), bias.unflatten(0, sites)), loss, penalty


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


def by_site(values: Float[Tensor, "prompt *head d"]) -> Float[Tensor, "site prompt d"]:
    """A layer is one site, or one a head."""
    return rearrange(values, "prompt ... d -> (...) prompt d")


def site_frame(activations: Activations) -> pd.DataFrame:
    """The columns that name each site: layer, head where there are heads, and hook point."""
    counts = activations.stack.shape[1:-1]
    names = ["layer", "head"][: len(counts)]
    sites = pd.MultiIndex.from_product([range(count) for count in counts], names=names)
    return sites.to_frame(index=False).assign(hook_point=activations.hook_point)
