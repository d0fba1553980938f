"""The paper's KAPPA (Park, Pyun and Jo 2026): its equation, its edit, both recipes and the fit.

    h' = h + W (Wᵀ W)⁻¹ (α·z_know + β·sign(z_know) − z_pred)

is the smallest change to a residual h that gives the prediction probe, whose weight is W, the
logits that the knowledge probe asks for.

probing/probes.py fits the two probes. The paper's prediction probe learns the model's choice, and
the default one its whole distribution. `Edit.hooks` in base.py places the edit at the prompt's last
token, or with `start=` at every generated one. docs/method.md lists each departure from the paper.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.edits.base import Counts, Edit, Residual, State
from kappa_lens.maths.mlp import MlpProbe
from kappa_lens.maths.options import centered, contrasts
from kappa_lens.maths.softmax import LinearProbe
from kappa_lens.probing.display import ShowsFrame
from kappa_lens.probing.from_study import StudyLike, probes_of
from kappa_lens.probing.probes import (
    Probes,
    knowledge_probe,
    probe_tensors,
    probed_model_depth,
    require_last_residual,
    require_layers,
    stored_probe,
)
from kappa_lens.utils.devices import cached_on_device, to_device
from kappa_lens.utils.disk import storage
from kappa_lens.utils.disk.files import write_file
from kappa_lens.utils.disk.migrations import upgraded
from kappa_lens.utils.errors import KappaLensError

PAPER_THRESHOLD = 0.85  # the prediction accuracy that the paper asks of an edited layer


def write_matrix(weight: Float[Tensor, "d option"]) -> Float[Tensor, "option d"]:
    """Return (Wᵀ W)⁻¹ Wᵀ, the map from a wanted change of logits to the edit, in float64.

    A softmax fixes only k − 1 directions, so Wᵀ W is singular. We solve in a basis of contrasts,
    and the target is met up to a constant.
    """
    basis = contrasts(weight.shape[1])
    return basis @ torch.linalg.pinv(weight.double() @ basis, rtol=1e-5)


def write_matrices(weight: Float[Tensor, "d option"]) -> Float[Tensor, "n_options option d"]:
    """Return the write matrix for each number of options k, at index k − 2."""
    width, n_slots = weight.shape
    writes = torch.zeros(n_slots - 1, n_slots, width, dtype=torch.float64)
    for k in range(2, n_slots + 1):
        writes[k - 2, :k] = write_matrix(weight[:, :k])
    return writes


def target_logits(
    knowledge: Float[Tensor, "*row option"],
    n_options: Int[Tensor, "*#row"],
    alpha: float,
    beta: float,
) -> Float[Tensor, "*row option"]:
    """Return α·z_know + β·sign(z_know), with the knowledge logits centred."""
    knowledge = centered(knowledge, n_options)
    return alpha * knowledge + beta * knowledge.sign()


@dataclass(frozen=True)
class Step:
    """One edited layer."""

    layer: int
    prediction: LinearProbe
    write: Float[Tensor, "n_options option d_model"]


@dataclass(frozen=True)
class Reader:
    """A knowledge probe. What it reads holds for its own layer and on, until the next reader."""

    layer: int
    knowledge: LinearProbe | MlpProbe


@dataclass(frozen=True, eq=False, repr=False)
class Kappa(Edit, ShowsFrame):
    """A fitted KAPPA edit. It needs no model, and with no steps it leaves the model as it is.

    Attributes:
        readers: Each has a `layer` and its `knowledge` probe.
        steps: Each has an edited `layer`, its `prediction` probe and a `write` tensor.
        alpha: Multiplies the knowledge logits.
        beta: Is added in the direction of their signs.
        origin: The model, the prompt format and the questions that it was fitted on.
        span: How many of the prompt's last tokens take the last one's change.
    """

    readers: Sequence[Reader]
    steps: Sequence[Step]
    alpha: float
    beta: float
    origin: Mapping[str, Any] = field(default_factory=dict)
    span: int = 1

    def __repr__(self) -> str:
        if not self.steps:
            return "<Kappa: no edit>"
        return f"<Kappa: layers {self.layers}, α = {self.alpha:g}, β = {self.beta:g}>"

    @property
    def layers(self) -> list[int]:  # type: ignore[override]
        return [step.layer for step in self.steps]

    @property
    def reads(self) -> list[int]:  # type: ignore[override]
        return [reader.layer for reader in self.readers if reader.layer not in self.layers]

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        if not self.steps:
            return {}
        strengths = {"alpha": self.alpha, "beta": self.beta}
        return {"layers": self.layers, "read_layer": self.readers[0].layer} | strengths

    def to_frame(self) -> pd.DataFrame:
        """List the edited layers, one a row."""
        rows = [(layer, self._reader(layer).layer, self.alpha, self.beta) for layer in self.layers]
        return pd.DataFrame(rows, columns=["layer", "read_layer", "alpha", "beta"])

    def _reader(self, layer: int) -> Reader:
        return next(reader for reader in reversed(self.readers) if reader.layer <= layer)

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        reader = self._reader(layer)
        _require_fit(reader, residual, n_options)
        counts = to_device(n_options, residual.device)[:, None]
        if reader.layer == layer:
            knowledge = reader.knowledge.logits(residual)
            state["target"] = target_logits(knowledge, counts, self.alpha, self.beta)
        if layer not in self.layers:
            return torch.zeros_like(residual)
        if "target" not in state:
            raise KappaLensError(f"Layer {reader.layer} was not read; attach all of hooks().")

        step = self.steps[self.layers.index(layer)]
        prediction = centered(step.prediction.logits(residual), counts)
        shortfall = state["target"].to(prediction) - prediction
        write = cached_on_device(step.write, residual.device)[counts[:, 0] - 2]
        change = shortfall @ write.to(prediction)
        if self.span > 1:  # as in the authors' code, the last token decides for the whole span
            change[:, -self.span : -1] = change[:, -1:]
        return change

    def change(
        self,
        residual: Float[Tensor, "*row d_model"],
        *,
        layer: int | None = None,
        read_from: Float[Tensor, "*row d_model"] | None = None,
        n_options: int | Sequence[int] | Int[Tensor, " row"] | None = None,
    ) -> Float[Tensor, "*row d_model"]:
        """Return what the edit adds to a residual after `layer`, by default the first edited one.

        Where the knowledge is read at an earlier layer, pass that layer's residual as `read_from`.
        """
        residual = torch.as_tensor(residual)
        if not self.steps:
            return torch.zeros_like(residual)
        layer = self.layers[0] if layer is None else layer
        if layer not in self.layers:
            raise KappaLensError(f"Layer {layer} is not edited; the layers are {self.layers}.")
        rows = residual.reshape(-1, 1, residual.shape[-1])
        n_options = self.origin.get("n_options", 2) if n_options is None else n_options
        counts = torch.as_tensor(n_options).reshape(-1).cpu().expand(len(rows))
        state = dict[str, Tensor]()
        if (read_layer := self._reader(layer).layer) != layer:
            if read_from is None:
                raise KappaLensError(
                    f"Layer {layer} uses the knowledge read at layer {read_layer}; pass that "
                    "layer's unedited residual as read_from."
                )
            self.shift(read_layer, torch.as_tensor(read_from).reshape(rows.shape), counts, state)
        return self.shift(layer, rows, counts, state).reshape(residual.shape)

    def save(self, path: str | Path) -> None:
        """Write one small safetensors file."""
        write_file(path, kappa_bytes(self))

    @classmethod
    def load(cls, path: str | Path) -> "Kappa":
        """Open what `save` or `kappa-lens run` wrote, in this or any earlier release."""
        about, tensors = storage.read(path, "kappa")
        about = upgraded("kappa", about)
        probe = partial(stored_probe, tensors)
        readers = [Reader(n, probe(f"{n}.knowledge")) for n in about["read_layers"]]
        steps = [Step(n, probe(f"{n}.prediction"), tensors[f"{n}.write"]) for n in about["layers"]]
        return cls(readers, steps, about["alpha"], about["beta"], about["origin"], about["span"])


def _require_fit(reader: Reader, residual: Residual, n_options: Counts) -> None:
    width, most = reader.knowledge.shape
    if residual.shape[-1] != width:
        raise KappaLensError(
            f"This edit has width {width}, but the residual stream has width "
            f"{residual.shape[-1]}; fit it again on this model."
        )
    if n_options.min() < 2 or n_options.max() > most:
        raise KappaLensError(
            f"This edit handles 2 to {most} options, not {n_options.unique().tolist()}; "
            "fit it on questions with as many."
        )


def kappa_bytes(kappa: Kappa) -> bytes:
    """Return the content of a saved edit's file."""
    tensors = probe_tensors(
        {f"{step.layer}.prediction": step.prediction for step in kappa.steps}
        | {f"{reader.layer}.knowledge": reader.knowledge for reader in kappa.readers}
    )
    tensors |= {f"{step.layer}.write": step.write for step in kappa.steps}
    about = {
        "layers": kappa.layers,
        "read_layers": [reader.layer for reader in kappa.readers],
        "alpha": kappa.alpha,
        "beta": kappa.beta,
        "span": kappa.span,
        "origin": kappa.origin,
    }
    return storage.serialise("kappa", about, tensors)


