"""Decide how much goes through a model at once, and how much may stay on its GPU."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kappa_lens.engine.model import Model
from kappa_lens.utils.memory import GIB, Budget

_LOGITS_A_REPLAY = {"cpu": 2**25, "cuda": 2**28}
_ON_CUDA: WeakKeyDictionary[Any, "Sizes"] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sizes:
    """The tokens in each kind of call, and on a GPU the budget for batches that are kept."""

    first_pass: int
    replay: int
    generation: int
    kept: Budget | None = None


def sizes_for(model: Model) -> Sizes:
    """Choose the sizes for the model's device.

    Small batches stay in a CPU's cache, while a GPU needs large ones to be busy.
    """
    if model.device.type != "cuda":
        # In half precision a replay waits for the weights, not the products, so fewer are better.
        is_small = model.device.type == "cpu" and not model.is_low_precision
        first_pass = 640 if is_small else 2048
        return Sizes(first_pass, replay=_replay(model, 512, "cpu"), generation=4096)
    # Once a model, so that all its studies and experiments share one budget.
    if model.raw not in _ON_CUDA:
        free = min(map(_free_bytes, model.gpus))
        width, n_layers = model.description["d_model"], model.n_layers
        # Every layer's residuals, keys and values, and the work of one block in float32.
        bytes_a_token = width * (2 * n_layers * model.dtype.itemsize + 64)
        # A power of two, so that a little more or less free memory leaves the batches as they are.
        fitting = min(max(free // 4 // bytes_a_token, 1024), 16384)
        tokens = 2 ** (fitting.bit_length() - 1)
        _ON_CUDA[model.raw] = Sizes(
            first_pass=tokens,
            replay=_replay(model, tokens // 2, "cuda"),
            generation=2 * tokens,
            kept=Budget(free / 2 / GIB),
        )
    return _ON_CUDA[model.raw]


def _replay(model: Model, tokens: int, kind: str) -> int:
    """Limit a replay's tokens so that their logits fit, since each may be unembedded."""
    return min(tokens, _LOGITS_A_REPLAY[kind] // model.raw.cfg.d_vocab)


def _free_bytes(device: torch.device) -> int:
    """Count a GPU's free memory, including what PyTorch holds for reuse."""
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare
