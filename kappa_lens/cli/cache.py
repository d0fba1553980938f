"""Define the command `kappa-lens cache`."""

from typing import Literal

from kappa_lens.utils.disk.cache import cache_folder, entries, short_name
from kappa_lens.utils.errors import KappaLensError


def cache(action: Literal["show", "clear"] = "show", /, *, model: str | None = None) -> None:
    """Show or clear the cached activations and downloaded benchmarks.

    Args:
        action: Clearing loses nothing but time.
        model: Only this model's activations.
    """
    chosen = entries()
    if model is not None:
        chosen = [entry for entry in chosen if entry.name == short_name(model)]
    if model and not chosen:
        raise KappaLensError(f"Nothing is cached for {model!r}; `kappa-lens cache` lists what is.")
    print(f"Cache: {cache_folder()}")
    sizes = [entry.size() / 2**20 for entry in chosen]
    for entry, size in zip(chosen, sizes, strict=True):
        if action == "clear":
            entry.remove()
        print(f"{size:10,.1f} MiB  {entry.name}  {entry.dtype}".rstrip())
    print(f"{sum(sizes):10,.1f} MiB  {'cleared' if action == 'clear' else 'in all'}")
