"""What the causal sweeps share: their checked arguments, replacing tokens, and their tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.analysis.choosing import answered_questions
from kappa_lens.data.origin import about_options, require_same_stream
from kappa_lens.data.prompts import Prompt, PromptFormat, fitted_format
from kappa_lens.data.questions import Question
from kappa_lens.data.splits import clusters
from kappa_lens.edits.base import Edit
from kappa_lens.edits.steering import ReadsOptions, Steering, require_within
from kappa_lens.engine import Batch, Donors, Engine, Patch, Patcher, Tokens
from kappa_lens.maths.intervals import mean_interval
from kappa_lens.maths.options import margin_weights
from kappa_lens.probing.activations import hook_name
from kappa_lens.probing.probes import Probes, require_last_residual, require_slots
from kappa_lens.study.config import checked_layers
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook, require_hooks
from kappa_lens.utils.errors import require_kind, warn

Sources = Mapping[int, int]  # for each replaced position of a prompt, a position of its donor


@dataclass(frozen=True)
class CausalSweep:
    """Probes, the questions to test them on, and the layers at which `point` is changed."""

    engine: Engine
    probes: Probes
    questions: list[Question]
    point: str
    layers: list[int]

    @classmethod
    def of(
        cls,
        model: Any,
        fitted: Probes | Study,
        questions: Iterable[Question] | None,
        *,
        point: str,
        layers: Sequence[int] | None,
        split: str | None,
        prompt_format: PromptFormat | None,
        fwd_hooks: Sequence[Hook],
        edit: Edit | None = None,
        **resources: Any,
    ) -> "CausalSweep":
        probes = fitted.probes if isinstance(fitted, Study) else fitted
        require_kind(probes, Probes, "a study or its .probes")
        require_last_residual(probes, "A causal sweep")
        shown = prompt_format or fitted_format([probes])
        reads_options, origins = isinstance(edit, ReadsOptions), [probes.origin]
        engine = Engine(model, shown, fwd_hooks=fwd_hooks, options=reads_options, **resources)
        if edit is not None:
            require_kind(edit, Edit, 'study.edits["kappa-portable"]')
            require_within([edit], engine.model.n_layers)
            origins.append(edit.origin)
        for origin in origins:
            require_same_stream(origin, engine.model.description, depth=2)
        chosen = answered_questions(fitted, questions, split, origins, depth=2)
        most = max(len(question.options) for question in chosen)
        require_slots(probes, most)
        warn(*about_options(most, origins), depth=2)
        return cls(engine, probes, chosen, point, _swept_layers(layers, point, engine))

    @property
    def names(self) -> list[str]:
        return [hook_name(self.point, layer) for layer in self.layers]

    def patcher(
        self, batch: Batch, weights: Float[Tensor, "prompt option"], edit: Steering | None = None
    ) -> Patcher:
        layer = self.probes.best_layer
        return Patcher(batch, weights, self.probes.knowledge[layer], layer, edit)

    def table(
        self,
        prompts: Sequence[Prompt],
        keys: Sequence[Mapping[str, Any]],
        effects: Mapping[str, Float[Tensor, "prompt key"]],
    ) -> pd.DataFrame:
        """One row a key, with the mean and interval of each effect."""
        notes = [*self.engine.prompter.notes(prompts), *self.engine.notes]
        kin, rows = clusters([prompt.question for prompt in prompts]), list(map(dict, keys))
        if len(set(kin)) < 2:
            notes.append("One question or group gives no intervals, and is its own mean; add more.")
        warn(*dict.fromkeys(notes), depth=2)
        for name, values in effects.items():
            for row, column in zip(rows, values.double().numpy().T, strict=True):
                row |= mean_interval(column, kin).columns(name)
        return pd.DataFrame(rows)


def _swept_layers(layers: Sequence[int] | None, point: str, engine: Engine) -> list[int]:
    depth, points = engine.model.n_layers, engine.model.points
    if layers is None:  # in a hybrid model, only some layers have attention
        layers = [layer for layer in range(depth) if hook_name(point, layer) in points] or [0]
    chosen = checked_layers([layers] if isinstance(layers, int) else layers, depth)
    require_hooks(points, [hook_name(point, layer) for layer in chosen])
    return chosen


def right_margins(batch: Batch, prompts: Sequence[Prompt]) -> Float[Tensor, "prompt option"]:
    """Weights for the margin of the slot that is right in each of `prompts`."""
    answers = torch.tensor([prompt.answer for prompt in prompts])
    return margin_weights(answers, batch.n_options, batch.option_ids.shape[1])


def aligned(targets: Iterable[range], sources: Iterable[range]) -> Sources:
    """Each run of tokens is stretched over its target, so that their last tokens meet."""
    pairs: dict[int, int] = {}
    for target, source in zip(targets, sources, strict=False):
        if target and source:
            backwards = np.linspace(source[-1], source[0], len(target)).round().astype(int)
            pairs |= zip(target, backwards[::-1].tolist(), strict=True)
    return pairs


def donated(
    donors: Donors, name: str, sources: Sequence[Sources], row: int
) -> Float[Tensor, "n d"]:
    return donors.read(name, row, list(sources[row].values()))


def replacements(
    batch: Batch,
    point: str,
    layer: int,
    positions: Sequence[Iterable[int]],
    values: Callable[[int], Float[Tensor, "#position d"]],
    parts: int = 1,
) -> list[Patch]:
    """One patch for each of `parts` equal slices, such as heads, at each prompt's `positions`.

    `values` gives a row's new activations there.
    """
    from_end = [
        torch.tensor(list(wanted), dtype=torch.long) - len(prompt.tokens)
        for prompt, wanted in zip(batch.prompts, positions, strict=True)
    ]
    span = max((-int(places.min()) for places in from_end if len(places)), default=0)
    new = {row: values(row) for row, places in enumerate(from_end) if len(places)}

    def of_part(part: int) -> Patch:
        def shift(old: Tokens) -> Tokens:
            change, width = torch.zeros_like(old), old.shape[-1] // parts
            columns = slice(part * width, (part + 1) * width)
            for row, wanted in new.items():
                at = row, from_end[row], columns
                change[at] = wanted[:, columns].to(old) - old[at]
            return change

        return Patch(point, layer, span, shift)

    return list(map(of_part, range(parts)))
