"""Collect a model's activations on questions, which is a study's first stage."""

from collections.abc import Iterable, Sequence
from typing import Any

from kappa_lens.data.prompts import PromptFormat
from kappa_lens.data.questions import Question
from kappa_lens.data.splits import assign_splits, without_leaks
from kappa_lens.engine.batches.readouts import Position
from kappa_lens.engine.engine import Engine
from kappa_lens.probing.activations import Activations
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import warn
from kappa_lens.utils.memory import DEFAULT_MEMORY


def collect(
    model: Any,
    questions: Iterable[Question],
    *,
    prompt_format: PromptFormat | None = None,
    hook_point: str = "resid_post",
    layers: Sequence[int] | None = None,
    position: Position = -1,
    options: bool = False,
    fwd_hooks: Sequence[Hook] = (),
    seed: int = 0,
    fast: bool = True,
    cache: bool = True,
    memory: float = DEFAULT_MEMORY,
    progress: bool = True,
) -> Activations:
    """Show every question in every rotation, and record `hook_point` at each layer.

    Args:
        model: A `HookedTransformer` or `TransformerBridge`.
        questions: Their own splits are kept, and missing ones are made.
        prompt_format: How a question is shown.
        hook_point: "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", or "z" for heads.
        layers: Keep only these, which takes less memory. They keep their numbers in the model.
        position: The token that is read: an index, or a function from a prompt to an index into
            its `.tokens`.
        options: Also read each option's last token, for the option probe. That takes as much
            room again for every option.
        fwd_hooks: Your hooks, which apply as do those already on the model. They see one prompt a
            row, listed in `hook.ctx["prompts"]`.
        seed: Seeds the splits.
        fast: False takes the plain path, without packing or the cache.
        cache: Reuse and store what the model computes.
        memory: GiB for activations, beyond which they go to disk.
        progress: Show progress bars.
    """
    engine = Engine(
        model,
        prompt_format,
        fwd_hooks=fwd_hooks,
        hook_point=hook_point,
        layers=layers,
        position=position,
        options=options,
        fast=fast,
        cache=cache,
        memory=memory,
        progress=progress,
    )
    kept, leaks = without_leaks(assign_splits(questions, seed))
    activations = engine.collect(engine.prompts(kept))
    warn(*leaks, *activations.warnings)
    return activations
