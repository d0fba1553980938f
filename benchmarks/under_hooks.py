"""The speed table's rows on work under a user's own hooks."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from causes import by_hand
from measuring import Row, ratio, timed
from torch import Tensor

import kappa_lens as kl

_PAPERS_STUDY: dict[str, Any] = {
    **{"baselines": (), "controls": False, "portable": False, "cache": False, "progress": False},
    **{"alphas": [1, 2, 5, 10, 20, 30], "betas": [0, 2, 4, 6]},
}
_EXPANSION, _ACTIVE = 16, 64  # the autoencoder's latents a dimension, and those that are kept


def hooks_for(model: Any) -> dict[str, list[Any]]:
    """Make some usual interventions. All lie among the edited layers, where they cost the most."""
    layer, width = 3 * model.cfg.n_layers // 4, model.cfg.d_model
    generator = torch.Generator().manual_seed(0)
    vector = torch.randn(width, generator=generator).to(model.W_E)
    encoder = torch.randn(width, _EXPANSION * width, generator=generator).to(vector) / width**0.5

    def ablate(z: Tensor, hook: Any) -> None:
        z[:, -1, 0] = 0

    def add_at_last(residual: Tensor, hook: Any) -> None:
        residual[:, -1] += vector

    def autoencode(residual: Tensor, hook: Any) -> Tensor:
        """Its weights are random, so only a little of its output is mixed in."""
        latents = residual @ encoder
        least = latents.topk(_ACTIVE).values[..., -1:]
        return residual + 0.01 * (latents - least).relu() @ encoder.T

    stream = f"blocks.{layer}.hook_resid_post"
    return {
        "scales an MLP": [(f"blocks.{layer}.hook_mlp_out", lambda output, hook: 0.5 * output)],
        "ablates a head at the last token": [(f"blocks.{layer}.attn.hook_z", ablate)],
        "adds a vector at the last token": [(stream, add_at_last)],
        "is a sparse autoencoder": [(stream, autoencode)],
    }


def studies(model: Any, questions: Sequence[kl.Question]) -> Iterator[Row]:
    first_layers = [2 * model.cfg.n_layers // 3]
    run = partial(kl.run_study, model, questions, first_layers=first_layers, **_PAPERS_STUDY)
    _, unhooked = timed(run)
    for name, hooks in hooks_for(model).items():
        study, seconds = timed(partial(run, fwd_hooks=hooks))
        fell_back = any("whole pass" in warning for warning in study.warnings)
        notes = f"{len(questions)} questions in {seconds:.0f} s" + "; it fell back" * fell_back
        work = f"The paper's study's time, under a hook that {name}"
        yield work, "The same without it", ratio(seconds, unhooked), notes


def ablation(model: Any, questions: Sequence[kl.Question]) -> Iterator[Row]:
    hooks = hooks_for(model)["scales an MLP"]
    activations = kl.collect(model, questions, cache=False, progress=False)
    probes, prompts = kl.fit_probes(activations, progress=False), activations.split("test").prompts
    ablate = partial(kl.ablate, model, probes, questions, how="zero", progress=False)
    effects, seconds = timed(partial(ablate, fwd_hooks=hooks))

    largest = effects.loc[effects["model"].abs().idxmax()]
    before, first = timed(partial(by_hand, model, prompts, 0, None, hooks))
    after, second = timed(partial(by_hand, model, prompts, largest.layer, largest["head"], hooks))
    loop = len(effects) * min(first, second)
    notes = f"{len(prompts)} prompts in {seconds:.0f} s; "
    notes += f"the largest effect agrees to {abs(largest['model'] - (after - before)):.0e}"
    yield "`ablate` of every head, under a hook", "A loop of passes", ratio(loop, seconds), notes
