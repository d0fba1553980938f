"""KAPPA's rivals. To add one, write its function here and list it in `BASELINES`."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.base import (
    Candidate,
    Counts,
    Edit,
    Place,
    Rescoring,
    Residual,
    State,
    Training,
)
from kappa_lens.maths.options import centered, masked, slot_mask
from kappa_lens.maths.softmax import Examples, fit_softmax
from kappa_lens.probing.activations import Activations, question_rows
from kappa_lens.utils.devices import cached_on_device
from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.fingerprint import fingerprint

if TYPE_CHECKING:  # a study passes the engine in, so edits/ need not import it
    from kappa_lens.engine import Engine, Lens

_CAA_DEPTHS = (0.4, 0.55, 0.7, 0.85)
# The vector can be a thousandth of the residual, so multipliers are also set by the edit's size.
_CAA_SIZES = (0.1, 0.4)
_PRIDE_SHARES = (0.05, 0.2, 1.0)
_LOGITS_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class SteeringVector(Edit):
    """CAA's edit. It adds `multiplier · vector` after `layer`, at the last `span` tokens."""

    layer: int
    vector: Float[Tensor, " d_model"] = field(repr=False)
    multiplier: float
    span: int = 1
    origin: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _is_tokenwise = True

    @property
    def layers(self) -> list[int]:  # type: ignore[override]
        return [self.layer]

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        return {"layers": self.layers, "multiplier": self.multiplier}

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        vector = cached_on_device(self.vector, residual.device).to(residual)
        return (self.multiplier * vector).expand_as(residual)


def caa(training: Training, engine: "Engine") -> list[SteeringVector]:
    """Add a steering vector at every token after the user's turn (CAA; Rimsky et al. 2024).

    The vector is the mean of h(right symbol) − h(wrong symbol), at the symbol's own token. Every
    wrong symbol counts equally, so over a question's rotations the symbols themselves cancel.
    """
    train, layers = training.train, caa_layers(training.train.n_layers)
    contrasts, span = _caa_contrasts(engine, train.prompts), engine.prompter.reply_length
    vectors = [contrasts.layer(place).mean(0) for place in range(len(layers))]
    return [
        SteeringVector(layer, vector, multiplier, span, train.origin)
        for layer, vector in zip(layers, vectors, strict=True)
        for multiplier in _multipliers(vector, train.layer(layer))
    ]


def caa_layers(depth: int) -> list[int]:
    return sorted({int(share * depth) for share in _CAA_DEPTHS})


def _caa_contrasts(engine: "Engine", prompts: Sequence[Prompt]) -> ActivationStore:
    return engine.after_answer(prompts, caa_layers(engine.model.n_layers))


def _caa_places(engine: "Engine") -> list[Place]:
    span = engine.prompter.reply_length
    return [Place([layer], span) for layer in caa_layers(engine.model.n_layers)]


def _multipliers(
    vector: Float[Tensor, " d_model"], residuals: Float[Tensor, "prompt d_model"]
) -> list[float]:
    """List 1, and the multipliers that make the edit certain shares of the residual's norm."""
    as_long = (residuals.norm(dim=-1).mean() / vector.norm().clamp(min=1e-12)).item()
    return sorted({1.0, *(float(f"{share * as_long:.2g}") for share in _CAA_SIZES)})


def dola(training: Training, engine: "Engine") -> list[Rescoring]:
    """Contrast the last layer's logits with an early layer's (DoLa; Chuang et al. 2024).

    As in the paper, and unlike its reference code, early layers pass through the final norm and
    each prompt chooses its own layer. Multiple choice uses no plausibility cut-off.
    """
    depth = training.train.n_layers
    # The paper counts blocks passed, so its even layers are the outputs of our odd ones.
    exits = list(range(1, depth - 1, 2)) or [0]
    lower = [layer for layer in exits if layer + 1 < depth / 2]
    upper = [layer for layer in exits if layer + 1 >= depth / 2]
    return [
        Rescoring(partial(_contrast_layers, engine, bucket), {"early_layers": bucket})
        for bucket in (lower, upper)
        if bucket
    ]


def _contrast_layers(
    engine: "Engine", bucket: Sequence[int], rows: Activations
) -> Float[Tensor, "prompt option"]:
    assert rows.lens_logits is not None
    # The choice needs the whole vocabulary's logits at every layer, so it is worth caching.
    about = ("dola", bucket, [fingerprint(rows.layer(layer)) for layer in (*bucket, -1)])
    furthest = engine.cached(about, partial(_furthest_layers, engine.model.lens, bucket, rows))
    early = rows.lens_logits[torch.arange(len(rows)), furthest]
    # The two log-normalisers are the same for every option, so they drop out.
    return masked(rows.option_logits - early, rows.n_options)


