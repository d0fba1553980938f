"""Check a causal sweep's arguments, build its patches, and tabulate their effects."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.analysis.choosing import answered_questions
from kappa_lens.data.origin import check_option_counts, require_same_stream
from kappa_lens.data.prompts import Prompt, PromptFormat, fitted_format
from kappa_lens.data.questions import Question
from kappa_lens.data.splits import clusters
from kappa_lens.edits.base import Edit, require_within
from kappa_lens.engine import Batch, Donors, Engine, Intervention, Patcher, Tail
from kappa_lens.maths.intervals import mean_interval
from kappa_lens.maths.options import margin_weights
from kappa_lens.probing.activations import hook_name
from kappa_lens.probing.from_study import probes_of
from kappa_lens.probing.probes import Probes, require_last_residual, require_slots
from kappa_lens.study.config import checked_layers
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook, require_hooks
from kappa_lens.utils.errors import require_kind, warn
from kappa_lens.utils.memory import DEFAULT_MEMORY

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
        memory: float = DEFAULT_MEMORY,
        progress: bool,
    ) -> "CausalSweep":
        """Check the arguments of a public sweep, and choose its questions and layers."""
        probes = probes_of(fitted)
        require_last_residual(probes, "A causal sweep")
        if edit is not None:
            require_kind(edit, Edit, 'study.edits["kappa-portable"]')
        engine = Engine(
            model,
            prompt_format or fitted_format([probes]),
            fwd_hooks=fwd_hooks,
            options=edit is not None and edit.option_scorer is not None,
            memory=memory,
            progress=progress,
        )
        origins = [probes.origin]
        if edit is not None:
            require_within([edit], engine.model.n_layers)
            origins.append(edit.origin)
        for origin in origins:
            require_same_stream(origin, engine.model.description, depth=2)
        chosen = answered_questions(fitted, questions, split, origins, depth=2)
        most = max(len(question.options) for question in chosen)
        require_slots(probes, most)
        warn(*check_option_counts(most, origins), depth=2)
        return cls(engine, probes, chosen, point, _swept_layers(layers, point, engine))

    @property
    def names(self) -> list[str]:
        """The hook names of `point` at the swept layers."""
        return [hook_name(self.point, layer) for layer in self.layers]

    def patcher(
        self, batch: Batch, weights: Float[Tensor, "prompt option"], edit: Edit | None = None
    ) -> Patcher:
        layer = self.probes.best_layer
        return Patcher(batch, weights, self.probes.knowledge[layer], layer, edit)

    def table(
        self,
        prompts: Sequence[Prompt],
        keys: Sequence[Mapping[str, Any]],
        effects: Mapping[str, Float[Tensor, "prompt key"]],
    ) -> pd.DataFrame:
        """Make a table with a row for each key, and the mean and interval of each effect."""
        notes = [*self.engine.prompter.notes(prompts), *self.engine.notes]
        groups = clusters([prompt.question for prompt in prompts])
        if len(set(groups)) < 2:
            notes.append("One question or group gives no intervals, and is its own mean; add more.")
        warn(*dict.fromkeys(notes), depth=2)
        rows = [dict(key) for key in keys]
        for name, values in effects.items():
            for row, column in zip(rows, values.double().numpy().T, strict=True):
                row |= mean_interval(column, groups).columns(name)
        return pd.DataFrame(rows)


def _swept_layers(layers: Sequence[int] | None, point: str, engine: Engine) -> list[int]:
    depth, points = engine.model.n_layers, engine.model.points
    if layers is None:  # in a hybrid model, only some layers have attention
        layers = [layer for layer in range(depth) if hook_name(point, layer) in points] or [0]
    chosen = checked_layers([layers] if isinstance(layers, int) else layers, depth)
    require_hooks(points, [hook_name(point, layer) for layer in chosen])
    return chosen


def right_margins(batch: Batch, prompts: Sequence[Prompt]) -> Float[Tensor, "prompt option"]:
    """Return the weights that give the margin of the right slot in each of `prompts`."""
    answers = torch.tensor([prompt.answer for prompt in prompts])
    return margin_weights(answers, batch.n_options, batch.option_ids.shape[1])


def aligned(targets: Iterable[range], sources: Iterable[range]) -> Sources:
    """Pair each target position with a source position.

    Each run of source tokens is stretched over its target, so that their last tokens meet.
    """
    pairs: dict[int, int] = {}
    for target, source in zip(targets, sources, strict=False):
        if target and source:
            backwards = np.linspace(source[-1], source[0], len(target)).round().astype(int)
            pairs |= zip(target, backwards[::-1].tolist(), strict=True)
    return pairs


def donated(
    donors: Donors, name: str, sources: Sequence[Sources]
) -> list[Float[Tensor, "position d"] | None]:
    """Read each donor's activations at its prompt's `sources`, or None where there are none."""
    return [
        donors.read(name, place, list(own.values())) if own else None
        for place, own in enumerate(sources)
    ]


def replacements(
    batch: Batch,
    name: str,
    positions: Sequence[Iterable[int]],
    values: Sequence[Float[Tensor, "#position d"] | None],
    n_parts: int = 1,
) -> list[Intervention]:
    """Return the patches that put each prompt's `values` at its `positions`.

    There is one for each of `n_parts` equal slices of the activation, such as heads.
    """
    from_end = [
        torch.tensor(list(own), dtype=torch.long) - len(prompt.tokens)
        for prompt, own in zip(batch.prompts, positions, strict=True)
    ]
    span = max((-int(offsets.min()) for offsets in from_end if len(offsets)), default=0)

    def replace_part(part: int, tail: Tail) -> Tail:
        width = tail.shape[-1] // n_parts
        columns = slice(part * width, (part + 1) * width)
        patched = tail.clone()
        for place, (offsets, new) in enumerate(zip(from_end, values, strict=True)):
            if new is not None:
                patched[place, offsets, columns] = new[:, columns].to(tail)
        return patched

    return [Intervention(name, span, partial(replace_part, part)) for part in range(n_parts)]