def no_edit(probes: Probes) -> Kappa:
    """Return the edit that leaves the model as it is."""
    return Kappa([], [], 0.0, 0.0, probes.origin)


def paper_first_layer(probes: Probes, count: int) -> tuple[int, bool]:
    """Find where the paper's run of `count` layers starts, and whether any run passed its rule.

    It is the run with the best knowledge accuracy among those whose prediction probes all reach
    85% on validation. If there is none, it is the best of all runs.
    """
    runs = probes.validation[["knowledge_accuracy", "prediction_accuracy"]].rolling(count)
    knowledge = runs.mean()["knowledge_accuracy"]
    passing = knowledge[runs.min()["prediction_accuracy"] >= PAPER_THRESHOLD]
    last = (knowledge if passing.empty else passing).idxmax()
    return int(last) - count + 1, not passing.empty


def _paper_starts(probes: Probes, count: int) -> list[int]:
    first, _ = paper_first_layer(probes, count)
    return [first]


def _default_starts(probes: Probes, count: int) -> list[int]:
    """Start where the knowledge is read, as late as leaves a block after the edit, and halfway.

    Early prediction probes may only correlate with the answer; later ones steer it. An edit
    after the last block would merely write the probe's answer into the logits.
    """
    latest = max(len(probes.validation) - 1 - count, 0)
    earliest = min(probes.best_layer, latest)
    return [earliest, (earliest + latest) // 2, latest]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to turn probes into edits, and which settings to try.

    Attributes:
        name: As `fit_probes` takes it.
        reads_at_each_layer: Whether each edited layer reads the knowledge anew. Otherwise it is
            read once, at the best layer up to the first edited one, before any edit disturbs it.
        starts: Gives the first layers to try, for a run of so many layers.
        one_layer_alphas: The values of α to try on one layer.
        alphas: Those for several layers.
        betas: The values of β.
        fixed_layers: If given, an edit of n layers takes the first n of these, not a `start`.
        span: How many of the prompt's last tokens are edited.
    """

    name: str
    reads_at_each_layer: bool
    starts: Callable[[Probes, int], list[int]]
    one_layer_alphas: Sequence[float]
    alphas: Sequence[float]
    betas: Sequence[float]
    fixed_layers: Sequence[int] = ()
    span: int = 1

    def fit(
        self, probes: Probes, layers: Sequence[int], alpha: float = 1.0, beta: float = 0.0
    ) -> Kappa:
        """Make the edit at `layers`, which must be in order."""
        steps = []
        for layer in layers:
            prediction = probes.prediction[layer]
            steps.append(Step(layer, prediction, write_matrices(prediction.weight).float()))
        read_layers = layers
        if layers and not self.reads_at_each_layer:
            read_layers = knowledge_probe(probes).best_site(last_layer=layers[0])
        readers = [Reader(layer, probes.knowledge[layer]) for layer in read_layers]
        return Kappa(readers, steps, float(alpha), float(beta), probes.origin, self.span)

    def unmet_rule(self, probes: Probes, count: int) -> bool:
        """Say whether it chooses layers by the paper's rule, and no run of `count` passes that."""
        if self.fixed_layers or self.starts is not _paper_starts:
            return False
        _, has_passed = paper_first_layer(probes, count)
        return not has_passed


# As published: one run of layers, chosen by rule, and a fixed strength.
PAPER = Recipe(
    name="paper",
    reads_at_each_layer=True,
    starts=_paper_starts,
    one_layer_alphas=[30.0],
    alphas=[10.0],
    betas=[0.0],
)
# For models on which those settings fail: validation chooses the layers and the strength.
DEFAULT = Recipe(
    name="default",
    reads_at_each_layer=False,
    starts=_default_starts,
    one_layer_alphas=[1.0, 3.0, 10.0, 30.0],
    alphas=[1.0, 3.0, 10.0, 30.0],
    betas=[0.0, 2.0, 6.0],
)
RECIPES = {recipe.name: recipe for recipe in (PAPER, DEFAULT)}


def fit_kappa(
    probes: Probes | StudyLike,
    *,
    layers: int | Sequence[int] | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Kappa:
    """Make the edit at `layers`, in the probes' recipe, with no tuning.

    Without `layers`, the default recipe edits the last layer but one, and the paper's follows the
    paper's rule for one layer.

    The paper's recipe reads the knowledge anew at each edited layer. The default reads it once,
    at the best layer up to the first edited one, before any edit has disturbed it.
    """
    probes = probes_of(probes)
    require_last_residual(probes, "KAPPA")
    layers = _usual_layer(probes) if layers is None else layers
    chosen = sorted(set(torch.as_tensor(layers).reshape(-1).tolist()))
    require_layers(probes, chosen)
    return RECIPES[probes.recipe].fit(probes, chosen, alpha, beta)


def _usual_layer(probes: Probes) -> int:
    """Choose one layer to edit from the probes alone.

    A write at the knowledge layer often leaves the model's answer as it was, so the default takes
    the latest probed layer that leaves a block after it, unless the knowledge is read later still.
    """
    if probes.recipe == PAPER.name:
        place, _ = paper_first_layer(probes, 1)
        return probes.layers[place]
    depth = probed_model_depth(probes)
    before_the_last = [layer for layer in probes.layers if layer + 1 != depth]
    return max([probes.best_layer, *before_the_last])


def kappa_candidates(
    probes: Probes,
    recipe: Recipe,
    count: int,
    first_layers: Sequence[int] | None = None,
    alphas: Sequence[float] | None = None,
    betas: Sequence[float] | None = None,
) -> list[Kappa]:
    """List the edits of `count` layers to try on validation. None leaves a choice to the recipe."""
    depth = len(probes.validation)
    alphas = alphas or (recipe.one_layer_alphas if count == 1 else recipe.alphas)
    betas = betas or recipe.betas
    count = min(count, depth)
    if recipe.fixed_layers and not first_layers:
        runs = [sorted(recipe.fixed_layers[:count])]
    else:
        starts = sorted(set(first_layers or recipe.starts(probes, count)))
        runs = [list(range(start, min(start + count, depth))) for start in starts]
    edits = [recipe.fit(probes, run) for run in runs]
    return [
        replace(edit, alpha=float(alpha), beta=float(beta))
        for edit, alpha, beta in product(edits, alphas, betas)
    ]