def _furthest_layers(
    lens: "Lens", bucket: Sequence[int], rows: Activations
) -> Int[Tensor, " prompt"]:
    """Return, for each prompt, the bucket's layer that diverges most from the last layer."""
    layers, furthest = (*bucket, -1), []
    step = max(1, _LOGITS_AT_ONCE // (len(layers) * len(lens.bias)))
    for some in torch.arange(len(rows)).split(step):
        part = rows.select(some.tolist())
        logits = lens.logits(torch.stack([part.layer(layer) for layer in layers], dim=1))
        furthest += _divergences(logits.softmax(-1)).argmax(-1).tolist()
    return torch.tensor(bucket)[furthest]


def _divergences(
    probabilities: Float[Tensor, "prompt layer vocabulary"],
) -> Float[Tensor, "prompt early_layer"]:
    """Return each early layer's Jensen–Shannon divergence from the last layer."""
    mixtures = (probabilities[:, :-1] + probabilities[:, -1:]) / 2
    entropies = _entropy(probabilities)
    return _entropy(mixtures) - (entropies[:, :-1] + entropies[:, -1:]) / 2


def _entropy(probabilities: Float[Tensor, "*row token"]) -> Float[Tensor, "*row"]:
    return -(probabilities * probabilities.clamp(min=1e-30).log()).sum(-1)


def cyclic(training: Training, engine: "Engine") -> list[Rescoring]:
    """Average each option's probability over the rotations (Zheng et al. 2024)."""
    return [Rescoring(average_rotations)]


def average_rotations(activations: Activations) -> Float[Tensor, "prompt option"]:
    averaged = torch.zeros_like(activations.option_logits)
    for rows in question_rows(activations):
        orders = torch.tensor([prompt.order for prompt in activations.prompts[rows]])
        shown = activations.option_logits[rows, : orders.shape[1]].softmax(-1)
        by_option = shown.gather(1, orders.argsort(-1)).mean(0)
        averaged[rows, : orders.shape[1]] = by_option[orders]
    return averaged.log()


def pride(training: Training, engine: "Engine") -> list[Rescoring]:
    """Estimate the prior over symbols from some questions, and divide by it (Zheng et al. 2024)."""
    questions = question_rows(training.train)
    random.Random(training.seed).shuffle(questions)
    candidates = []
    for share in _PRIDE_SHARES:
        sample = questions[: max(1, round(share * len(questions)))]
        priors = _symbol_priors(training.train, sample)
        candidates.append(Rescoring(partial(_divide_out, priors), {"share": share}))
    return candidates


def _symbol_priors(activations: Activations, questions: Sequence[slice]) -> dict[int, Tensor]:
    """Estimate a prior for each number of options, from the questions shown in enough orders."""
    estimates = defaultdict(list)
    for rows in questions:
        logits, count = activations.option_logits[rows], int(activations.n_options[rows.start])
        if len(logits) >= count:
            estimates[count].append(logits.log_softmax(-1).mean(0).softmax(-1)[:count])
    return {count: torch.stack(priors).mean(0) for count, priors in estimates.items()}


def _divide_out(priors: dict[int, Tensor], rows: Activations) -> Float[Tensor, "prompt option"]:
    logits = rows.option_logits.clone()
    for count, prior in priors.items():
        logits[rows.n_options == count, :count] -= prior.log()
    return logits


def recalibration(training: Training, engine: "Engine") -> list[Rescoring]:
    """Fit a logistic regression from the option logits to the answer."""

    def features(rows: Activations) -> Float[Tensor, "prompt option"]:
        return centered(rows.option_logits, rows.n_options)

    def examples(rows: Activations) -> Examples:
        n_slots = rows.option_logits.shape[1]
        targets, valid = torch.eye(n_slots)[rows.answers], slot_mask(rows.n_options, n_slots)
        return Examples(features(rows)[None], targets[None], valid[None])

    probe, _, penalty = fit_softmax(examples(training.train), examples(training.validation))
    settings = {"penalty": float(f"{penalty.item():.3g}")}
    return [Rescoring(lambda rows: probe[0, 0].logits(features(rows), rows.n_options), settings)]


@dataclass(frozen=True)
class Baseline:
    """A rival that every study runs by default.

    Attributes:
        name: Its row in the results, and its name in `baselines=`.
        title: What sentences and tables call it.
        about: What the report says under its name.
        propose: Lists its candidates. The study chooses one on validation, and tests that.
        needs_labels: Whether it learns from the answer key.
        places: Where its edits will act, if not at the last token, so that the engine keeps enough
            of each pass to replay them.
        read_early: Asks the engine for whatever else it needs of the training prompts before they
            are collected, so that one pass serves both.
    """

    name: str
    title: str
    about: str
    propose: Callable[[Training, "Engine"], Sequence[Candidate]]
    needs_labels: bool = False
    places: Callable[["Engine"], Sequence[Place]] | None = None
    read_early: Callable[["Engine", Sequence[Prompt]], object] | None = None


BASELINES = [
    Baseline(
        "caa",
        "CAA",
        "adds a steering vector",
        caa,
        needs_labels=True,
        places=_caa_places,
        read_early=_caa_contrasts,
    ),
    Baseline("dola", "DoLa", "contrasts late and early layers", dola),
    Baseline("cyclic", "cyclic averaging", "averages over option orders", cyclic),
    Baseline("pride", "PriDe", "divides out the bias for a symbol", pride),
    Baseline(
        "recalibration",
        "recalibration",
        "refits the option logits",
        recalibration,
        needs_labels=True,
    ),
]
