"""A limit on the memory that grows with the number of questions."""

import math
import weakref
from numbers import Real

import psutil

from kappa_lens.utils import processes
from kappa_lens.utils.errors import KappaLensError

GIB = 2**30
DEFAULT_MEMORY = 1.0


class Budget:
    def __init__(self, gib: float = DEFAULT_MEMORY) -> None:
        if not isinstance(gib, Real) or not 0 <= gib < math.inf:
            raise KappaLensError(f"The memory budget is {gib!r}; give a number of GiB, 0 or more.")
        self.total: int = int(float(gib) * GIB)
        self.room: int = self.total

    def admit(self, owner: object, size: int) -> bool:
        """Whether `size` bytes fit. If so, they stay taken for as long as `owner` lives."""
        if size > self.room:
            return False
        self.room -= size
        weakref.finalize(owner, self._release, size)
        return True

    def _release(self, size: int) -> None:
        self.room += size


def spare_memory() -> float:
    """Half of the free memory, in GiB: experiments return to the same prompts many times."""
    return psutil.virtual_memory().available / GIB / 2 / processes.count()
