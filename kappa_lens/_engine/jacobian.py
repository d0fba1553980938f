"""How the labels' logits answer to the residual at the last token, on average over prompts."""

from collections.abc import Iterable, Sequence
from itertools import chain, cycle
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens._engine.engine import Engine
from kappa_lens._engine.model import Hook
from kappa_lens._errors import warn
from kappa_lens._prompter import Prompter
from kappa_lens._prompts import PromptFormat
from kappa_lens._questions.question import Question
from kappa_lens._questions.splits import with_ids
from kappa_lens._text import one_line

_PROMPTS = 8
# A label that the prompts do not show is written less well, so short questions are filled up.
_FEWEST_SHOWN = 5


def measure_jacobian(
    model: Any,
    questions: Iterable[Question],
    *,
    prompt_format: PromptFormat | None = None,
    fwd_hooks: Sequence[Hook] = (),
    cache: bool = True,
    progress: bool = True,
) -> Float[Tensor, "layer d_model label"]:
    """The mean gradient of each label's logit by each layer's `resid_post` at the last token.

    These are the directions that cause the model's answer, for `measure_geometry(jacobian=)`. The
    mean is over eight of the questions, which need no answers.
    """
    engine = Engine(model, prompt_format, fwd_hooks=fwd_hooks, cache=cache, progress=progress)
    jacobian = mean_jacobian(engine, with_ids(questions))
    warn(*dict.fromkeys(engine.notes))
    return jacobian


def mean_jacobian(
    engine: Engine,
    questions: Sequence[Question],
    labels: Sequence[str] = (),
    layers: Sequence[int] = (),
) -> Float[Tensor, "layer d_model label"]:
    """On prompts that use those labels: by default the engine's symbols, and at every layer.

    A label's logit is the mean over its spellings.
    """
    labels = labels or engine.prompter.format.symbols
    layers = layers or list(range(engine.model.n_layers))
    asker = engine.asking(symbols=labels, orders=1, reasoning=0)
    prompts = asker.prompter.prompts(_sample(questions, asker.prompter))
    tokens = [
        sorted(
            {
                *engine.locator.spellings(label),
                *(i for p in prompts for i in p.option_ids[n : n + 1]),
            }
            or engine.prompter.tokenizer.encode(label, add_special_tokens=False)[:1]
        )
        for n, label in enumerate(labels)
    ]
    try:
        jacobian = asker.gradients(prompts, tokens, layers).mean(0).mT
        if jacobian.isfinite().all() and jacobian.flatten(1).any(-1).all():
            return jacobian
        problem = "they are zero or not finite"
    except RuntimeError as error:  # from a hook that works in place, say
        problem = one_line(error)
    engine.notes.append(
        f"The model gave no gradients ({problem}), so its unembedding stands in for its Jacobian."
    )
    directions = [engine.model.lens.directions(torch.tensor(ids)).mean(-1) for ids in tokens]
    return torch.stack(directions, -1).expand(len(layers), -1, -1)


def _sample(questions: Sequence[Question], prompter: Prompter) -> list[Question]:
    """Evenly spaced questions, filled up with the options of those that follow them."""
    labels = prompter.format.symbols
    shown = min(max(_FEWEST_SHOWN, *(len(q.options) for q in questions)), len(labels))
    sample = []
    for index in range(0, len(questions), max(1, len(questions) // _PROMPTS))[:_PROMPTS]:
        question, neighbours = questions[index], cycle([*questions[index:], *questions[:index]])
        options = chain.from_iterable(neighbour.options for neighbour in neighbours)
        filled = Question(question.text, [next(options) for _ in range(shown)], id=question.id)
        if not prompter.can_show(filled):
            filled = Question(question.text, question.options[: len(labels)], id=question.id)
        sample.append(filled)
    return sample
