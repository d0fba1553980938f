"""Check that a fast path gives the results of a plain pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.model import Model
from kappa_lens.engine.replay.intervention import Intervention, Tail
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.devices import is_out_of_memory, uses_tf32
from kappa_lens.utils.errors import KappaLensError


@dataclass(frozen=True)
class Sample:
    """What one prompt gives on one path.

    Attributes:
        values: The activations at its last token, and its logits.
        effects: The changes in its logits under small edits.
    """

    values: Sequence[Tensor]
    effects: Sequence[Float[Tensor, " vocabulary"]]


def take_samples(batch: Batch, names: Sequence[str], span: int) -> list[Sample]:
    """Run the batch, and unless `span` is 0 replay it with that many tokens edited."""
    logits = batch.run(names).float().cpu()
    values = [batch.read_last(name).cpu() for name in names]
    values.append(_centered(logits))

    effects = []
    if span:
        # Also a late layer, since a block may borrow keys and values from one that a replay skips.
        depth = batch.model.n_layers
        for layer in sorted({(depth - 1) // 2, max(depth - 2, 0)}):
            nudge = Intervention(hook_name("resid_post", layer), span, _nudged)
            (nudged,) = batch.replay([[nudge]])
            effects.append(_centered(nudged.float().cpu() - logits))
    return [
        Sample([value[place] for value in values], [effect[place] for effect in effects])
        for place in range(len(logits))
    ]


def describe_mismatch(model: Model, fast: Sequence[Sample], plain: Sequence[Sample]) -> str | None:
    """Say what is wrong with the `fast` samples, or return None if they match the `plain` ones."""
    for_values, for_effects = _tolerances(model)
    for found, expected in zip(fast, plain, strict=False):
        values_match = _are_close(found.values, expected.values, for_values)
        if not (values_match and _are_close(found.effects, expected.effects, for_effects)):
            return "gives other results than a plain pass on this model"
    return None


def describe_failure(error: Exception) -> str:
    """Say how a fast path failed. An architecture may refuse one with any kind of error."""
    if isinstance(error, KappaLensError):
        raise error
    if is_out_of_memory(error):
        return "ran out of memory"
    return f"fails ({type(error).__name__}) on this model"


def _tolerances(model: Model) -> tuple[float, float]:
    """Return the relative errors that rounding may cause, in a value and in an effect.

    An effect is a difference of two rounded values, so it is the less precise.
    """
    if model.is_low_precision:
        return 0.08, 0.3
    if uses_tf32(model.device):  # which keeps three more bits than bfloat16
        return 0.02, 0.1
    return 1e-3, 1e-2


def _nudged(tail: Tail) -> Tail:
    return tail + 0.5 * tail.roll(1, -1)


def _centered(logits: Float[Tensor, "prompt vocabulary"]) -> Float[Tensor, "prompt vocabulary"]:
    """Subtract the mean, since a large common offset would hide any error."""
    return logits - logits.mean(1, keepdim=True)


def _are_close(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    pairs = zip(found, expected, strict=True)
    return all((fast - plain).norm() <= tolerance * plain.norm() for fast, plain in pairs)
