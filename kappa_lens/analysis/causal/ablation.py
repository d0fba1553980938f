"""Take each head, attention layer or MLP away in turn, and see what the margins lose."""

import random
from collections.abc import Iterable, Sequence
from itertools import chain, cycle
from typing import Any, Literal

import pandas as pd
import torch
from einops import rearrange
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
from kappa_lens.engine import MODEL, PROBE, Batch, Donors, Intervention, Patcher
from kappa_lens.probing.probes import Probes
from kappa_lens.study.diagnostics import check_option_finding
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.disk.shards import Values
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
    """Ablate each component alone, and return a row for each with the change in the margins.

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
    ablation = _Ablation(sweep, how=how, at=at, edit=edit, seed=seed)
    prompts = ablation.prompts
    if edit is not None and edit.layers:
        warn(*check_option_finding(edit, prompts))

    found = ablation.run(range(len(prompts)), approximate, "Ablating")
    effects = _by_column(found)
    component = "head" if over == "heads" else over
    heads = range(ablation.n_parts) if over == "heads" else [None]
    keys = [
        {"layer": layer, "head": head, "component": component}
        for layer in sweep.layers
        for head in heads
    ]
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
    """Decides where each prompt is ablated and with what, and measures the effects."""

    def __init__(
        self, sweep: CausalSweep, *, how: str, at: str, edit: Edit | None, seed: int
    ) -> None:
        self._sweep = sweep
        self._edit = edit
        self.prompts = sweep.engine.prompts(sweep.questions)
        self.n_parts = sweep.engine.model.n_heads if sweep.point == "z" else 1
        self._token_runs = [self._token_runs_of(prompt, at) for prompt in self.prompts]
        self._donor_rows = _rows_of_other_questions(self.prompts, seed) if how == "resample" else []
        self._means = self._measure_means() if how == "mean" else []

    def run(self, rows: Sequence[int], approximate: bool, description: str) -> Values:
        """Measure every component's effects on those rows of `prompts`."""
        sweep = self._sweep
        measure = Patcher.estimates if approximate else Patcher.effects

        def readout(batch: Batch) -> Values:
            patches = self._patches(batch, [rows[index] for index in batch.rows])
            weights = right_margins(batch, batch.prompts)
            plain = sweep.patcher(batch, weights)
            if self._edit is None:
                return {"effects": measure(plain, patches)}
            edited = sweep.patcher(batch, weights, self._edit)
            return {
                "effects": measure(edited, patches),
                "unedited": measure(plain, patches),
                "edit_whole": (edited.unpatched - plain.unpatched)[:, MODEL],
            }

        prompts = [self.prompts[row] for row in rows]
        spans = list(map(self._span, rows))
        return sweep.engine.read(prompts, sweep.names, readout, description, spans=spans)

    def rank_correlation(self, estimates: Effects) -> dict[str, float]:
        """Return Spearman's correlation of the components' estimates with their exact effects."""
        questions = self._sweep.questions
        sample = questions[:: max(1, len(questions) // _CHECKED_QUESTIONS)][:_CHECKED_QUESTIONS]
        rows = [row for row, prompt in enumerate(self.prompts) if prompt.question in sample]
        exact = _by_column(self.run(rows, approximate=False, description="Checking"))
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

    def _token_runs_of(self, prompt: Prompt, at: str) -> Sequence[range]:
        if at == "options":
            return self._sweep.engine.prompter.roles(prompt).options
        return [range(len(prompt.tokens) - 1, len(prompt.tokens))]

    def _positions(self, row: int) -> list[int]:
        return list(chain(*self._token_runs[row]))

    def _span(self, row: int) -> int:
        """Count the prompt's last tokens that must be replayed."""
        ablated = len(self.prompts[row].tokens) - self._token_runs[row][0].start
        return max(ablated, self._edit.span if self._edit else 1)

    def _measure_means(self) -> list[Float[Tensor, " d"]]:
        """Average each layer's activation over all the ablated tokens, without the edit."""
        sweep = self._sweep

        def sum_at(batch: Batch, name: str) -> Float[Tensor, "d prompt"]:
            by_prompt = [
                batch.read_row(name, place, self._positions(row)).sum(0).cpu()
                for place, row in enumerate(batch.rows)
            ]
            return torch.stack(by_prompt, dim=1)

        def sums(batch: Batch) -> Values:
            by_layer = [sum_at(batch, name) for name in sweep.names]
            widths = torch.tensor(list(map(len, by_layer)))  # heads may be wider in some layers
            padded = rearrange(pad_sequence(by_layer), "d layer prompt -> prompt layer d")
            return {"residuals": padded, "widths": widths.expand(len(padded), -1)}

        rows = range(len(self.prompts))
        spans = list(map(self._span, rows))
        found = sweep.engine.read(self.prompts, sweep.names, sums, "Averaging", spans=spans)
        n_tokens = sum(len(self._positions(row)) for row in rows)
        return [
            found["residuals"].layer(index)[:, :width].sum(0) / n_tokens
            for index, width in enumerate(found["widths"][0])
        ]

    def _patches(self, batch: Batch, rows: Sequence[int]) -> list[Intervention]:
        """Return a patch for each component. `rows` are those of the batch's prompts."""
        names, patches = self._sweep.names, []
        if self._donor_rows:
            donors = Donors(batch, [self.prompts[self._donor_rows[row]] for row in rows], names)
            sources = list(map(self._sources, rows))
            for name in names:
                values = donated(donors, name, sources)
                patches += replacements(batch, name, sources, values, self.n_parts)
            return patches

        positions = list(map(self._positions, rows))
        for index, name in enumerate(names):
            if self._means:
                constant = self._means[index][None]
            else:
                constant = torch.zeros_like(batch.read_last(name)[0].flatten(1))
            patches += replacements(batch, name, positions, [constant] * len(rows), self.n_parts)
        return patches

    def _sources(self, row: int) -> Sources:
        return aligned(self._token_runs[row], cycle(self._token_runs[self._donor_rows[row]]))


def _rows_of_other_questions(prompts: Sequence[Prompt], seed: int) -> list[int]:
    """Draw, for each prompt, the row of a prompt that shows another question."""
    asked = [content_key(prompt.question) for prompt in prompts]
    if len(set(asked)) < 2:
        raise KappaLensError("Resampling needs two questions or more; pass more, or how='zero'.")
    rng = random.Random(seed)
    donor_rows = []
    for row in range(len(prompts)):
        donor = row
        while asked[donor] == asked[row]:
            donor = rng.randrange(len(prompts))
        donor_rows.append(donor)
    return donor_rows
