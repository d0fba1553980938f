"""Measure how the labels' logits depend on the last token's residual, on average over prompts."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, cycle, islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompter import Prompter
from kappa_lens.data.prompts import Prompt, PromptFormat
from kappa_lens.data.questions import Question
from kappa_lens.data.splits import with_ids
from kappa_lens.engine.engine import Engine
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import warn
from kappa_lens.utils.text import one_line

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
    """Return the mean gradient of each label's logit by each `resid_post` at the last token.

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
    """Measure the Jacobian on prompts with those labels, by default the engine's, at `layers`.

    A label's logit is the mean over its spellings.
    """
    labels = labels or engine.prompter.format.symbols
    layers = layers or list(range(engine.model.n_layers))
    if engine.model.user_points:  # a user's hooks may rely on the usual prompts
        asker = engine.with_format()
        asked = _evenly_spaced(questions)
    else:
        asker = engine.with_format(symbols=labels, orders=1, reasoning=0)
        asked = list(_filled(_evenly_spaced(questions), questions, asker.prompter))
    prompts = asker.reasoned([asker.prompter.prompt(question, 0) for question in asked])
    tokens = [_spellings(engine, label, slot, prompts) for slot, label in enumerate(labels)]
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


def _spellings(engine: Engine, label: str, slot: int, prompts: Sequence[Prompt]) -> list[int]:
    """List the tokens that spell a label, or else its first token."""
    tokens = set(engine.locator.spellings(label))
    tokens |= {prompt.option_ids[slot] for prompt in prompts if slot < len(prompt.option_ids)}
    return sorted(tokens) or engine.prompter.tokenizer.encode(label, add_special_tokens=False)[:1]


def _evenly_spaced(questions: Sequence[Question]) -> Sequence[Question]:
    return questions[:: max(1, len(questions) // _PROMPTS)][:_PROMPTS]


def _filled(
    sample: Sequence[Question], questions: Sequence[Question], prompter: Prompter
) -> Iterator[Question]:
    """Fill up each question of `sample` with the options of the questions that follow it."""
    labels = prompter.format.symbols
    shown = min(max(_FEWEST_SHOWN, *(len(q.options) for q in questions)), len(labels))
    for question in sample:
        index = questions.index(question)
        following = cycle([*questions[index:], *questions[:index]])
        options = islice(chain.from_iterable(other.options for other in following), shown)
        filled = Question(question.text, list(options), id=question.id)
        yield filled if prompter.can_show(filled) else shortened(question, len(labels))


def shortened(question: Question, most: int) -> Question:
    """Return the question with only its first `most` options, and no answer."""
    return Question(question.text, question.options[:most], id=question.id)
