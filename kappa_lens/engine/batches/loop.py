"""The one loop over batches: shared among processes, and shrunk when memory runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from kappa_lens.utils import processes
from kappa_lens.utils.devices import is_out_of_memory
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.progress import progress_bar

Result = TypeVar("Result")


def too_long(prompt: str) -> KappaLensError:
    return KappaLensError(
        f"Memory ran out on a single prompt of {prompt}; use bfloat16, a smaller model or a larger "
        "device."
    )


class BatchLoop:
    """Once batches have shrunk, they stay small. `describe` names a row's prompt for an error."""

    def __init__(
        self, describe: Callable[[int], str], tokens: int, notes: list[str], progress: bool
    ) -> None:
        self.planned_tokens = self.tokens = tokens
        self._describe, self._notes, self._progress = describe, notes, progress

    def run(
        self,
        rows: Sequence[int],
        plan: Callable[[Sequence[int], int], Iterable[list[int]]],
        work: Callable[[list[int]], Result],
        description: str,
        free_memory: Callable[[], bool] = lambda: False,
    ) -> Iterator[tuple[list[int], Result]]:
        """Each batch's rows, and `work`'s result on them.

        `plan` divides rows into batches of so many tokens. `free_memory` is tried before they
        shrink, and says whether it freed any.
        """
        # Planned at full size, so that all processes agree on whose turn a batch is.
        batches = processes.gathered(list(plan(rows, self.planned_tokens)))[0]
        silent = not (self._progress and rows) or processes.rank() > 0
        with progress_bar(total=len(rows), desc=description, unit="prompt", disable=silent) as bar:
            for waiting in processes.turns(batches):
                done = []
                with processes.failing_together():
                    while waiting:
                        # At the smallest size, even a question's rotations go one by one.
                        singly = [[row] for row in waiting[0]]
                        waiting[:1] = plan(waiting[0], self.tokens) if self.tokens else singly
                        try:
                            done.append((waiting[0], work(waiting[0])))
                            del waiting[0]
                            continue
                        except (RuntimeError, MemoryError) as error:
                            if not is_out_of_memory(error):
                                raise
                        # Out here the traceback no longer holds the failed batch's tensors.
                        self._make_room(waiting[0], free_memory)
                for batch_rows, result in processes.pooled(done):
                    yield batch_rows, result
                    bar.update(len(batch_rows))

    def _make_room(self, rows: Sequence[int], free_memory: Callable[[], bool]) -> None:
        if not free_memory():
            if not self.tokens:
                raise too_long(self._describe(rows[0]))
            self.tokens = self.tokens // 2 if self.tokens >= 64 else 0
        torch.cuda.empty_cache()
        self._notes.append("Memory ran out, so smaller batches were used. Only rounding differs.")
