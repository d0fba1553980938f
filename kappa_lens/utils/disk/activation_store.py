"""Hold activations in memory if the budget allows, and otherwise on disk."""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.utils.disk.cache import cache_folder
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.memory import GIB, Budget

_VALUES_PER_CHUNK = 2**21


@dataclass(frozen=True, eq=False)
class ActivationStore:
    """A view of some rows and layers of a [prompt, layer, ...] tensor or scratch file."""

    source: "Tensor | _ScratchFile"
    rows: Int[Tensor, " prompt"]
    layers: Sequence[int]

    @classmethod
    def of(cls, source: "Tensor | _ScratchFile") -> "ActivationStore":
        """Return a view of all of `source`."""
        return cls(source, torch.arange(source.shape[0]), range(source.shape[1]))

    @classmethod
    def zeros(cls, shape: Sequence[int], budget: Budget) -> "ActivationStore":
        """Allocate a store of zeros, on disk if it does not fit the budget."""
        # The budget needs the tensor as its owner before any memory is allocated.
        tensor = torch.empty(0, dtype=torch.float32)
        if budget.admit(tensor, tensor.itemsize * math.prod(shape)):
            return cls.of(tensor.resize_(tuple(shape)).zero_())
        return cls.of(_ScratchFile(torch.Size(shape)))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.rows), len(self.layers), *self.source.shape[2:]])

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def chunks(self) -> Iterator[Float[Tensor, "prompt layer ..."]]:
        """Yield all layers, a few rows at a time."""
        values_per_row = max(self.shape[1:].numel(), 1)
        rows_per_chunk = max(_VALUES_PER_CHUNK // values_per_row, 1)
        for rows in self.rows.split(rows_per_chunk):
            yield replace(self, rows=rows).whole()

    def select(self, rows: Sequence[int]) -> "ActivationStore":
        """Return a view of these rows, without copying."""
        return replace(self, rows=self.rows[list(rows)])

    def only(self, places: Sequence[int]) -> "ActivationStore":
        """Return a view of these places along the layer axis, in order, without copying."""
        return replace(self, layers=[self.layers[place] for place in places])

    def layer(self, layer: int) -> Float[Tensor, "prompt ..."]:
        """Load one layer into memory."""
        return self.source[self.rows, self.layers[layer]]

    def whole(self) -> Float[Tensor, "prompt layer ..."]:
        """Load all layers into memory."""
        is_everything = self.shape == self.source.shape and (self.rows.diff() == 1).all()
        if is_everything and isinstance(self.source, Tensor):
            return self.source
        whole = torch.empty(self.shape, dtype=self.source.dtype)
        for layer in range(len(self.layers)):
            whole[:, layer] = self.layer(layer)
        return whole

    def __setitem__(self, rows: Sequence[int], values: Float[Tensor, "prompt layer ..."]) -> None:
        self.source[self.rows[list(rows)]] = values

    def __reduce__(self) -> tuple[Any, ...]:
        return ActivationStore.of, (self.whole(),)  # an open file cannot be pickled or copied


class _ScratchFile:
    """A float32 [prompt, layer, ...] array in a temporary file, stored layer by layer.

    Each read maps the file anew, because a lasting map would count all of it as resident memory.
    Writes avoid the map: through it, a full disk would crash the process.
    """

    dtype = torch.float32

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        self._size = self.dtype.itemsize * shape.numel()
        self._folder = cache_folder()  # the system's temporary folder is often in memory
        self._lock = threading.Lock()
        with self._access():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            # The raw file, since flushing the buffer on a full disk would fail again.
            weakref.finalize(self, self._file.raw.close)  # type: ignore[attr-defined]
            self._file.truncate(self._size)
            if hasattr(os, "posix_fallocate"):  # or the cache could take the space meanwhile
                os.posix_fallocate(self._file.fileno(), 0, self._size)

    def __getitem__(self, index: tuple[Int[Tensor, " prompt"], int]) -> Float[Tensor, "prompt ..."]:
        rows, layer = index
        n_prompts, n_layers, *rest = self.shape
        with self._access():
            stored = np.memmap(self._file, np.float32, "r", shape=(n_layers, n_prompts, *rest))
            return torch.from_numpy(stored[layer, rows.numpy()])

    def __setitem__(
        self, rows: Int[Tensor, " prompt"], values: Float[Tensor, "prompt layer ..."]
    ) -> None:
        n_prompts, n_layers = self.shape[:2]
        array = values.float().contiguous().numpy()
        with self._access():
            for layer in range(n_layers):
                for row, vector in zip(rows.tolist(), array[:, layer], strict=True):
                    self._file.seek((layer * n_prompts + row) * vector.nbytes)
                    self._file.write(vector.data)
            self._file.flush()

    @contextmanager
    def _access(self) -> Iterator[None]:
        """Lock the file, and turn a failure of the disk into advice."""
        try:
            with self._lock:
                yield
        except OSError as error:
            raise KappaLensError(
                f"{self._size / GIB:.1f} GiB of activations fit neither the "
                f"memory budget nor {self._folder} ({error.strerror}); raise the budget with "
                "--memory or memory=, or set KAPPA_LENS_CACHE to a larger disk. A study needs "
                "far less with --no-portable or portable=False."
            ) from error
