"""Takes one list of prompts through the model, any rows at a time, and never for what is known."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.steering import Steering
from kappa_lens.engine.batches.batch import Batch, Reuse
from kappa_lens.engine.batches.loop import BatchLoop, too_long
from kappa_lens.engine.batches.planner import BatchPlanner, VerifiedLimits
from kappa_lens.engine.batches.sizes import sizes_for
from kappa_lens.engine.cache.results import Results, distinct_keys
from kappa_lens.engine.cache.shards import Values
from kappa_lens.engine.model import Model
from kappa_lens.utils import processes
from kappa_lens.utils.adapters import require_hooks
from kappa_lens.utils.devices import is_out_of_memory
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.fingerprint import fingerprint
from kappa_lens.utils.memory import Budget

# A value may depend only on the model, its own prompt, and what its `Results` are keyed by.
Readout = Callable[[Batch], Values]


class Runner:
    """Its batches cache `names` from position `earliest` on, and are kept for `expected` edits.

    With `singly`, no batch holds more than one question.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        names: Sequence[str],
        earliest: int,
        expected: Sequence[Steering],
        *,
        budget: Budget,
        notes: list[str],
        verified: VerifiedLimits,
        fast: bool,
        progress: bool,
        singly: bool = False,
    ) -> None:
        require_hooks(model.points, names)
        self.prompts, self.keys = (
            prompts,
            distinct_keys((str(p.tokens), p.option_ids) for p in prompts),
        )
        self._new_routes = partial(
            BatchPlanner, model, prompts, names, earliest, fast=fast, notes=notes, verified=verified
        )
        self._routes: BatchPlanner | None = None
        self._reach, self._reuse = 0, Reuse.by(expected)
        self._allow(expected)
        self._sizes = sizes_for(model)
        tokens = 1 if singly else self._sizes.first_pass
        self._loop = BatchLoop(lambda row: _described(prompts[row]), tokens, notes, progress)
        self._kept: dict[tuple[int, ...], Batch] = {}
        self._budget = self._sizes.kept or budget

    def fill(
        self,
        rows: Sequence[int],
        readouts: Mapping[Results, Readout],
        description: str,
        *,
        stop_at_layer: int | None = None,
        edits: Sequence[Steering] = (),
        keep: bool = False,
    ) -> None:
        """Complete all those results on `rows`, with one pass over each prompt that any lacks.

        Readouts that replay `edits` get a kept batch where one serves. With `keep`, batches are
        kept while the budget lasts; without, they are freed.
        """
        if len(set(processes.gathered(fingerprint([self.keys[row] for row in rows])))) > 1:
            raise KappaLensError(
                "The processes were given different questions; give each the whole set and the "
                "same seed, and they will share the work."
            )
        self._allow(edits)
        lacking = {results: results.load(rows) for results in readouts}
        if not (remaining := sorted(set().union(*lacking.values()))):
            return
        try:
            if (planner := self._routes) is None:
                planner = self._new_routes(reach=self._reach)
                planner.try_packing()
                planner.try_rows()
                self._routes = planner
        except (RuntimeError, MemoryError) as error:  # their checks run the longest prompt
            if not is_out_of_memory(error):
                raise
            longest = max(self.prompts, key=lambda prompt: len(prompt.tokens))
            raise too_long(_described(longest)) from error

        def read_batch(batch_rows: list[int]) -> list[Values]:
            batch = kept = self._kept.pop(tuple(batch_rows), None)
            if batch is None or not edits or not batch.serves(edits):
                batch, kept = planner.batch(batch_rows), None
                batch.run(planner.names, stop_at_layer)
            share = self._loop.tokens / self._loop.planned_tokens  # less once memory has run out
            batch.replayed_tokens = int(share * self._sizes.replay)
            found = []
            for results, readout in readouts.items():
                found.append({} if lacking[results].isdisjoint(batch_rows) else readout(batch))
            if keep and (kept or self._budget.admit(batch, batch.trim(self._reuse))):
                self._kept[tuple(batch_rows)] = batch
            return found

        with ExitStack() as stack:
            for results in readouts:
                stack.enter_context(results.shards)
            batches = self._loop.run(remaining, planner.plan, read_batch, description, self._free)
            for batch_rows, found in batches:
                for results, values in zip(readouts, found, strict=True):
                    results.add(batch_rows, values)

    def forget(self, rows: Sequence[int]) -> None:
        """Free the kept batches that hold any of `rows`."""
        unwanted = set(rows)
        self._kept = {key: batch for key, batch in self._kept.items() if unwanted.isdisjoint(key)}

    def _allow(self, edits: Sequence[Steering]) -> None:
        """An edit that reaches further back than any before needs batches laid out anew."""
        if (span := max((edit.span for edit in edits), default=0)) > self._reach:
            if span > (shortest := min(len(prompt.tokens) for prompt in self.prompts)):
                raise KappaLensError(f"An edit spans {span} tokens, but a prompt has {shortest}.")
            self._reach, self._routes, self._kept = span, None, {}

    def _free(self) -> bool:
        if not self._kept:
            return False
        self._kept, self._budget = {}, Budget(0)
        return True


def _described(prompt: Prompt) -> str:
    return f"{len(prompt.tokens)} tokens (question {prompt.question.id})"
