"""One vector for each prompt and layer: in memory if the budget allows, or else on disk."""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.utils.cache import cache_folder
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.memory import Budget

_VALUES_A_CHUNK = 2**21


@dataclass(frozen=True, eq=False)
class ActivationStore:
    """Some rows and layers of a [prompt, layer, ...] source. Selecting copies nothing."""

    source: "Tensor | _Scratch"
    rows: Int[Tensor, " prompt"]
    layers: range

    @classmethod
    def of(cls, source: "Tensor | _Scratch") -> "ActivationStore":
        return cls(source, torch.arange(source.shape[0]), range(source.shape[1]))

    @classmethod
    def zeros(cls, shape: Sequence[int], budget: Budget) -> "ActivationStore":
        unfilled = torch.empty(0)
        if budget.admit(unfilled, 4 * math.prod(shape)):
            return cls.of(unfilled.resize_(tuple(shape)).zero_())
        return cls.of(_Scratch(torch.Size(shape)))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.rows), len(self.layers), *self.source.shape[2:]])

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def chunks(self) -> Iterator[Float[Tensor, "prompt layer ..."]]:
        """The whole, a few rows at a time."""
        step = max(1, _VALUES_A_CHUNK // max(self.shape[1:].numel(), 1))
        return (replace(self, rows=rows).whole() for rows in self.rows.split(step))

    def select(self, rows: Sequence[int]) -> "ActivationStore":
        return replace(self, rows=self.rows[list(rows)])

    def only(self, layers: slice) -> "ActivationStore":
        return replace(self, layers=self.layers[layers])

    def layer(self, layer: int) -> Float[Tensor, "prompt ..."]:
        return self.source[self.rows, self.layers[layer]]

    def whole(self) -> Float[Tensor, "prompt layer ..."]:
        unselected = self.shape == self.source.shape and (self.rows.diff() == 1).all()
        if unselected and isinstance(self.source, Tensor):
            return self.source
        whole = torch.empty(self.shape, dtype=self.source.dtype)
        for layer in range(len(self.layers)):
            whole[:, layer] = self.layer(layer)
        return whole

    def __setitem__(self, rows: Sequence[int], values: Float[Tensor, "prompt layer ..."]) -> None:
        self.source[self.rows[list(rows)]] = values

    def __reduce__(self) -> tuple[Any, ...]:
        return ActivationStore.of, (self.whole(),)  # an open file cannot be pickled or copied


class _Scratch:
    """A nameless file, a layer after another, which vanishes with this object or its process.

    It is not memory-mapped: a full disk would then be a crash instead of an error.
    """

    dtype = torch.float32

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        self._row_bytes = 4 * math.prod(shape[2:])
        self._folder = cache_folder()  # the system's temporary folder is often in memory
        self._lock = threading.Lock()
        with self._access():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)  # type: ignore[attr-defined]
            self._file.truncate(size := 4 * math.prod(shape))
            if hasattr(os, "posix_fallocate"):  # or the cache could take the space meanwhile
                os.posix_fallocate(self._file.fileno(), 0, size)

    def __getitem__(self, index: tuple[Int[Tensor, " prompt"], int]) -> Float[Tensor, "prompt ..."]:
        rows, layer = index
        values = torch.empty(len(rows), *self.shape[2:], dtype=self.dtype)
        with self._access():
            for part in self._runs(values, rows, layer):
                self._file.readinto(part)  # type: ignore[attr-defined]
        return values

    def __setitem__(self, rows: Int[Tensor, " prompt"], values: Tensor) -> None:
        with self._access():
            for layer in range(self.shape[1]):
                for part in self._runs(values[:, layer].float().contiguous(), rows, layer):
                    self._file.write(part)
            self._file.flush()

    def _runs(self, values: Tensor, rows: Int[Tensor, " prompt"], layer: int) -> Iterator[Any]:
        """The memory of each run of consecutive rows, with the file moved to its place."""
        starts = [0, *((rows.diff() != 1).nonzero()[:, 0] + 1).tolist()]
        array, places = values.numpy(), rows.tolist()
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
            self._file.seek((layer * self.shape[0] + places[start]) * self._row_bytes)
            yield array[start:end]

    @contextmanager
    def _access(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            raise KappaLensError(
                f"{4 * math.prod(self.shape) / 2**30:.1f} GiB of activations fit neither the "
                f"memory budget nor {self._folder} ({error.strerror}); raise the budget with "
                "--memory or memory=, or set KAPPA_LENS_CACHE to a larger disk. A study needs "
                "far less with --no-portable or portable=False."
            ) from error
