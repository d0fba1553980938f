"""Split the probes' logits over the components that write to the residual stream."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from kappa_lens.analysis.choosing import answered_questions
from kappa_lens.data.origin import require_same_stream
from kappa_lens.data.prompts import fitted_format
from kappa_lens.data.questions import Question
from kappa_lens.engine import (
    Batch,
    Engine,
    Model,
    head_outputs,
    head_point,
    mixer_output,
    require_finite,
)
from kappa_lens.maths.options import margin_weights
from kappa_lens.probing.activations import hook_name
from kappa_lens.probing.from_study import probes_of
from kappa_lens.probing.probes import Probes, linear_knowledge, require_last_residual
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError, require_choice


def attribute_gap(
    model: Any,
    probes: Probes | Study,
    questions: Iterable[Question] | None = None,
    *,
    layer: int | None = None,
    option: Literal["right", "chosen"] = "right",
    wrong_only: bool = False,
    split: str | None = "test",
    fwd_hooks: Sequence[Hook] = (),
    progress: bool = True,
) -> pd.DataFrame:
    """Return each component's mean share of both probes' centred logit for the right option.

    With `option="chosen"` it is the logit for the option that the model chose, and with
    `wrong_only` the mean is over the prompts that it answers wrongly. A bias towards one slot
    cancels over a question's rotations, and shows only with these.

    The probes are those of `layer`, by default the best, and `split` is as in `evaluate`. A study
    may stand for the probes, and brings its own questions. `gap` is `knowledge − prediction`.
    Leaving out the "head" rows, which split their layer's "attention" row, the rows sum to the
    whole. "edit" rows hold whatever else joined the stream: what hooks added, or Gemma 4's
    per-layer embeddings. In a hybrid model, a layer's recurrence or convolution counts as its
    "attention", and has no heads.
    """
    fitted, probes = probes, probes_of(probes)
    require_choice("option", option, ("right", "chosen"))
    engine = Engine(model, fitted_format([probes]), fwd_hooks=fwd_hooks, progress=progress)
    require_same_stream(probes.origin, engine.model.description)
    layer = probes.best_layer if layer is None else layer
    require_last_residual(probes, "Attribution")
    if layer not in range(engine.model.n_layers):
        raise KappaLensError(f"Layer {layer} must lie in 0 to {engine.model.n_layers - 1}.")
    layer = int(layer)
    chosen = answered_questions(fitted, questions, split, [probes.origin])
    pair = linear_knowledge(probes, "Attribution")[layer], probes.prediction[layer]
    n_slots = len(pair[0].bias)
    if any(len(question.options) > n_slots for question in chosen):
        raise KappaLensError(f"Attribution needs questions with at most {n_slots} options.")
    weights = torch.stack([probe.weight for probe in pair])
    biases = torch.stack([probe.bias for probe in pair])
    points = [_points(engine.model, earlier) for earlier in range(layer + 1)]
    names = [hook_name("resid_pre", 0), *(name for some in points for name in some.values())]

    needs_choice = option == "chosen" or wrong_only

    def shares(batch: Batch) -> dict[str, Tensor]:
        answers = torch.tensor([prompt.answer for prompt in batch.prompts])
        choices = answers
        if needs_choice:
            require_finite(batch.outcome.option_mass, engine.model)
            choices = batch.outcome.option_logits.argmax(-1)
        margin = margin_weights(answers if option == "right" else choices, batch.n_options, n_slots)
        readout = einsum(weights, margin, "probe d option, prompt option -> prompt d probe")
        written = [part.double()[:, None] @ readout.double() for part in _writes(batch, points)]
        from_biases = (margin @ biases.T)[:, None].double()
        parts = require_finite(torch.cat([*written, from_biases], 1), engine.model)
        return {"parts": parts, "is_wrong": choices != answers}

    last_layer = None if needs_choice else layer
    values = engine.read(engine.prompts(chosen), names, shares, "Attributing", last_layer)
    found = values["parts"][values["is_wrong"]] if wrong_only else values["parts"]
    if not len(found):
        raise KappaLensError("The model answers every prompt rightly; leave out wrong_only.")
    frame = _components(points, engine.model.n_heads)
    frame[["knowledge", "prediction"]] = found.mean(0).numpy()
    is_idle = (frame["component"] == "edit") & (found == 0).all(0).all(-1).numpy()
    frame = frame[~is_idle].reset_index(drop=True)
    return frame.assign(gap=frame["knowledge"] - frame["prediction"])


def _components(points: Sequence[dict[str, str]], n_heads: int) -> pd.DataFrame:
    """List the components in the order of `_writes`, and then the probes' bias."""
    rows: list[tuple[int | None, str, int | None]] = [(None, "embedding", None)]
    for layer, names in enumerate(points):
        rows.append((layer, "attention", None))
        if "heads" in names:
            rows += [(layer, "head", head) for head in range(n_heads)]
        rows += [(layer, "mlp", None), (layer, "edit", None)]
    rows.append((None, "bias", None))
    frame = pd.DataFrame(rows, columns=["layer", "component", "head"])
    return frame.astype({"layer": "Int64", "head": "Int64"})


def _points(model: Model, layer: int) -> dict[str, str]:
    """Name the hook points that are read in a layer."""
    names = {"attention": mixer_output(model, layer), "mlp": hook_name("mlp_out", layer)}
    if (heads := hook_name(head_point(model), layer)) in model.points:
        names["heads"] = heads
    return names | {"after": hook_name("resid_post", layer)}


def _writes(
    batch: Batch, points: Sequence[dict[str, str]]
) -> Iterator[Float[Tensor, "prompt d_model"]]:
    """Yield what the embedding writes, then each layer's attention, heads, MLP and hooks."""

    def read(name: str) -> Tensor:
        return batch.read_last(name)[:, 0].cpu()  # layers may lie apart

    precision = max(torch.finfo(batch.model.dtype).eps, torch.finfo(torch.float32).eps)
    stream = read(hook_name("resid_pre", 0))
    yield stream
    for layer, names in enumerate(points):
        attention, mlp, after = (read(names[part]) for part in ("attention", "mlp", "after"))
        yield attention
        if "heads" in names:
            yield from head_outputs(batch.model, layer, read(names["heads"]), attention).cpu()
        yield mlp
        # The model's two additions round. What exceeds that is a hook's, or the family's scaling.
        rest = after - stream - attention - mlp
        rounding = 3 * precision * (stream.abs() + attention.abs() + mlp.abs())
        yield rest.where((rest.abs() > rounding).any(-1, keepdim=True), 0)
        stream = after
