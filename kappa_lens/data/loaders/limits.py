"""Limits on a source's size, which keep a damaged or huge file from filling the memory."""

from kappa_lens.utils.errors import KappaLensError

MAX_OPTIONS = 26
MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
MAX_NESTING = 64


def check_limit(name: str, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise KappaLensError(f"{name} is over the limit of {limit:,} {unit}; use a part of it.")


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise KappaLensError(
            f"{name} is over the size limit of {MAX_BYTES >> 20} MiB, unpacked; use a part of it."
        )
