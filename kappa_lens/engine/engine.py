"""The one way to run a model."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompter import Prompter
from kappa_lens.data.prompts import Prompt, PromptFormat
from kappa_lens.data.questions import Question
from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.edits.steering import Place, Steering, require_within
from kappa_lens.engine import generation
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.batches.loop import BatchLoop
from kappa_lens.engine.batches.planner import BatchPlanner, VerifiedLimits
from kappa_lens.engine.batches.readouts import (
    Position,
    blank_activations,
    read_activations,
    read_after_answer,
    read_likelihoods,
    read_option_tokens,
    read_options,
    token_at,
)
from kappa_lens.engine.batches.runner import Readout, Runner
from kappa_lens.engine.batches.sizes import sizes_for
from kappa_lens.engine.cache.identity import model_fingerprint, runs_foreign_code
from kappa_lens.engine.cache.results import Results, distinct_keys
from kappa_lens.engine.cache.shards import Shards, Values
from kappa_lens.engine.model import Model
from kappa_lens.engine.replay.outcome import FollowUp, Outcome
from kappa_lens.engine.replay.replaying import Replayer
from kappa_lens.engine.untrained import untrained_twin
from kappa_lens.maths.options import masked
from kappa_lens.probing.activations import Activations, hook_name
from kappa_lens.utils import processes
from kappa_lens.utils.activation_store import ActivationStore
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.cache import cache_is_off, model_folder
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.fingerprint import OpaqueError, fingerprint
from kappa_lens.utils.memory import DEFAULT_MEMORY, Budget

LossGradients = Callable[
    [Sequence[int], Float[Tensor, "row d_model"]], Float[Tensor, "row d_model"]
]


@dataclass
class _Prepared:
    """A list of prompts, and what has been read from them so far."""

    runner: Runner
    blank: Activations
    positions: dict[int, int]  # the token to read, by each prompt's `id`
    option_layers: tuple[int, ...]
    results: dict[Hashable, Results] = field(default_factory=dict)


class Engine:
    """A model, a prompt format and their resources. The arguments are those of `kl.collect`.

    Every method returns finished values. Nothing is computed twice: whatever takes a prompt through
    the model also collects it. An engine holds for as long as the model stays as it is.

    Attributes:
        notes: Where it could not work in the usual way.
    """

    def __init__(
        self,
        model: Any,
        prompt_format: PromptFormat | None = None,
        *,
        fwd_hooks: Sequence[Hook] = (),
        hook_point: str = "resid_post",
        position: Position = -1,
        options: bool = False,
        fast: bool = True,
        cache: bool = True,
        memory: float = DEFAULT_MEMORY,
        progress: bool = True,
    ) -> None:
        self.model, self.budget = Model(model, fwd_hooks), Budget(memory)
        if model.tokenizer is None:
            raise KappaLensError("The model has no tokenizer; load it with one.")
        context, prepend_bos = model.cfg.n_ctx, model.cfg.default_prepend_bos
        prompt_format = prompt_format or PromptFormat()
        self.prompter = Prompter(model.tokenizer, prompt_format, context, prepend_bos, options)
        self.uses_cache, self.progress = cache and fast and not cache_is_off(), progress
        self.notes: list[str] = []
        self._hook_point, self._position = hook_point.removeprefix("hook_"), position
        if options and self._hook_point != "resid_post":
            raise KappaLensError("The options are read at resid_post; leave hook_point as it is.")
        self._fast, self._verified = fast, VerifiedLimits()
        self._homes: dict[int, tuple[_Prepared, int]] = {}  # each prompt's list and row, by `id`

    def with_format(self, **changes: Any) -> "Engine":
        """The same model and resources, with those changes to the prompt format."""
        other = copy.copy(self)
        other.prompter = replace(self.prompter, format=replace(self.prompter.format, **changes))
        other._homes = {}
        return other

    def untrained(self, seed: int) -> "Engine":
        """The same prompt format and resources, for a model of this shape with random weights."""
        other = self.with_format()
        other.model = Model(untrained_twin(self.model, seed, self.budget))
        other.notes, other._verified = [], VerifiedLimits()
        other._can_cache = self._can_cache
        other.fingerprint = fingerprint(self._can_cache and self.fingerprint, "untrained", seed)
        return other

    def prompts(self, questions: Sequence[Question]) -> Sequence[Prompt]:
        """Every rotation of every question, ready to be answered."""
        return self.reasoned(self.prompter.prompts(questions))

    def reasoned(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """With the model's own reasoning before the answer, if the format asks for it."""
        if not (limit := self.prompter.format.reasoning):
            return prompts
        openings = list(map(self.prompter.before_reasoning, prompts))
        thoughts = self.generate([opening.tokens for opening in openings], limit, shown=openings)
        return [
            self.prompter.prompt(prompt.question, prompt.rotation, thought)
            for prompt, thought in zip(prompts, thoughts, strict=True)
        ]

    def prepare(
        self,
        prompts: Sequence[Prompt],
        expected: Sequence[Steering] = (),
        option_layers: Sequence[int] = (),
    ) -> None:
        """Let later calls take these prompts in parts, and keep batches for edits like `expected`.

        Every pass then also reads what `at_options` will be asked for at `option_layers`. Prompts
        that a call takes whole need no preparing.
        """
        positions = {id(prompt): token_at(self._position, prompt) for prompt in prompts}
        names = [hook_name(self._hook_point, layer) for layer in range(self.model.n_layers)]
        earliest = min([*positions.values(), *(end for p in prompts for end in p.option_ends)])
        prepared = _Prepared(
            self._runner(prompts, names, earliest, expected),
            blank_activations(self.model, self.prompter, prompts, self._hook_point, self._position),
            positions,
            tuple(option_layers),
        )
        self._homes |= {id(prompt): (prepared, row) for row, prompt in enumerate(prompts)}

    def collect(
        self,
        prompts: Sequence[Prompt],
        description: str = "Collecting",
        *,
        last_layer: int | None = None,
        keep: bool = False,
    ) -> Activations:
        """With `last_layer`, only the residuals up to it. `keep` spares `steer` a second pass."""
        prepared, rows = self._find(prompts)
        stop = None if last_layer is None else last_layer + 1
        readouts = self._collecting(prepared, stop)
        prepared.runner.fill(rows, readouts, description, stop_at_layer=stop, keep=keep)
        at_position, *at_options = readouts
        values = dict(at_position.values)
        if at_options:
            values["_option_stack"] = at_options[0].values["residuals"]
        notes = tuple(dict.fromkeys([*prepared.blank.warnings, *self.notes]))
        whole = replace(prepared.blank, _stack=values.pop("residuals"), warnings=notes, **values)
        return whole.select(rows)

    def steer(
        self,
        prompts: Sequence[Prompt],
        edits: Sequence[Steering],
        description: str,
        *,
        follow_up: FollowUp | None = None,
        paired: bool = True,
        keep: bool = False,
    ) -> list[Outcome]:
        """Each edit's outcome, then those of the edits that `follow_up` makes from a batch's.

        In half precision a replay rounds otherwise than a first pass. If `paired`, each is run
        again without its edit, and the difference is added to the collected logits.
        """
        if not edits:
            return []
        require_within(edits, self.model.n_layers)
        prepared, rows = self._find(prompts)
        paired = paired and self.model.is_low_precision
        about = "outcomes", edits, follow_up, paired, prepared.blank.option_logits.shape[1]
        keys = {row: prepared.runner.keys[row] for row in rows}
        results = Results(self._shards(about), keys, self.budget)
        replay = partial(Batch.steer, edits=edits, follow_up=follow_up, paired=paired)
        readouts = self._collecting(prepared) | {results: replay}
        prepared.runner.fill(rows, readouts, description, edits=edits, keep=keep)
        outcomes = Outcome.unstack(results.values)
        if not paired:
            return outcomes
        collected = self.collect(prompts)
        effects = [outcome.option_logits - outcome.unedited_logits for outcome in outcomes]
        return [
            replace(
                outcome, option_logits=masked(collected.option_logits + effect, collected.n_options)
            )
            for outcome, effect in zip(outcomes, effects, strict=True)
        ]

    def after_answer(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> ActivationStore:
        """The residuals at the right symbol less their mean at the wrong ones, were each next."""
        prepared, rows = self._find(prompts)
        about = "after answer", tuple(layers)
        results = self._results(prepared, about, lambda prompt: prompt.answer)
        readouts = self._collecting(prepared) | {results: partial(read_after_answer, layers=layers)}
        prepared.runner.fill(rows, readouts, "Collecting")
        return results.values["residuals"].select(rows)

    def at_options(
        self, prompts: Sequence[Prompt], layers: Sequence[int], description: str
    ) -> dict[str, Any]:
        """`read_option_tokens` of each prompt. Unless prepared, they get a pass of their own."""
        home = self._homes.get(id(prompts[0]))
        if home and tuple(layers) == home[0].option_layers:
            prepared, rows = self._find(prompts)
            prepared.runner.fill(rows, self._collecting(prepared), description)
            values = self._option_tokens(prepared).values
            logits = values["option_logits"][rows]
            return {"residuals": values["residuals"].select(rows), "option_logits": logits}
        names = [hook_name("resid_post", layer) for layer in layers]
        runner = self._runner(prompts, names, min(p.option_ends[0] for p in prompts), [])
        keys = [fingerprint(k, p.option_ends) for k, p in zip(runner.keys, prompts, strict=True)]
        about = "option tokens", tuple(layers), max(len(p.option_ids) for p in prompts)
        results = Results(self._shards(about), dict(enumerate(keys)), self.budget)
        readouts = {results: partial(read_option_tokens, layers=layers)}
        runner.fill(range(len(prompts)), readouts, description)
        return results.values

    def likelihoods(self, prompts: Sequence[Prompt], description: str) -> Float[Tensor, " prompt"]:
        """The log-probability of each of `Prompter.continuations`."""
        depth = self.model.n_layers
        earliest = min(len(prompt.tokens) - len(prompt.option_ids) for prompt in prompts)
        runner = self._runner(prompts, [hook_name("resid_post", depth - 1)], earliest, [])
        results = Results(self._shards("likelihoods"), dict(enumerate(runner.keys)), self.budget)
        readouts = {results: read_likelihoods}
        runner.fill(range(len(prompts)), readouts, description, stop_at_layer=depth)
        return results.values["likelihoods"]

    def loss_gradients(self, prompts: Sequence[Prompt], layer: int) -> LossGradients:
        """For training an edit: from some rows and their shifts to `Batch.loss_gradients`.

        Batches are kept for as long as the result lives, and serve when the same rows come again.
        """
        prompts = [replace(prompt, option_ends=()) for prompt in prompts]  # so that less is kept
        places, last = [Place([layer])], min(len(prompt.tokens) for prompt in prompts) - 1
        runner = self._runner(prompts, [], last, places, quiet=True)

        def gradients(rows: Sequence[int], shifts: Tensor) -> Tensor:
            shift_of = {id(prompts[row]): shift for row, shift in zip(rows, shifts, strict=True)}

            def readout(batch: Batch) -> Values:
                in_order = torch.stack([shift_of[id(prompt)] for prompt in batch.prompts])
                return {"gradients": batch.loss_gradients(layer, in_order)}

            keys = {row: runner.keys[row] for row in rows}
            results = Results(Shards(None, self.notes), keys, self.budget)
            runner.fill(rows, {results: readout}, "Training", edits=places, keep=True)
            return results.values["gradients"]

        return gradients

    @torch.inference_mode(False)  # whose tensors take no gradients
    def gradients(
        self, prompts: Sequence[Prompt], tokens: Sequence[Sequence[int]], layers: Sequence[int]
    ) -> Float[Tensor, "prompt layer target d_model"]:
        """`Batch.gradients` of each prompt, in a pass of its own."""
        runner = self._runner(prompts, [], min(len(p.tokens) for p in prompts) - 1, [Place(layers)])
        shards = self._shards(("gradients", tokens, layers))
        results = Results(shards, dict(enumerate(runner.keys)), self.budget)
        readouts = {results: lambda batch: {"gradients": batch.gradients(tokens, layers)}}
        runner.fill(range(len(prompts)), readouts, "Gradients")
        return results.values["gradients"]

    @torch.inference_mode(False)
    def read(
        self,
        prompts: Sequence[Prompt],
        names: Sequence[str],
        readout: Readout,
        description: str,
        last_layer: int | None = None,
        spans: Sequence[int] = (),
    ) -> dict[str, Any]:
        """Whatever `readout` makes of those activations at the last token, in a pass of its own.

        With `spans`, it may read and rerun that many of each prompt's last tokens. A value named
        "residuals" comes back as a `ActivationStore`, within the budget.
        """
        # A batch reruns as many tokens of each prompt, so unequal spans go a question at a time.
        widest: dict[int, int] = defaultdict(lambda: 1)
        for prompt, span in zip(prompts, spans, strict=False):
            widest[id(prompt.question)] = max(widest[id(prompt.question)], span)
        earliest = min(len(prompt.tokens) - widest[id(prompt.question)] for prompt in prompts)
        expected = [Place([0], min(spans))] if spans else []
        singly = len(set(spans)) > 1
        runner = self._runner(prompts, names, max(earliest, 0), expected, singly=singly)
        results = Results(Shards(None, self.notes), dict(enumerate(runner.keys)), self.budget)
        stop = None if last_layer is None else last_layer + 1
        runner.fill(range(len(prompts)), {results: readout}, description, stop_at_layer=stop)
        return results.values

    def generate(
        self,
        prompts: Sequence[generation.Tokens],
        limit: int,
        hooks_from: generation.HooksFrom | None = None,
        shown: Sequence[Prompt] = (),
    ) -> list[list[int]]:
        """Each prompt's greedy reply, which is cached unless there is a `hooks_from`.

        That is given a batch's last position. `shown` is what a user's hooks are told of the rows.
        """
        about = "replies", limit, sorted(generation.end_tokens(self.model)), hooks_from
        keys = dict(enumerate(distinct_keys(map(str, prompts))))
        results = Results(self._shards(about), keys, self.budget)
        loop = BatchLoop(
            lambda row: f"{len(prompts[row])} tokens",
            sizes_for(self.model).generation,
            self.notes,
            self.progress,
        )

        def write(rows: list[int]) -> Values:
            batch, told = [prompts[r] for r in rows], [shown[r] for r in rows] if shown else []
            replies = generation.continue_greedily(self.model, batch, limit, hooks_from, told)
            return {"tokens": replies}

        with results.shards:
            lacking = sorted(results.load(range(len(prompts))))
            plan = partial(generation.plan_batches, prompts, limit)
            for rows, values in loop.run(lacking, plan, write, "Generating"):
                results.add(rows, values)
        return [tokens[tokens >= 0].tolist() for tokens in results.values["tokens"]]

    def replayer(self, prompt: Prompt, span: int = 1) -> Replayer:
        """One prompt's whole pass, kept for edits of that span and for switching off heads."""
        heads = {hook_name("z", n) for n in range(self.model.n_layers)} & set(self.model.points)
        about = self.model, [prompt], sorted(heads), 0, span, self._fast, self.notes, self._verified
        planner = BatchPlanner(*about)
        planner.try_packing()
        planner.try_rows()
        batch = planner.batch([0])
        return Replayer(batch, batch.run(planner.names)[0])

    def cached(self, about: Any, compute: Callable[[], Tensor]) -> Tensor:
        """A result that depends only on the model and `about`."""
        results = Results(self._shards(about), {0: "whole"}, self.budget)
        with results.shards:
            if results.load([0]):
                results.add([0], {"result": compute()[None]})
        return results.values["result"][0]

    def forget(self, prompts: Sequence[Prompt]) -> None:
        """Free the batches that were kept of these."""
        prepared, rows = self._find(prompts)
        prepared.runner.forget(rows)

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the model's weights and settings, when first asked."""
        return model_fingerprint(self.model)

    @cached_property
    def locator(self) -> Locator:
        prompter = self.prompter
        symbols, prefix = prompter.format.symbols, prompter.format.answer_prefix
        return Locator.of(prompter.tokenizer, prompter.reply_header, symbols, prefix)

    def _runner(self, *layout: Any, singly: bool = False, quiet: bool = False) -> Runner:
        shared: dict[str, Any] = {"budget": self.budget, "notes": self.notes, "fast": self._fast}
        progress = self.progress and not quiet
        return Runner(
            self.model, *layout, **shared, verified=self._verified, progress=progress, singly=singly
        )

    def _find(self, prompts: Sequence[Prompt]) -> tuple[_Prepared, list[int]]:
        if id(prompts[0]) not in self._homes:
            self.prepare(prompts)
        return self._homes[id(prompts[0])][0], [self._homes[id(prompt)][1] for prompt in prompts]

    def _collecting(self, prepared: _Prepared, stop: int | None = None) -> dict[Results, Readout]:
        point, positions = self._hook_point, prepared.positions
        about = point, stop, prepared.blank.option_logits.shape[1]
        results = self._results(prepared, ("activations", *about), lambda p: positions[id(p)])
        readouts: dict[Results, Readout] = {
            results: lambda batch: read_activations(batch, point, positions, stop)
        }
        if self.prompter.finds_options:
            results = self._results(prepared, ("options", *about), lambda p: p.option_ends)
            readouts[results] = lambda batch: read_options(batch, stop)
        if prepared.option_layers and stop is None:
            reader = partial(read_option_tokens, layers=prepared.option_layers)
            readouts[self._option_tokens(prepared)] = reader
        return readouts

    def _option_tokens(self, prepared: _Prepared) -> Results:
        about = "option tokens", prepared.option_layers, prepared.blank.option_logits.shape[1]
        return self._results(prepared, about, lambda prompt: prompt.option_ends)

    def _results(
        self, prepared: _Prepared, about: Hashable, detail: Callable[[Prompt], Any]
    ) -> Results:
        """For values that depend on `about`, and on each prompt's tokens and `detail`."""
        if about not in prepared.results:
            pairs = zip(prepared.runner.keys, prepared.runner.prompts, strict=True)
            keys = dict(enumerate(fingerprint(key, detail(prompt)) for key, prompt in pairs))
            prepared.results[about] = Results(self._shards(about), keys, self.budget)
        return prepared.results[about]

    @cached_property
    def _can_cache(self) -> bool:
        wanted = self.uses_cache and processes.rank() == 0
        return wanted and not runs_foreign_code(self.model) and self.fingerprint is not None

    def _shards(self, about: Any) -> Shards:
        """They hold nothing where caching would be unsafe."""
        if self._can_cache:
            name, dtype = self.model.description["model"], self.model.description["dtype"]
            with suppress(OpaqueError):  # such as an edit of the user's own class
                folder = model_folder(name, dtype, str(self.fingerprint)) / fingerprint(about)
                return Shards(folder, self.notes)
        return Shards(None, self.notes)
