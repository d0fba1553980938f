"""Share work among the processes that `accelerate launch` started. All of them get all results."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from kappa_lens.utils.errors import KappaLensError

Item = TypeVar("Item")
Result = TypeVar("Result")


def count() -> int:
    """Return the number of processes."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def rank() -> int:
    """Return this process's index among all of them."""
    return int(os.environ["RANK"]) if count() > 1 else 0


def local_rank() -> int:
    """Return this process's index on its own machine."""
    return int(os.environ["LOCAL_RANK"]) if count() > 1 else 0


def all_gather(value: Result) -> list[Result]:
    """Return every process's value. All of them must call this at the same point."""
    if count() == 1:
        return [value]
    import torch
    from accelerate import PartialState
    from accelerate.utils import gather_object

    # The others wait while the first fits the probes, and NCCL would give up after ten minutes.
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(days=1))
    if state.num_processes != count():
        raise KappaLensError("The processes cannot reach each other; use `accelerate launch`.")
    return gather_object([value])


def turns(items: Sequence[Item]) -> Iterator[list[Item]]:
    """Yield this process's item for each round, in a list that is empty if none is left."""
    for start in range(0, len(items), count()):
        yield list(items[start + rank() : start + rank() + 1])


@contextmanager
def failing_together() -> Iterator[None]:
    """Pass an error in this block on, so that `gather_results` raises it in the others."""
    try:
        yield
    except Exception as error:
        all_gather(f"Process {rank()} failed: {error}")
        raise


def gather_results(results: list[Result]) -> list[Result]:
    """Join every process's results into one list, or raise if any process failed."""
    parts: list[Any] = all_gather(results)
    for part in parts:
        if isinstance(part, str):  # the message from `failing_together`
            raise KappaLensError(part)
    return [result for part in parts for result in part]


def on_first(work: Callable[[], Result]) -> Result:
    """Do the work in the first process alone, and return its result in all."""
    with failing_together():
        results = [work()] if rank() == 0 else []
    return gather_results(results)[0]
