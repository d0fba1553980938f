"""Time the stages of a long job."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Timer:
    """Adds up the `seconds` of each stage. A stage within another counts as the outer one."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._started = time.perf_counter()
        self._is_in_stage = False

    @property
    def total(self) -> float:
        return time.perf_counter() - self._started

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if self._is_in_stage:
            yield
            return
        self._is_in_stage, before = True, time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - before
            self._is_in_stage = False
