"""Loop over batches, sharing them among processes and shrinking them when memory runs out."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kappa_lens.utils import processes
from kappa_lens.utils.devices import is_out_of_memory
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.progress import progress_bar

Plan = Callable[[Sequence[int], int], Iterable[list[int]]]  # rows into batches of so many tokens


def too_long(prompt: str) -> KappaLensError:
    return KappaLensError(
        f"Memory ran out on a single prompt of {prompt}; use bfloat16, a smaller model or a larger "
        "device."
    )


@dataclass
class Attempt:
    """One try at a batch. Its `with` block hands any error to the loop, which retries or raises."""

    rows: list[int]
    result: Any = None
    error: Exception | None = None
    ran_out_of_memory: bool = False

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, RuntimeError | MemoryError) and is_out_of_memory(error):
            # The error is dropped, because its traceback holds the failed batch's tensors.
            self.ran_out_of_memory = True
        elif isinstance(error, Exception):
            self.error = error
        return isinstance(error, Exception)


class BatchLoop:
    """Hands out batches of about `tokens` tokens. Once they have shrunk, they stay small.

    `describe` names a row's prompt, for an error message.
    """

    def __init__(
        self, tokens: int, *, describe: Callable[[int], str], notes: list[str], progress: bool
    ) -> None:
        self.planned_tokens = self.tokens = tokens
        self._describe = describe
        self._notes = notes
        self._progress = progress

    def attempts(
        self,
        rows: Sequence[int],
        plan: Plan,
        store: Callable[[list[int], Any], None],
        description: str,
        free_memory: Callable[[], bool] = lambda: False,
    ) -> Generator[Attempt, None, None]:
        """Yield this process's batches, and pass every process's results to `store`.

            for attempt in loop.attempts(rows, plan, store, "Collecting"):
                with attempt:
                    attempt.result = work(attempt.rows)

        `free_memory` is tried before batches shrink, and says whether it freed any.
        """
        # Planned at full size, so that all processes agree on whose turn a batch is.
        batches = processes.all_gather(list(plan(rows, self.planned_tokens)))[0]
        silent = not (self._progress and rows) or processes.rank() > 0
        with progress_bar(total=len(rows), desc=description, unit="prompt", disable=silent) as bar:
            for own_batches in processes.turns(batches):
                with processes.failing_together():
                    done = yield from self._until_done(own_batches, plan, free_memory)
                for batch_rows, result in processes.gather_results(done):
                    store(batch_rows, result)
                    bar.update(len(batch_rows))

    def _until_done(
        self, waiting: list[list[int]], plan: Plan, free_memory: Callable[[], bool]
    ) -> Generator[Attempt, None, list[tuple[list[int], Any]]]:
        """Attempt the waiting batches, in ever smaller parts if need be, and return the results."""
        done = []
        while waiting:
            if self.tokens:
                waiting[:1] = plan(waiting[0], self.tokens)
            else:  # at the smallest size, even a question's rotations go one by one
                waiting[:1] = [[row] for row in waiting[0]]
            attempt = Attempt(waiting[0])
            yield attempt
            if attempt.error is not None:
                raise attempt.error
            if attempt.ran_out_of_memory:
                self._make_room(attempt.rows, free_memory)
            else:
                done.append((waiting.pop(0), attempt.result))
        return done

    def _make_room(self, rows: Sequence[int], free_memory: Callable[[], bool]) -> None:
        if not free_memory():
            if not self.tokens:
                raise too_long(self._describe(rows[0]))
            self.tokens = self.tokens // 2 if self.tokens >= 64 else 0
        torch.cuda.empty_cache()
        self._notes.append("Memory ran out, so smaller batches were used. Only rounding differs.")
