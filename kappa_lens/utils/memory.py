"""Limit the memory that grows with the number of questions."""

import math
import weakref
from numbers import Real

import psutil

from kappa_lens.utils import processes
from kappa_lens.utils.errors import KappaLensError

GIB = 2**30
DEFAULT_MEMORY = 1.0


class Budget:
    """An allowance of memory: `total` bytes, of which `room` are still free."""

    def __init__(self, gib: float = DEFAULT_MEMORY) -> None:
        if not isinstance(gib, Real) or not 0 <= gib < math.inf:
            raise KappaLensError(f"The memory budget is {gib!r}; give a number of GiB, 0 or more.")
        self.total: int = int(float(gib) * GIB)
        self.room: int = self.total

    def admit(self, owner: object, size: int) -> bool:
        """Reserve `size` bytes for as long as `owner` lives, and say whether they fitted."""
        if size > self.room:
            return False
        self.room -= size
        weakref.finalize(owner, self._release, size)
        return True

    def _release(self, size: int) -> None:
        self.room += size


def spare_memory() -> float:
    """Return this process's share of half of the free memory, in GiB."""
    return psutil.virtual_memory().available / GIB / 2 / processes.count()
