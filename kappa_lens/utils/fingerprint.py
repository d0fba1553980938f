"""Hash values by their content, with the same result in every process."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 2**14  # 32-bit words that share one checksum
_WORDS_AT_ONCE = 2**23


class OpaqueError(Exception):
    """Raised for a value without a digest: a user's code, or weights that are not in memory."""


def fingerprint(*values: Any) -> str:
    """Hash numbers, text, tensors, containers of them, and objects of this package's classes."""
    digest = xxhash.xxh3_128()
    _feed(digest, values)
    return digest.hexdigest()


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes, without a copy if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A tensor of one element counts as contiguous at any stride, but its bytes need a stride of 1.
    return flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy().data


def _checksums(tensor: Tensor) -> Tensor:
    """Reduce a tensor to a few numbers, so that a model's weights need not leave the GPU.

    Each sums a block's 32-bit words times random 64-bit keys. A change to the block goes unseen
    with a chance of at most 2⁻³².
    """
    keys = _keys(tensor.device)
    sums = []
    for part in tensor.detach().reshape(-1).view(torch.uint8).split(4 * _WORDS_AT_ONCE):
        blocks = pad(part, (0, -len(part) % (4 * _BLOCK))).view(torch.int32)
        sums.append((blocks.view(-1, _BLOCK) * keys).sum(-1))
    return torch.cat(sums)


@cache
def _keys(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, [_BLOCK], generator=generator).to(device)


def _feed(digest: xxhash.xxh3_128, value: Any) -> None:
    if value is None or isinstance(value, str | int | float | range):
        digest.update(f"{value!a};".encode())
    elif isinstance(value, Tensor) and not value.is_meta:
        digest.update(f"{value.dtype}{list(value.shape)};".encode())
        digest.update(raw_bytes(_checksums(value) if value.is_cuda else value))
    elif isinstance(value, Mapping):
        _feed(digest, sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        digest.update(f"[{len(value)};".encode())
        for item in value:
            _feed(digest, item)
    elif type(value).__module__.startswith("kappa_lens."):
        # `origin` only describes where an edit was fitted, and can be long.
        _feed(digest, (type(value).__name__, vars(value) | {"origin": None}))
    else:
        raise OpaqueError(type(value).__name__)
