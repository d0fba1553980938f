"""Take each head, attention layer or MLP away in turn, and see what the margins lose."""

import random
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, cycle
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kappa_lens.analysis.causal.sweep import (
    CausalSweep,
    Sources,
    aligned,
    donated,
    replacements,
    right_margins,
)
from kappa_lens.data.prompts import Prompt, PromptFormat
from kappa_lens.data.questions import Question, content_key
from kappa_lens.edits.base import Edit
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import MODEL, PROBE, Batch, Donors, Patch, Patcher, Values
from kappa_lens.probing.activations import hook_name
from kappa_lens.probing.probes import Probes
from kappa_lens.study.diagnostics import about_finding
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError, require_choice, warn
from kappa_lens.utils.memory import DEFAULT_MEMORY

Effects = dict[str, Float[Tensor, "prompt component"]]  # by column

_POINTS = {"heads": "z", "attention": "attn_out", "mlp": "mlp_out"}
_CHECKED_QUESTIONS = 4  # on which the approximation is compared with the exact sweep
_LEAST_CORRELATION = 0.8


def ablate(
    model: Any,
    probes: Probes | Study,
    questions: Iterable[Question] | None = None,
    *,
    over: Literal["heads", "attention", "mlp"] = "heads",
    how: Literal["mean", "zero", "resample"] = "mean",
    layers: Sequence[int] | None = None,
    at: Literal["last", "options"] = "last",
    edit: Edit | None = None,
    approximate: bool = False,
    split: str | None = "test",
    prompt_format: PromptFormat | None = None,
    fwd_hooks: Sequence[Hook] = (),
    seed: int = 0,
    memory: float = DEFAULT_MEMORY,
    progress: bool = True,
) -> pd.DataFrame:
    """One row a component: the mean change in the margins when it alone is ablated.

    A margin is the right option's logit, less the options' mean. `model` is the change in the
    model's, `knowledge` in the knowledge probe's at its best layer, and `gap` is `knowledge −
    model`. Each has a paired 95% interval.

    Args:
        model: A `HookedTransformer` or `TransformerBridge`.
        probes: Probes, or a study, which brings its own questions.
        questions: With `split`, as in `evaluate`.
        over: The components.
        how: Their output becomes its mean over these prompts, zero, or that on another question.
        layers: Those whose components are ablated; by default all.
        at: The prompt's last token, or every token of the options' texts.
        edit: Run under it. The column `edit` is then the change in what it adds to the model's
            margin, which without ablation is `edit_whole`.
        approximate: Estimate all effects from one gradient. `attrs["rank_correlation"]` says how
            well that ranks the components against the exact sweep, on four of the questions.
        split: See `questions`.
        prompt_format: By default that of the probes.
        fwd_hooks: Your hooks, which apply throughout, as do those already on the model.
        seed: Seeds the choice of questions to resample from.
        memory: GiB for activations, beyond which they go to disk.
        progress: Show progress bars.
    """
    require_choice("over", over, _POINTS)
    require_choice("how", how, ("mean", "zero", "resample"))
    require_choice("at", at, ("last", "options"))
    sweep = CausalSweep.of(
        model,
        probes,
        questions,
        point=_POINTS[over],
        layers=layers,
        split=split,
        prompt_format=prompt_format,
        fwd_hooks=fwd_hooks,
        edit=edit,
        memory=memory,
        progress=progress,
    )
    ablation = _Ablation(sweep, how, at, edit, seed)
    prompts = ablation.prompts
    if isinstance(edit, PortableKappa) and edit.layers:
        warn(*about_finding(edit, prompts))

    found = ablation.run(prompts, approximate, "Ablating")
    effects = _by_column(found)
    component, heads = ("head", range(ablation.parts)) if over == "heads" else (over, [None])
    keys = [{"layer": n, "head": h, "component": component} for n in sweep.layers for h in heads]
    frame = sweep.table(prompts, keys, effects).astype({"layer": "Int64", "head": "Int64"})
    if edit is not None:
        frame["edit_whole"] = found["edit_whole"].mean().item()
    if approximate:
        frame.attrs["rank_correlation"] = ablation.rank_correlation(effects)
    return frame


def _by_column(found: Values) -> Effects:
    knowledge, margin = found["effects"][..., PROBE], found["effects"][..., MODEL]
    effects = {"knowledge": knowledge, "model": margin, "gap": knowledge - margin}
    if "unedited" in found:
        effects["edit"] = margin - found["unedited"][..., MODEL]
    return effects


class _Ablation:
    """Where each prompt is ablated, and with what."""

    def __init__(self, sweep: CausalSweep, how: str, at: str, edit: Edit | None, seed: int) -> None:
        self._sweep, self._edit = sweep, edit
        self.prompts = prompts = sweep.engine.prompts(sweep.questions)
        self.parts = sweep.engine.model.n_heads if sweep.point == "z" else 1
        self._runs = {id(prompt): self._runs_of(prompt, at) for prompt in prompts}
        self._donors = _other_questions(prompts, seed) if how == "resample" else {}
        self._means = self._measure_means() if how == "mean" else None

    def run(self, prompts: Sequence[Prompt], approximate: bool, description: str) -> Values:
        sweep, measure = self._sweep, Patcher.estimates if approximate else Patcher.effects

        def readout(batch: Batch) -> Values:
            weights, patches = right_margins(batch, batch.prompts), self._patches(batch)
            plain = sweep.patcher(batch, weights)
            if self._edit is None:
                return {"effects": measure(plain, patches)}
            edited = sweep.patcher(batch, weights, self._edit)
            return {
                "effects": measure(edited, patches),
                "unedited": measure(plain, patches),
                "edit_whole": (edited.unpatched - plain.unpatched)[:, MODEL],
            }

        spans = self._spans(prompts)
        return sweep.engine.read(prompts, sweep.names, readout, description, spans=spans)

    def rank_correlation(self, estimates: Effects) -> dict[str, float]:
        """Spearman's, between the components' mean estimates and their exact effects."""
        questions = self._sweep.questions
        sample = questions[:: max(1, len(questions) // _CHECKED_QUESTIONS)][:_CHECKED_QUESTIONS]
        rows = [row for row, prompt in enumerate(self.prompts) if prompt.question in sample]
        exact = _by_column(self.run([self.prompts[row] for row in rows], False, "Checking"))
        correlations = {}
        for name, effects in exact.items():
            pairs = torch.stack([effects.mean(0), estimates[name][rows].mean(0)], dim=-1)
            # Components after the probe's layer are zero in both, and would flatter the ranking.
            acting = pd.DataFrame(pairs[pairs.any(-1)].numpy())
            correlations[name] = correlation = float(acting.corr("spearman").iloc[0, 1])
            if len(acting) > 1 and not correlation >= _LEAST_CORRELATION:
                warn(
                    f"The approximation ranks the effects on {name!r} poorly (Spearman "
                    f"{correlation:.2f}); check the layers that matter without approximate=True.",
                    depth=2,
                )
        return correlations

    def _runs_of(self, prompt: Prompt, at: str) -> Sequence[range]:
        if at == "options":
            return self._sweep.engine.prompter.roles(prompt).options
        return [range(len(prompt.tokens) - 1, len(prompt.tokens))]

    def _positions(self, prompt: Prompt) -> list[int]:
        return list(chain(*self._runs[id(prompt)]))

    def _spans(self, prompts: Sequence[Prompt]) -> list[int]:
        least = self._edit.span if self._edit else 1
        return [max(least, len(p.tokens) - self._runs[id(p)][0].start) for p in prompts]

    def _measure_means(self) -> list[Float[Tensor, " d"]]:
        """For each layer, over all the ablated tokens, without the edit."""
        sweep = self._sweep

        def sums(batch: Batch) -> Values:
            rows = list(enumerate(map(self._positions, batch.prompts)))
            by_layer = [
                torch.stack([batch.read_row(name, *row).sum(0).cpu() for row in rows], dim=1)
                for name in sweep.names
            ]
            widths = torch.tensor(list(map(len, by_layer)))  # heads may be wider in some layers
            padded = pad_sequence(by_layer).permute(2, 1, 0)
            return {"residuals": padded, "widths": widths.expand(len(rows), -1)}

        spans = self._spans(self.prompts)
        found = sweep.engine.read(self.prompts, sweep.names, sums, "Averaging", spans=spans)
        count, widths = sum(len(self._positions(p)) for p in self.prompts), found["widths"][0]
        return [
            found["residuals"].layer(index)[:, :width].sum(0) / count
            for index, width in enumerate(widths)
        ]

    def _patches(self, batch: Batch) -> list[Patch]:
        sweep, positions = self._sweep, list(map(self._positions, batch.prompts))
        if self._donors:
            donors = Donors(batch, [self._donors[id(p)] for p in batch.prompts], sweep.names)
            sources = list(map(self._sources, batch.prompts, donors.prompts))
            positions = list(map(list, sources))

        def values(index: int, row: int) -> Float[Tensor, "#position d"]:
            name = hook_name(sweep.point, sweep.layers[index])
            if self._donors:
                return donated(donors, name, sources, row)
            if self._means:
                return self._means[index][None]
            return torch.zeros_like(batch.read_row(name, row, positions[row][:1]))

        return [
            patch
            for index, layer in enumerate(sweep.layers)
            for patch in replacements(
                batch, sweep.point, layer, positions, partial(values, index), self.parts
            )
        ]

    def _sources(self, prompt: Prompt, donor: Prompt) -> Sources:
        return aligned(self._runs[id(prompt)], cycle(self._runs[id(donor)]))


def _other_questions(prompts: Sequence[Prompt], seed: int) -> dict[int, Prompt]:
    """For each prompt, by its `id`, a random prompt of another question."""
    asked = {id(prompt): content_key(prompt.question) for prompt in prompts}
    if len(set(asked.values())) < 2:
        raise KappaLensError("Resampling needs two questions or more; pass more, or how='zero'.")
    rng, donors = random.Random(seed), {}
    for prompt in prompts:
        donor = prompt
        while asked[id(donor)] == asked[id(prompt)]:
            donor = rng.choice(prompts)
        donors[id(prompt)] = donor
    return donors
