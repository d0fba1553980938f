"""Tell one set of weights from another that goes by the same name."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from kappa_lens.utils.fingerprint import fingerprint

_SAMPLE = 1024


def sampled_weights(embeddings: Tensor, blocks: Any, layout: str) -> dict[str, Any]:
    """Return short digests, by shape, of the embeddings and of three of the blocks.

    Values are rounded to bfloat16, so that float32 agrees with it. Only samples with the same
    `layout` can be compared, since TransformerLens's processing changes most matrices.
    """
    chosen = dict.fromkeys(blocks[index] for index in (0, len(blocks) // 2, -1))
    named = [("embeddings", embeddings)]
    for block in chosen:
        named += block.named_parameters()
    digests = defaultdict(set)
    for name, weight in named:
        if weight.ndim > 1 and weight.is_floating_point() and not weight.is_meta:
            kind = "adapter" if "lora_" in name else "×".join(map(str, weight.shape))
            places = torch.arange(_SAMPLE) * (weight.numel() - 1) // (_SAMPLE - 1)
            sample = weight.detach()[torch.unravel_index(places, weight.shape)]
            bits = sample.bfloat16().view(torch.int16).long()
            digests[kind].add(fingerprint(int(bits.cumsum(0).sum()))[:8])  # summed where they lie
    if embeddings.dtype == torch.float16:  # which rounds otherwise than bfloat16
        layout += " in float16"
    return {"layout": layout, "digests": [[kind, sorted(some)] for kind, some in digests.items()]}


def weights_stamp(modules: Sequence[Module]) -> list[int]:
    """Return checksums that change with any weight, even in place.

    This reads each weight once, and so costs about as much as one token's pass.
    """
    weights = {id(w): w for module in modules for w in module.parameters(recurse=False)}
    kinds = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    bits = [w.detach().view(kinds[w.element_size()]) for w in weights.values() if not w.is_meta]
    return [int(values.sum(dtype=values.dtype)) for values in bits]
