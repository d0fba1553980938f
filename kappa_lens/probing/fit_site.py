"""Run a probe's fit on the right device, or take its result from the cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kappa_lens.maths.softmax import Examples
from kappa_lens.utils.devices import CPU, where_it_fits
from kappa_lens.utils.disk.shards import Shards
from kappa_lens.utils.fingerprint import fingerprint

_KEY = "whole"  # a fit is one row of its folder


@dataclass(frozen=True)
class FitSite:
    """Where probes are fitted on some activations.

    Attributes:
        device: The one that computed them. It is used if it is a GPU with room.
        cache: The model's folder in the cache, or None to keep nothing.
    """

    device: torch.device = CPU
    cache: Path | None = None

    def fit(
        self, solve: Callable[..., Any], train: Examples, validation: Examples, **settings: Any
    ) -> list[Tensor]:
        """Call one of the solvers in `maths/`, and list the tensors of its result, on the CPU.

        A result is cached under every number that went into it, so none can be stale.
        """

        def on(device: torch.device) -> list[Tensor]:
            result = solve(train.to(device), validation.to(device), **settings)
            return [tensor.cpu() for tensor in _tensors_in(result)]

        if self.cache is None:
            return where_it_fits(on, self.device)
        name = fingerprint("fit", solve.__name__, settings, train, validation)
        # The activations' own writes report any trouble with the disk.
        with Shards(self.cache / name, notes=[]) as shards:
            for _, values in shards.read({_KEY: 0}):
                return [values[str(number)][0] for number in range(len(values))]
            tensors = where_it_fits(on, self.device)
            shards.add([_KEY], {str(number): each[None] for number, each in enumerate(tensors)})
        return tensors


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple) or is_dataclass(value):
        for part in value if isinstance(value, tuple) else vars(value).values():
            yield from _tensors_in(part)
