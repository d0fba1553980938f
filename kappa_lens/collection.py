"""Run the model once over each prompt, and keep what the later stages need."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from kappa_lens.activations import Activations
from kappa_lens.errors import KappaLensError, KappaLensWarning
from kappa_lens.model_cache import ModelCache
from kappa_lens.models.batch import Batch, Outcome, Reuse, Steering
from kappa_lens.models.model import Hook, Model, hook_name
from kappa_lens.models.runner import Runner
from kappa_lens.passes import Job, Passes
from kappa_lens.prompts import Prompt, Prompter, PromptFormat
from kappa_lens.questions.question import Question
from kappa_lens.questions.splits import assign_splits, clusters
from kappa_lens.reasoning import reasoned
from kappa_lens.resources.budget import DEFAULT_MEMORY, Budget
from kappa_lens.resources.shards import Values
from kappa_lens.resources.stack import Stack

Position = int | Callable[[Prompt], int]
FollowUp = Callable[[list[Outcome], Sequence[Prompt]], Sequence[Steering]]


def collect(
    model: Any,
    questions: Iterable[Question],
    *,
    prompt_format: PromptFormat | None = None,
    hook_point: str = "resid_post",
    position: Position = -1,
    fwd_hooks: Sequence[Hook] = (),
    seed: int = 0,
    fast: bool = True,
    cache: bool = True,
    memory: float = DEFAULT_MEMORY,
    progress: bool = True,
) -> Activations:
    """Show every question in every rotation, and record `hook_point` at each layer.

    `position` is the token that is read: an index, or a function from a prompt to an index into
    its `.tokens`. Questions without a split get one from `seed`. `fwd_hooks`, and hooks already
    on the model, apply; they see one prompt a row, listed in `hook.ctx["prompts"]`.
    `fast=False` takes the plain path, without packing or the cache. Activations larger than
    `memory` GiB stay on disk.
    """
    wrapped, budget = Model(model, fwd_hooks), Budget(memory)
    prompter = wrapped.prompter(prompt_format)
    store = ModelCache(wrapped, cache and fast)
    asked = prompter.prompts(assign_splits(questions, seed))
    prompts = reasoned(wrapped, prompter, asked, store, progress)
    settings: dict[str, Any] = {"fast": fast, "cache": store, "progress": progress}
    collector = Collector(wrapped, prompter, prompts, hook_point, position, budget, **settings)
    activations = collector.run(range(len(prompts)), "Collecting")
    for note in activations.warnings:
        warnings.warn(note, KappaLensWarning, stacklevel=2)
    return activations


class Collector:
    """Fills one table of activations, any rows at a time.

    With `last_layer` every pass stops there, and the table holds only residuals up to it.
    """

    def __init__(
        self,
        model: Model,
        prompter: Prompter,
        prompts: Sequence[Prompt],
        hook_point: str = "resid_post",
        position: Position = -1,
        budget: Budget | None = None,
        *,
        last_layer: int | None = None,
        reach: int = 0,
        fast: bool = True,
        cache: ModelCache | None = None,
        progress: bool = True,
    ) -> None:
        self._model, self._budget = model, budget or Budget()
        self._stop = None if last_layer is None else last_layer + 1
        self._names = [hook_name(hook_point, n) for n in range(self._stop or model.n_layers)]
        positions = [_resolve(position, prompt) for prompt in prompts]
        self._positions = torch.tensor(positions)[:, None]
        self.runner = Runner(
            model, prompts, self._names, min(positions), self._budget, fast=fast, progress=progress
        )
        self.runner.extend_reach(reach)
        self._cache = cache or ModelCache(model, enabled=False)
        self._passes = Passes(self.runner, self._cache)
        self.table = _empty_table(model, prompter, prompts, hook_point, position)
        about = "activations", self._names, self._stop, self.table.option_logits.shape[1]
        self._filling = Job(about, self._read, self._record, positions.__getitem__)

    def run(
        self,
        rows: Sequence[int],
        description: str,
        jobs: Sequence[Job] = (),
        needs: Reuse | None = None,
        keep: Reuse | None = None,
    ) -> Activations:
        """Fill `rows`, do `jobs` in the same pass, and return the whole table."""
        self._passes.run(rows, [self._filling, *jobs], description, self._stop, needs, keep)
        notes = dict.fromkeys([*self.table.warnings, *self.runner.notes, *self._cache.notes])
        return replace(self.table, warnings=tuple(notes))

    def steer(
        self,
        rows: Sequence[int],
        edits: Sequence[Steering],
        description: str,
        follow_up: FollowUp | None = None,
        keep: Reuse | None = None,
    ) -> tuple[Activations, list[Outcome]]:
        """As `run`, with each edit's outcome on `rows` from the same pass.

        `follow_up` makes more edits from each batch's outcomes; theirs are appended.
        """
        if not edits:
            return self.run(rows, description, keep=keep), []
        self.runner.extend_reach(max(edit.span for edit in edits))
        place_of, found = {row: place for place, row in enumerate(rows)}, Values()

        def compute(_: list[int], batch: Batch) -> Values:
            outcomes = batch.steer(edits)
            more = batch.steer(follow_up(outcomes, batch.prompts)) if follow_up else []
            return Outcome.stack(outcomes + more)

        def record(own: list[int], values: Values) -> None:
            for name, tensor in values.items():
                if name not in found:
                    found[name] = tensor.new_zeros(len(rows), *tensor.shape[1:])
                found[name][[place_of[row] for row in own]] = tensor

        job = Job(
            ("outcomes", edits, follow_up, self.table.option_logits.shape[1]), compute, record
        )
        return self.run(rows, description, [job], Reuse.by(edits), keep), Outcome.unstack(found)

    def _read(self, rows: list[int], batch: Batch) -> Values:
        positions = self._positions[rows]
        residuals = torch.cat([batch.read(name, positions).cpu() for name in self._names], 1)
        self._require_finite(residuals)
        values = {"residuals": residuals}
        if self._stop is None:
            self._require_finite(batch.outcome.option_mass)
            values["option_logits"] = batch.outcome.option_logits
            values["option_mass"] = batch.outcome.option_mass
            values["option_ids"] = batch.option_ids
            if self.table.lens_logits is not None:
                values["lens_logits"] = self._model.lens.option_logits(residuals, batch.option_ids)
        return values

    def _record(self, rows: list[int], values: Values) -> None:
        if not self.table.n_layers:
            shape = len(self.table), *values["residuals"].shape[1:]
            self.table = replace(self.table, stack=Stack.zeros(shape, self._budget))
        self.table.stack.write(rows, values["residuals"])
        for name in values.keys() - {"residuals"}:
            getattr(self.table, name)[rows] = values[name]

    def _require_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise KappaLensError(
                f"The model gave NaN or infinite values in {self.table.origin['dtype']}; use "
                "float32 or bfloat16 in place of float16, and check any hooks of your own."
            )


def _empty_table(
    model: Model, prompter: Prompter, prompts: Sequence[Prompt], hook_point: str, position: Position
) -> Activations:
    n_options = torch.tensor([len(prompt.option_ids) for prompt in prompts])
    shape = len(prompts), int(n_options.max())
    widest = torch.tensor(prompts[int(n_options.argmax())].option_ids)
    point = hook_point.removeprefix("hook_")
    in_stream = point.startswith("resid_") or point in ("attn_out", "mlp_out")
    return Activations(
        stack=Stack.of(torch.empty(len(prompts), 0)),
        option_logits=torch.zeros(shape),
        answers=torch.tensor([-1 if p.answer is None else p.answer for p in prompts]),
        n_options=n_options,
        n_answers=n_options,
        splits=[str(prompt.question.split) for prompt in prompts],
        clusters=clusters([prompt.question for prompt in prompts]),
        hook_point=point,
        prompts=prompts,
        option_ids=torch.full(shape, -1),
        option_mass=torch.zeros(len(prompts)),
        lens_logits=torch.zeros(shape[0], model.n_layers, shape[1]) if in_stream else None,
        option_directions=model.lens.directions(widest) if in_stream else None,
        warnings=tuple(prompter.notes(prompts)),
        origin=model.describe()
        | {
            "prompt_format": asdict(prompter.format),
            "prepend_bos": prompter.prepend_bos,
            "position": None if callable(position) else position,
        },
    )


def _resolve(position: Position, prompt: Prompt) -> int:
    index, length = position(prompt) if callable(position) else position, len(prompt.tokens)
    if not -length <= index < length:
        raise KappaLensError(
            f"Position {index} is outside the {length} tokens of question {prompt.question.id}."
        )
    return int(index % length)
