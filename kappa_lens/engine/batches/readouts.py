"""Read values from a batch's pass, and make the table of activations that they go into."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from kappa_lens.data.prompter import Prompter
from kappa_lens.data.prompts import Prompt, format_record
from kappa_lens.data.splits import clusters
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.batches.unpacked import PlainBatch
from kappa_lens.engine.model import Model
from kappa_lens.maths.options import padded_ids
from kappa_lens.probing.activations import STREAM_POINTS, Activations, hook_name
from kappa_lens.utils.devices import downloaded
from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.disk.shards import Values
from kappa_lens.utils.errors import KappaLensError

Position = int | Callable[[Prompt], int]
_LOGITS_AT_ONCE = 2**24


def token_at(position: Position, prompt: Prompt) -> int:
    """Turn the user's `position` into the index of one of the prompt's tokens."""
    length = len(prompt.tokens)
    index: Any = position(prompt) if callable(position) else position
    if hasattr(index, "tolist"):
        index = index.tolist()
    if not isinstance(index, int | float) or index % 1:
        raise KappaLensError(
            f"The position is {index!r}; give one token's index, such as -1, or a function from a "
            "prompt to one. For several positions, collect once for each."
        )
    if not -length <= index < length:
        raise KappaLensError(
            f"Position {index} is outside the {length} tokens of question {prompt.question.id}."
        )
    return int(index % length)


def read_activations(
    batch: Batch, hook_point: str, layers: Sequence[int], positions: Sequence[int], is_whole: bool
) -> Values:
    """Read those layers' activations at the row's position, and the model's answer.

    A pass that stops early, and so is not whole, gives the activations alone.
    """
    at = torch.tensor([[positions[row]] for row in batch.rows])
    residuals = torch.cat(downloaded([batch.read(hook_name(hook_point, n), at) for n in layers]), 1)
    values = {"residuals": require_finite(residuals, batch.model)}
    if is_whole:
        values["option_logits"] = batch.outcome.option_logits
        values["option_mass"] = require_finite(batch.outcome.option_mass, batch.model)
        if hook_point.startswith(STREAM_POINTS):
            values["lens_logits"] = batch.model.lens.option_logits(residuals, batch.option_ids)
    return values


def read_options(batch: Batch, layers: Sequence[int]) -> Values:
    """Read those layers' residuals at each option's last token."""
    residuals = torch.stack(downloaded([batch.option_tokens(n)[:, :, 0] for n in layers]), 1)
    return {"residuals": require_finite(residuals, batch.model)}


def read_option_tokens(batch: Batch, layers: Sequence[int]) -> Values:
    """Read `Batch.option_tokens` at those layers, and the model's own answer."""
    residuals = torch.stack(downloaded(list(map(batch.option_tokens, layers))), 1)
    residuals = require_finite(residuals, batch.model)
    return {"residuals": residuals, "option_logits": batch.outcome.option_logits}


def read_after_answer(batch: Batch, layers: Sequence[int]) -> Values:
    """Append each label in turn, and read the right one's residuals less the others' mean."""
    if batch.model.user_points:  # a hook on the last token must now act on the label alone
        rows = range(len(batch.prompts))
        batch = PlainBatch(batch.model, batch.prompts, rows, batch.option_ids.shape[1])
    answered = batch.extend(batch.option_ids.clamp(min=0), layers)
    contrasts = []
    for prompt, residuals, count in zip(batch.prompts, answered, batch.n_options, strict=True):
        right = residuals[prompt.answer]
        contrasts.append(right - (residuals[:count].sum(0) - right) / (count - 1))
    return {"residuals": require_finite(torch.stack(contrasts), batch.model)}


def read_likelihoods(batch: Batch) -> Values:
    """Sum the log-probabilities of each prompt's continuation.

    Its `option_ids` are the tokens that follow each of its last positions.
    """
    model, counts = batch.model, batch.n_options.tolist()
    name = hook_name("resid_post", model.n_layers - 1)
    by_prompt = [
        batch.read_row(name, place, range(length - counts[place], length))
        for place, length in enumerate(batch.lengths.tolist())
    ]
    residuals = torch.cat(by_prompt)
    targets = batch.option_ids[batch.option_ids >= 0]
    terms = []
    step = max(1, _LOGITS_AT_ONCE // len(model.lens.bias))
    for some, wanted in zip(residuals.split(step), targets.split(step), strict=True):
        logits = model.lens.logits(some)
        terms.append(-cross_entropy(logits, wanted.to(logits.device), reduction="none").cpu())
    totals = torch.stack([part.sum() for part in torch.cat(terms).split(counts)])
    return {"likelihoods": require_finite(totals, model)}


def require_finite(values: Tensor, model: Model) -> Tensor:
    if not values.isfinite().all():
        raise KappaLensError(
            f"The model gave NaN or infinite values in {model.description['dtype']}; use "
            "float32 or bfloat16 in place of float16, and check any hooks of your own."
        )
    return values


def blank_activations(
    model: Model, prompter: Prompter, prompts: Sequence[Prompt], hook_point: str, position: Position
) -> Activations:
    """Make activations with all that is known of the prompts before the model has run."""
    n_options = torch.tensor([len(prompt.option_ids) for prompt in prompts])
    option_ids = padded_ids([prompt.option_ids for prompt in prompts], int(n_options.max()))
    widest = option_ids[n_options.argmax()]
    in_stream = hook_point.startswith(STREAM_POINTS)
    origin = model.description | {
        "prompt_format": format_record(prompter.format),
        "prepend_bos": prompter.prepend_bos,
        "scaffold": prompter.scaffold(),
        "position": None if callable(position) else position,
    }
    return Activations(
        _stack=ActivationStore.of(torch.empty(len(prompts), 0)),
        option_logits=torch.zeros(option_ids.shape),
        answers=torch.tensor([-1 if p.answer is None else p.answer for p in prompts]),
        n_options=n_options,
        n_answers=n_options,
        splits=[str(prompt.question.split) for prompt in prompts],
        clusters=clusters([prompt.question for prompt in prompts]),
        hook_point=hook_point,
        prompts=prompts,
        option_ids=option_ids,
        option_directions=model.lens.directions(widest) if in_stream else None,
        warnings=tuple(prompter.notes(prompts)),
        origin=origin,
    )
