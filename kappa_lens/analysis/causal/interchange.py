"""Swap only a probe's subspace between two rotations, to see whether the model uses it."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from kappa_lens.analysis.causal.pairs import RotationPairs
from kappa_lens.analysis.causal.sweep import CausalSweep
from kappa_lens.data.prompts import PromptFormat
from kappa_lens.data.questions import Question
from kappa_lens.engine import MODEL, Donors, Patcher, adding, mean_jacobian
from kappa_lens.maths.subspaces import orthonormal, readout_basis
from kappa_lens.probing.activations import hook_name
from kappa_lens.probing.probes import Probes, linear_knowledge
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.disk.shards import Values

Vectors = Float[Tensor, "prompt d_model"]


def interchange(
    model: Any,
    probes: Probes | Study,
    questions: Iterable[Question] | None = None,
    *,
    layers: Sequence[int] | None = None,
    split: str | None = "test",
    prompt_format: PromptFormat | None = None,
    fwd_hooks: Sequence[Hook] = (),
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Give the last token the next rotation's coordinates, one layer and subspace a row.

    The subspaces are the "knowledge" and "prediction" probes' and the "jacobian". `model` is how
    far the model's logits then move towards that rotation's answer, and `model_whole` how far they
    move when the whole prompt is rotated. `random` is the same for a swap in a random subspace of
    the same rank, scaled to the same norm, and `lead` is `model − random`. Each has a 95% interval.
    `edit_norm` is the swap's share of the residual's norm. The arguments are as in `ablate`.
    """
    sweep = CausalSweep.of(
        model,
        probes,
        questions,
        point="resid_post",
        layers=probes.layers if layers is None and isinstance(probes, Probes) else layers,
        split=split,
        prompt_format=prompt_format,
        fwd_hooks=fwd_hooks,
        progress=progress,
    )
    pairs = RotationPairs.of(sweep)
    sweep = pairs.sweep  # without the pinned questions
    knowledge, prediction = linear_knowledge(sweep.probes, "Interchange"), sweep.probes.prediction
    directions = {
        "knowledge": torch.stack([knowledge[layer].weight for layer in sweep.layers]),
        "prediction": torch.stack([prediction[layer].weight for layer in sweep.layers]),
        "jacobian": mean_jacobian(sweep.engine, sweep.questions, layers=sweep.layers),
    }

    @cache
    def basis(subspace: str, index: int, n_options: int) -> Float[Tensor, "d_model rank"]:
        return readout_basis(directions[subspace][index].cpu(), n_options)

    def measure(patcher: Patcher, donors: Donors) -> Values:
        batch = patcher.batch
        counts = batch.n_options.tolist()
        patches, norms = [], []
        for index, layer in enumerate(sweep.layers):
            before = batch.read_last(hook_name("resid_post", layer))[:, 0]
            difference = (donors.last_residuals(layer).to(before) - before).cpu()
            # A subspace for each prompt, so that the interval covers the luck of the draw.
            drawn = [
                _random_basis(difference.shape[1], count - 1, [seed, row, layer])
                for row, count in zip(batch.rows, counts, strict=True)
            ]
            at_random = normalize(_projected(difference, drawn), dim=-1)
            for subspace in directions:
                swap = _projected(difference, [basis(subspace, index, n) for n in counts])
                size = swap.norm(dim=-1, keepdim=True)
                patches += [adding(layer, swap), adding(layer, size * at_random)]
                norms.append(size / before.norm(dim=-1, keepdim=True).cpu())
        return {"effects": patcher.effects(patches)[..., MODEL], "norms": torch.cat(norms, dim=1)}

    found = pairs.run(measure, [1] * len(pairs.prompts), "Interchanging")
    swapped, random = rearrange(found["effects"], "prompt (key kind) -> kind prompt key", kind=2)
    keys = [{"layer": layer, "subspace": name} for layer in sweep.layers for name in directions]
    effects = {"model": swapped, "random": random, "lead": swapped - random}
    return sweep.table(pairs.prompts, keys, effects).assign(
        edit_norm=found["norms"].mean(0).tolist(),
        model_whole=found["whole"][:, MODEL].mean().item(),
    )


def _random_basis(width: int, rank: int, seeds: list[int]) -> Float[Tensor, "d_model rank"]:
    return orthonormal(torch.from_numpy(np.random.default_rng(seeds).normal(size=(width, rank))))


def _projected(vectors: Vectors, bases: Sequence[Float[Tensor, "d_model rank"]]) -> Vectors:
    pairs = zip(vectors.double(), bases, strict=True)
    return torch.stack([basis @ (basis.T @ vector) for vector, basis in pairs]).float()
