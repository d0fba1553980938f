"""Run a model on prompts: collect activations, replay edits, take gradients and generate."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompter import Prompter
from kappa_lens.data.prompts import Prompt, PromptFormat
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit, Place, require_within
from kappa_lens.edits.option_lists.locator import Locator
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
from kappa_lens.engine.model import Model
from kappa_lens.engine.prompt_set import PromptSet
from kappa_lens.engine.replay.edits import replay_edits
from kappa_lens.engine.replay.gradients import logit_gradients, loss_gradients
from kappa_lens.engine.replay.outcome import FollowUp, Outcome
from kappa_lens.engine.replay.single_prompt import PromptPass
from kappa_lens.engine.untrained import untrained_twin
from kappa_lens.maths.options import masked
from kappa_lens.probing.activations import Activations, hook_name
from kappa_lens.probing.fit_site import FitSite
from kappa_lens.utils import processes
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.disk.cache import cache_is_off, model_folder
from kappa_lens.utils.disk.shards import Shards, Values
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.fingerprint import OpaqueError, fingerprint
from kappa_lens.utils.layers import chosen_layers
from kappa_lens.utils.memory import DEFAULT_MEMORY, Budget

LossGradients = Callable[
    [Sequence[int], Float[Tensor, "row d_model"]], Float[Tensor, "row d_model"]
]


class Engine:
    """A model, a prompt format and their resources. The arguments are those of `kl.collect`.

    Every method returns finished values. Nothing is computed twice: a pass that is made for an edit
    also collects its prompts. An engine is valid for as long as the model stays as it is.

    Attributes:
        notes: Warnings about anything that it could not do in the usual way.
    """

    def __init__(
        self,
        model: Any,
        prompt_format: PromptFormat | None = None,
        *,
        fwd_hooks: Sequence[Hook] = (),
        hook_point: str = "resid_post",
        layers: Sequence[int] | None = None,
        position: Position = -1,
        options: bool = False,
        fast: bool = True,
        cache: bool = True,
        memory: float = DEFAULT_MEMORY,
        progress: bool = True,
    ) -> None:
        self.model = Model(model, fwd_hooks)
        self.budget = Budget(memory)
        if model.tokenizer is None:
            raise KappaLensError("The model has no tokenizer; load it with one.")
        self.prompter = Prompter(
            model.tokenizer,
            prompt_format or PromptFormat(),
            context=model.cfg.n_ctx,
            prepend_bos=model.cfg.default_prepend_bos,
            finds_options=options,
        )
        self.uses_cache = cache and fast and not cache_is_off()
        self.progress = progress
        self.notes: list[str] = []
        self._hook_point = hook_point.removeprefix("hook_")
        if options and self._hook_point != "resid_post":
            raise KappaLensError("The options are read at resid_post; leave hook_point as it is.")
        depth = self.model.n_layers
        self._layers = chosen_layers(range(depth) if layers is None else layers, depth)
        self._position = position
        self._fast = fast
        self._verified = VerifiedLimits()
        self._prompt_sets: list[PromptSet] = []

    def with_format(self, **changes: Any) -> "Engine":
        """Return an engine with the same model and resources, and those changes to the format."""
        other = copy.copy(self)
        other.prompter = replace(self.prompter, format=replace(self.prompter.format, **changes))
        other._prompt_sets = []
        return other

    def untrained(self, seed: int) -> "Engine":
        """Return an engine like this one, for a model of the same shape with random weights."""
        other = self.with_format()
        other.model = Model(untrained_twin(self.model, seed, self.budget))
        other.notes = []
        other._verified = VerifiedLimits()
        other._can_cache = self._can_cache
        other.fingerprint = fingerprint(self._can_cache and self.fingerprint, "untrained", seed)
        return other

    def prompts(self, questions: Sequence[Question]) -> Sequence[Prompt]:
        """Make a prompt for every rotation of every question, ready to be answered."""
        return self.reasoned(self.prompter.prompts(questions))

    def reasoned(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Put the model's own reasoning before each answer, if the format asks for it."""
        limit = self.prompter.format.reasoning
        if not limit:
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
        expected: Sequence[Edit] = (),
        option_layers: Sequence[int] = (),
    ) -> None:
        """Let later calls take these prompts in parts, and keep batches for edits like `expected`.

        Every pass then also reads what `at_options` will be asked for at `option_layers`. Prompts
        that a call takes whole need no preparing.
        """
        positions = [token_at(self._position, prompt) for prompt in prompts]
        option_ends = [end for prompt in prompts for end in prompt.option_ends]
        runner = self._runner(
            prompts,
            names=[hook_name(self._hook_point, layer) for layer in self._layers],
            earliest=min(positions + option_ends),
            expected=expected,
        )
        blank = blank_activations(
            self.model, self.prompter, prompts, self._hook_point, self._position
        )
        self._prompt_sets.append(PromptSet(runner, blank, positions, option_layers))

    def collect(
        self,
        prompts: Sequence[Prompt],
        description: str = "Collecting",
        *,
        last_layer: int | None = None,
        keep: bool = False,
    ) -> Activations:
        """Record the activations and the model's answers.

        With `last_layer`, only the residuals up to that layer are recorded. With `keep`, the
        batches are kept, which spares `steer` a second pass.
        """
        prompt_set, rows = self._set_with(prompts)
        stop = _stop_after(last_layer)
        readouts = self._collecting(prompt_set, stop)
        prompt_set.runner.fill(rows, readouts, description, stop_at_layer=stop, keep=keep)

        values = dict(self._activation_results(prompt_set, stop).values)
        values["_stack"] = values.pop("residuals")
        if self.prompter.finds_options:
            values["_option_stack"] = self._option_results(prompt_set, stop).values["residuals"]
        if len(self._layers) < self.model.n_layers:
            values["_layers"] = self._layers_before(stop)
        warnings = tuple(dict.fromkeys([*prompt_set.blank.warnings, *self.notes]))
        return replace(prompt_set.blank, warnings=warnings, _site=self.fit_site, **values).select(
            rows
        )

    def steer(
        self,
        prompts: Sequence[Prompt],
        edits: Sequence[Edit],
        description: str,
        *,
        follow_up: FollowUp | None = None,
        paired: bool = True,
        keep: bool = False,
    ) -> list[Outcome]:
        """Return the outcome of each edit on those prompts.

        Args:
            follow_up: Makes further edits from a batch's outcomes. Their outcomes come last.
            paired: In half precision a replay rounds otherwise than a first pass. With this, each
                is run again without its edit, and the difference is added to the collected logits.
            keep: Keep the batches for further edits.
        """
        if not edits:
            return []
        require_within(edits, self.model.n_layers)
        prompt_set, rows = self._set_with(prompts)
        paired = paired and self.model.is_low_precision
        about = "outcomes", edits, paired, prompt_set.n_slots
        keys = {row: prompt_set.runner.keys[row] for row in rows}
        results = self._results((about, follow_up), keys)
        readouts = self._collecting(prompt_set)
        readouts[results] = partial(replay_edits, edits=edits, follow_up=follow_up, paired=paired)
        prompt_set.runner.fill(rows, readouts, description, edits=edits, keep=keep)
        outcomes = Outcome.unstack(results.values)
        if follow_up:  # so that the same edits without it need no pass either
            alone = self._results((about, None), keys)
            with alone.shards:
                alone.load(rows)
                alone.add(rows, Outcome.stack(outcomes[: len(edits)]))
        if not paired:
            return outcomes
        collected = self.collect(prompts)
        return [_added_to(collected, outcome) for outcome in outcomes]

    def after_answer(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> ActivationStore:
        """Append each label to the prompts, and read the right one's residuals less the others'."""
        prompt_set, rows = self._set_with(prompts)
        about = "after answer", tuple(layers)
        results = prompt_set.results(
            about, lambda row: prompt_set.prompts[row].answer, self._results
        )
        readouts = self._collecting(prompt_set)
        readouts[results] = partial(read_after_answer, layers=layers)
        prompt_set.runner.fill(rows, readouts, "Collecting")
        return results.values["residuals"].select(rows)

    def at_options(
        self, prompts: Sequence[Prompt], layers: Sequence[int], description: str
    ) -> dict[str, Any]:
        """Read the "residuals" at each option's last two tokens, and the "option_logits".

        Unless the prompts were prepared with these layers, they get a pass of their own.
        """
        found = self._find(prompts)
        if found and found[0].option_layers == tuple(layers):
            prompt_set, rows = found
            prompt_set.runner.fill(rows, self._collecting(prompt_set), description)
            values = self._option_token_results(prompt_set).values
            return {
                "residuals": values["residuals"].select(rows),
                "option_logits": values["option_logits"][rows],
            }

        runner = self._runner(
            prompts,
            names=[hook_name("resid_post", layer) for layer in layers],
            earliest=min(prompt.option_ends[0] for prompt in prompts),
        )
        n_slots = max(len(prompt.option_ids) for prompt in prompts)
        keys = [fingerprint(key, prompts[row].option_ends) for row, key in enumerate(runner.keys)]
        results = self._results(("option tokens", tuple(layers), n_slots), dict(enumerate(keys)))
        readouts = {results: partial(read_option_tokens, layers=layers)}
        runner.fill(range(len(prompts)), readouts, description)
        return results.values

    def likelihoods(self, prompts: Sequence[Prompt], description: str) -> Float[Tensor, " prompt"]:
        """Return the log-probability of each of `Prompter.continuations`."""
        depth = self.model.n_layers
        runner = self._runner(
            prompts,
            names=[hook_name("resid_post", depth - 1)],
            earliest=min(len(prompt.tokens) - len(prompt.option_ids) for prompt in prompts),
        )
        results = self._results("likelihoods", dict(enumerate(runner.keys)))
        readouts = {results: read_likelihoods}
        runner.fill(range(len(prompts)), readouts, description, stop_at_layer=depth)
        return results.values["likelihoods"]

    def loss_gradients(self, prompts: Sequence[Prompt], layer: int) -> LossGradients:
        """Return a function for training an edit at the last token after `layer`.

        It takes some rows and their shifts, and gives the gradient of the right label's
        cross-entropy by those. Batches are kept for as long as it lives, and serve when the same
        rows come again.
        """
        prompts = [replace(prompt, option_ends=()) for prompt in prompts]  # so that less is kept
        places = [Place([layer])]
        runner = self._runner(prompts, expected=places, quiet=True)

        def gradients(rows: Sequence[int], shifts: Float[Tensor, "row d_model"]) -> Tensor:
            shift_of = dict(zip(rows, shifts, strict=True))

            def readout(batch: Batch) -> Values:
                in_order = torch.stack([shift_of[row] for row in batch.rows])
                return {"gradients": loss_gradients(batch, layer, in_order)}

            results = self._uncached_results({row: runner.keys[row] for row in rows})
            runner.fill(rows, {results: readout}, "Training", edits=places, keep=True)
            return results.values["gradients"]

        return gradients

    @torch.inference_mode(False)  # whose tensors take no gradients
    def gradients(
        self, prompts: Sequence[Prompt], tokens: Sequence[Sequence[int]], layers: Sequence[int]
    ) -> Float[Tensor, "prompt layer target d_model"]:
        """Return the gradient of each set of tokens' mean logit by the last token's residuals."""

        def readout(batch: Batch) -> Values:
            return {"gradients": logit_gradients(batch, tokens, layers)}

        runner = self._runner(prompts, expected=[Place(layers)])
        results = self._results(("gradients", tokens, layers), dict(enumerate(runner.keys)))
        runner.fill(range(len(prompts)), {results: readout}, "Gradients")
        return results.values["gradients"]

    @torch.inference_mode(False)  # a readout may take gradients
    def read(
        self,
        prompts: Sequence[Prompt],
        names: Sequence[str],
        readout: Readout,
        description: str,
        last_layer: int | None = None,
        spans: Sequence[int] = (),
    ) -> dict[str, Any]:
        """Run the prompts in a pass of their own, and gather what `readout` makes of each batch.

        It may read the activations in `names` at the last token. With `spans`, it may read and
        replay that many of each prompt's last tokens. A value named "residuals" comes back as an
        `ActivationStore`, within the budget.
        """
        runner = self._runner(
            prompts,
            names=names,
            earliest=_first_position_within(spans, prompts) if spans else None,
            expected=[Place([0], min(spans))] if spans else [],
            # A batch replays as many tokens of each prompt, which unequal spans would not allow.
            one_question_a_batch=len(set(spans)) > 1,
        )
        results = self._uncached_results(dict(enumerate(runner.keys)))
        stop = _stop_after(last_layer)
        runner.fill(range(len(prompts)), {results: readout}, description, stop_at_layer=stop)
        return results.values

    def generate(
        self,
        prompts: Sequence[generation.Tokens],
        limit: int,
        hooks_from: generation.HooksFrom | None = None,
        shown: Sequence[Prompt] = (),
    ) -> list[list[int]]:
        """Return each prompt's greedy reply, of at most `limit` tokens.

        Args:
            hooks_from: Makes a batch's hooks from the position of its prompts' last token. Replies
                are cached only without it.
            shown: What a user's hooks are told of the prompts.
        """
        about = "replies", limit, sorted(generation.end_tokens(self.model)), hooks_from
        results = self._results(about, dict(enumerate(distinct_keys(map(str, prompts)))))
        plan = partial(generation.plan_batches, prompts, limit)
        loop = BatchLoop(
            sizes_for(self.model).generation,
            describe=lambda row: f"{len(prompts[row])} tokens",
            notes=self.notes,
            progress=self.progress,
        )
        with results.shards:
            lacking = sorted(results.load(range(len(prompts))))
            for attempt in loop.attempts(lacking, plan, results.add, "Generating"):
                batch = [prompts[row] for row in attempt.rows]
                told = [shown[row] for row in attempt.rows] if shown else []
                with attempt:
                    replies = generation.continue_greedily(
                        self.model, batch, limit, hooks_from, told
                    )
                    attempt.result = {"tokens": replies}
        return [tokens[tokens >= 0].tolist() for tokens in results.values["tokens"]]

    def prompt_pass(self, prompt: Prompt, span: int = 1) -> PromptPass:
        """Run one prompt, and keep its pass for edits of that span and for switching off heads."""
        heads = {hook_name("z", layer) for layer in range(self.model.n_layers)}
        planner = BatchPlanner(
            self.model,
            [prompt],
            names=sorted(heads.intersection(self.model.points)),
            earliest=0,
            span=span,
            # Its replays have no runner, which would fall back when a user's hook fails a check.
            fast=self._fast and not self.model.user_points,
            notes=self.notes,
            verified=self._verified,
        )
        planner.survey_hooks()
        planner.try_packing()
        planner.try_rows()
        batch = planner.batch([0])
        (logits,) = batch.run(planner.names)
        return PromptPass(batch, logits)

    def cached(self, about: Any, compute: Callable[[], Tensor]) -> Tensor:
        """Load or compute a tensor that depends only on the model and on `about`."""
        results = self._results(about, {0: "whole"})
        with results.shards:
            if results.load([0]):
                results.add([0], {"result": compute()[None]})
        return results.values["result"][0]

    def forget(self, prompts: Sequence[Prompt]) -> None:
        """Free the batches that were kept of these prompts."""
        if found := self._find(prompts):
            prompt_set, rows = found
            prompt_set.runner.forget(rows)

    @cached_property
    def fingerprint(self) -> str | None:
        """A digest of the model's weights and settings, as they were when it was first needed."""
        return model_fingerprint(self.model)

    @property
    def takes_fast_paths(self) -> bool:
        """False if they were switched off, or the user's hooks have ruled them out."""
        return self._fast and not any(self._verified.hook_obstacles.values())

    @property
    def fit_site(self) -> FitSite:
        """Where probes are fitted on this model's activations."""
        return FitSite(self.model.device, self._cache_folder())

    @cached_property
    def locator(self) -> Locator:
        """What an edit needs to find the options in this model's tokens and this format."""
        prompter = self.prompter
        symbols, prefix = prompter.format.symbols, prompter.format.answer_prefix
        return Locator.of(prompter.tokenizer, prompter.reply_header, symbols, prefix)

    def _runner(
        self,
        prompts: Sequence[Prompt],
        *,
        names: Sequence[str] = (),
        earliest: int | None = None,
        expected: Sequence[Edit] = (),
        one_question_a_batch: bool = False,
        quiet: bool = False,
    ) -> Runner:
        """Make a runner with this engine's resources. By default it reads only last tokens."""
        if earliest is None:
            earliest = min(len(prompt.tokens) for prompt in prompts) - 1
        return Runner(
            self.model,
            prompts,
            names=names,
            earliest=earliest,
            expected=expected,
            budget=self.budget,
            notes=self.notes,
            verified=self._verified,
            fast=self._fast,
            progress=self.progress and not quiet,
            one_question_a_batch=one_question_a_batch,
        )

    def _find(self, prompts: Sequence[Prompt]) -> tuple[PromptSet, list[int]] | None:
        """Find the latest prepared set that holds all those prompts, and their rows in it."""
        for prompt_set in reversed(self._prompt_sets):
            if rows := prompt_set.rows_of(prompts):
                return prompt_set, rows
        return None

    def _set_with(self, prompts: Sequence[Prompt]) -> tuple[PromptSet, list[int]]:
        """Find those prompts among the prepared ones, or else prepare them."""
        if found := self._find(prompts):
            return found
        self.prepare(prompts)
        return self._prompt_sets[-1], list(range(len(prompts)))

    def _collecting(self, prompt_set: PromptSet, stop: int | None = None) -> dict[Results, Readout]:
        """Return the readouts that every pass over a prepared set makes."""
        layers, positions = self._layers_before(stop), prompt_set.positions

        def at_position(batch: Batch) -> Values:
            return read_activations(batch, self._hook_point, layers, positions, stop is None)

        readouts: dict[Results, Readout] = {self._activation_results(prompt_set, stop): at_position}
        if self.prompter.finds_options:
            results = self._option_results(prompt_set, stop)
            readouts[results] = partial(read_options, layers=layers)
        if prompt_set.option_layers and stop is None:
            results = self._option_token_results(prompt_set)
            readouts[results] = partial(read_option_tokens, layers=prompt_set.option_layers)
        return readouts

    def _layers_before(self, stop: int | None) -> tuple[int, ...]:
        return tuple(layer for layer in self._layers if stop is None or layer < stop)

    def _activation_results(self, prompt_set: PromptSet, stop: int | None) -> Results:
        about = "activations", self._hook_point, self._layers, stop, prompt_set.n_slots
        return prompt_set.results(about, lambda row: prompt_set.positions[row], self._results)

    def _option_results(self, prompt_set: PromptSet, stop: int | None) -> Results:
        about = "options", self._hook_point, self._layers, stop, prompt_set.n_slots
        return prompt_set.results(about, prompt_set.option_ends, self._results)

    def _option_token_results(self, prompt_set: PromptSet) -> Results:
        about = "option tokens", prompt_set.option_layers, prompt_set.n_slots
        return prompt_set.results(about, prompt_set.option_ends, self._results)

    def _results(self, about: Any, keys: Mapping[int, str]) -> Results:
        """Make results that are cached under `about`, unless caching would be unsafe."""
        if folder := self._cache_folder():
            with suppress(OpaqueError):  # such as an edit of the user's own class
                return Results(Shards(folder / fingerprint(about), self.notes), keys, self.budget)
        return self._uncached_results(keys)

    def _cache_folder(self) -> Path | None:
        if not self._can_cache:
            return None
        name, dtype = self.model.description["model"], self.model.description["dtype"]
        return model_folder(name, dtype, str(self.fingerprint))

    def _uncached_results(self, keys: Mapping[int, str]) -> Results:
        return Results(Shards(None, self.notes), keys, self.budget)

    @cached_property
    def _can_cache(self) -> bool:
        wanted = self.uses_cache and processes.rank() == 0
        return wanted and not runs_foreign_code(self.model) and self.fingerprint is not None


def _stop_after(last_layer: int | None) -> int | None:
    return None if last_layer is None else last_layer + 1


def _added_to(collected: Activations, outcome: Outcome) -> Outcome:
    """Replace a replay's logits by the collected ones plus the edit's effect."""
    effect = outcome.option_logits - outcome.unedited_logits
    logits = masked(collected.option_logits + effect, collected.n_options)
    return replace(outcome, option_logits=logits)


def _first_position_within(spans: Sequence[int], prompts: Sequence[Prompt]) -> int:
    """Return the first position that a replay may reach.

    The rotations of a question share a batch, so each is replayed as far as the widest of them.
    """
    first_rows = [row - prompt.rotation for row, prompt in enumerate(prompts)]
    widest: dict[int, int] = defaultdict(lambda: 1)
    for first_row, span in zip(first_rows, spans, strict=True):
        widest[first_row] = max(widest[first_row], span)
    starts = [len(prompt.tokens) - widest[first_rows[row]] for row, prompt in enumerate(prompts)]
    return max(min(starts), 0)
