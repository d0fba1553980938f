"""Run prompts in batches, skipping those whose results are cached."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.base import Edit
from kappa_lens.engine.batches.batch import Batch, Reuse
from kappa_lens.engine.batches.loop import BatchLoop, too_long
from kappa_lens.engine.batches.planner import BatchPlanner, VerifiedLimits
from kappa_lens.engine.batches.sizes import sizes_for
from kappa_lens.engine.cache.results import Results, distinct_keys
from kappa_lens.engine.model import Model
from kappa_lens.engine.user_hooks.views import NeedsPlainPass
from kappa_lens.utils import processes
from kappa_lens.utils.adapters import require_hooks
from kappa_lens.utils.devices import is_out_of_memory
from kappa_lens.utils.disk.shards import Values
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.fingerprint import fingerprint
from kappa_lens.utils.memory import Budget

# A value may depend only on the model, its own prompt, and what its `Results` are keyed by.
Readout = Callable[[Batch], Values]


class Runner:
    """Runs any rows of one list of prompts, and may keep their batches for later edits.

    Args:
        names: The activations that its batches cache.
        earliest: The first position at which those will be read.
        expected: The edits that kept batches must serve.
        one_question_a_batch: Whether questions must not share a batch.

    Attributes:
        keys: Each row's name in the cache.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        *,
        names: Sequence[str],
        earliest: int,
        expected: Sequence[Edit],
        budget: Budget,
        notes: list[str],
        verified: VerifiedLimits,
        fast: bool,
        progress: bool,
        one_question_a_batch: bool = False,
    ) -> None:
        require_hooks(model.points, names)
        self.prompts = prompts
        self.keys = distinct_keys((str(prompt.tokens), prompt.option_ids) for prompt in prompts)
        self._new_planner = partial(
            BatchPlanner,
            model,
            prompts,
            names=names,
            earliest=earliest,
            fast=fast,
            notes=notes,
            verified=verified,
        )
        self._planner: BatchPlanner | None = None
        self._kept: dict[tuple[int, ...], Batch] = {}  # by their rows
        self._reuse = Reuse.by(expected)
        self._span = 0
        self._widen_for(expected)
        self._sizes = sizes_for(model)
        self._budget = self._sizes.kept or budget
        self._loop = BatchLoop(
            1 if one_question_a_batch else self._sizes.first_pass,
            describe=lambda row: _describe(prompts[row]),
            notes=notes,
            progress=progress,
        )

    def fill(
        self,
        rows: Sequence[int],
        readouts: Mapping[Results, Readout],
        description: str,
        *,
        stop_at_layer: int | None = None,
        edits: Sequence[Edit] = (),
        keep: bool = False,
    ) -> None:
        """Complete all those results on `rows`, with one pass over each prompt that any lacks.

        Readouts that replay `edits` get a kept batch where one serves. With `keep`, batches are
        kept while the budget lasts; without, they are freed.
        """
        self._require_same_in_all_processes(rows)
        self._widen_for(edits)
        lacking = {results: results.load(rows) for results in readouts}
        remaining = sorted(set().union(*lacking.values()))
        if not remaining:
            return
        planner = self._planner
        if planner is None:
            planner = self._new_planner(span=self._span)
            with self._blaming_the_longest_prompt():
                planner.survey_hooks()
                planner.try_packing()
                planner.try_rows()
            self._planner = planner

        def read_batch(batch_rows: list[int], lay_out: Callable[..., Batch]) -> list[Values]:
            batch = self._kept.pop(tuple(batch_rows), None)
            is_reused = batch is not None and bool(edits) and batch.serves(edits)
            if batch is None or not is_reused:
                batch = lay_out(batch_rows)
                batch.run(planner.names, stop_at_layer)
            share = self._loop.tokens / self._loop.planned_tokens  # less once memory has run out
            batch.replayed_tokens = int(share * self._sizes.replay)
            found = []
            for results, readout in readouts.items():
                found.append({} if lacking[results].isdisjoint(batch_rows) else readout(batch))
            if keep and (is_reused or self._budget.admit(batch, batch.trim(self._reuse))):
                self._kept[tuple(batch_rows)] = batch
            return found

        def store(batch_rows: list[int], found: list[Values]) -> None:
            for results, values in zip(readouts, found, strict=True):
                results.add(batch_rows, values)

        with ExitStack() as stack:
            for results in readouts:
                stack.enter_context(results.shards)
            attempts = self._loop.attempts(remaining, planner.plan, store, description, self._free)
            for attempt in stack.enter_context(closing(attempts)):  # Ctrl-C ends its progress bar
                with attempt:
                    with suppress(NeedsPlainPass):
                        attempt.result = read_batch(attempt.rows, planner.batch)
                    if attempt.result is None:
                        attempt.result = read_batch(attempt.rows, planner.plain_batch)

    def forget(self, rows: Sequence[int]) -> None:
        """Free the kept batches that hold any of `rows`."""
        unwanted = set(rows)
        self._kept = {key: batch for key, batch in self._kept.items() if unwanted.isdisjoint(key)}

    def _require_same_in_all_processes(self, rows: Sequence[int]) -> None:
        own = fingerprint([self.keys[row] for row in rows])
        if len(set(processes.all_gather(own))) > 1:
            raise KappaLensError(
                "The processes were given different questions; give each the whole set and the "
                "same seed, and they will share the work."
            )

    def _widen_for(self, edits: Sequence[Edit]) -> None:
        """Discard the layout and the kept batches if an edit spans more tokens than they allow."""
        span = max((edit.span for edit in edits), default=0)
        if span <= self._span:
            return
        shortest = min(len(prompt.tokens) for prompt in self.prompts)
        if span > shortest:
            raise KappaLensError(f"An edit spans {span} tokens, but a prompt has {shortest}.")
        self._span = span
        self._planner = None
        self._kept = {}

    @contextmanager
    def _blaming_the_longest_prompt(self) -> Iterator[None]:
        """Explain a lack of memory during the fast paths' checks, which run that prompt alone."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            longest = max(self.prompts, key=lambda prompt: len(prompt.tokens))
            raise too_long(_describe(longest)) from error

    def _free(self) -> bool:
        """Drop the kept batches for good, and say whether there were any."""
        if not self._kept:
            return False
        self._kept = {}
        self._budget = Budget(0)
        return True


def _describe(prompt: Prompt) -> str:
    return f"{len(prompt.tokens)} tokens (question {prompt.question.id})"
