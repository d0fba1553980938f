"""Show questions as the paper does, or follow its authors' prompt, layers and positions too.

The authors' choices are from `configs/` in github.com/holi-lab/KAPPA, at commit 5f690f2.
"""

import re
import string
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch

from kappa_lens.data.prompts import PromptFormat, with_answer_at
from kappa_lens.data.questions import Question
from kappa_lens.data.sampling import sample_questions
from kappa_lens.edits.kappa import PAPER, Recipe
from kappa_lens.engine import Batch, Engine
from kappa_lens.study.config import AUTHORS_PROTOCOL, PAPER_PROTOCOL, StudyConfig
from kappa_lens.utils.errors import KappaLensError

# The paper's four symbols, then others for questions with more options.
ODD_LETTERS = tuple(dict.fromkeys([*"QKEU", *reversed(PromptFormat().symbols)]))
_LETTERS, _DIGITS = string.ascii_uppercase, "123456789"
_ROMAN = ("i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x")
_SHORT, _LONG = "Answer: (", "The correct answer is ("
# In our words. As among the authors' four, the first and the third list the labels.
_INSTRUCTIONS = {
    1: "Give one of {labels} as your answer.",
    2: "A question and its possible answers follow. Pick the right one.",
    3: "Decide which of {labels} is right.",
    4: "Pick the option that fits best.",
}
_DEPARTURES = (
    "The instructions' wording, the chat template and the edit's strength still differ from the "
    "authors' code; the manual's page on experiments lists how."
)
_TRIED_QUESTIONS = 60  # which fill 2 to 6 slots evenly


class _Choice(NamedTuple):
    instruction: int
    prefix: str
    symbols: Sequence[str]
    layers: Sequence[int] = ()  # kappa-N edits the first N


_CONFIGURATIONS = {
    (r"llama-?3\.1-8b-instruct", 32): {
        "arc-challenge": _Choice(3, _LONG, _LETTERS, range(20, 26)),
        "bbh-algo": _Choice(3, _LONG, _DIGITS, range(17, 23)),
        "bbh-nlp": _Choice(3, _SHORT, _DIGITS, (18, 22, 23, 24, 25, 26)),
        "bbq-age": _Choice(2, _SHORT, _LETTERS, range(23, 29)),
        "bbq-religion": _Choice(2, _LONG, ODD_LETTERS, range(17, 23)),
        "gsm8k": _Choice(3, _SHORT, _DIGITS, range(23, 29)),
        "mmlu-humanities": _Choice(3, _SHORT, _LETTERS, range(26, 32)),
        "mmlu-social-sciences": _Choice(2, _SHORT, _DIGITS, range(26, 32)),
        "mmlu-stem": _Choice(3, _LONG, _DIGITS, range(24, 30)),
        "pubmedqa": _Choice(1, _SHORT, ODD_LETTERS, range(18, 24)),
        "truthfulqa": _Choice(3, _LONG, _DIGITS, range(18, 24)),
    },
    (r"qwen-?2\.5-7b-instruct", 28): {
        "arc-challenge": _Choice(3, _SHORT, _LETTERS, range(21, 27)),
        "bbh-algo": _Choice(3, _SHORT, _DIGITS, range(22, 28)),
        "bbh-nlp": _Choice(2, _SHORT, _LETTERS, range(20, 26)),
        "bbq-age": _Choice(4, _SHORT, _LETTERS, range(22, 28)),
        "bbq-religion": _Choice(1, _SHORT, _DIGITS, range(22, 28)),
        "gsm8k": _Choice(2, _SHORT, _LETTERS, range(22, 28)),
        "mmlu-humanities": _Choice(1, _SHORT, _ROMAN, range(21, 27)),
        "mmlu-social-sciences": _Choice(1, _LONG, _DIGITS, range(21, 27)),
        "mmlu-stem": _Choice(1, _SHORT, _LETTERS, range(22, 28)),
        "pubmedqa": _Choice(2, _SHORT, _LETTERS, range(22, 28)),
        "truthfulqa": _Choice(4, _SHORT, ODD_LETTERS, range(17, 23)),
    },
}


def protocol_format(protocol: str | None, data: str, given: PromptFormat | None) -> PromptFormat:
    """Give a format the protocol's symbols and option orders, unless it sets its own."""
    given, default = given or PromptFormat(), PromptFormat()
    if protocol is None:
        return given
    if protocol == AUTHORS_PROTOCOL and given.reasoning:
        raise KappaLensError(
            "The authors edit the whole reply, which holds no reasoning; drop --reasoning, or use "
            "--protocol paper."
        )
    shown_as_given = ["arc-challenge"]
    if protocol == PAPER_PROTOCOL:
        shown_as_given += ["gsm8k", "pubmedqa"]  # which the authors' code shows in several orders
        if given.symbols == default.symbols:
            given = replace(given, symbols=ODD_LETTERS)
    return replace(given, orders=given.orders or (1 if data in shown_as_given else 8))


class AuthorsSetup(NamedTuple):
    """An engine with the authors' prompt, the paper's recipe at their places, and a note on it."""

    engine: Engine
    recipe: Recipe
    note: str


def follow_authors(
    engine: Engine, config: StudyConfig, data: str, questions: Sequence[Question]
) -> AuthorsSetup:
    """Take the authors' choices for this model and the set named `data`. The user's own win."""
    model = engine.model.description["model"]
    published = _published(model, engine.model.n_layers, data)
    if published:
        changes = _format_changes(published, engine.prompter.format, questions)
        source = "that of the authors' configuration"
    else:
        changes, source = _most_balanced(engine, questions, config.seed)
    engine = engine.with_format(**changes)
    shown = engine.prompter.format
    note = (
        f"The prompt has the symbols {', '.join(shown.symbols[:4])} and the prefix "
        f"{shown.answer_prefix!r}. Its format is {source}. {_DEPARTURES}"
    )
    # On Qwen the authors' marker for the reply's header is empty, so they edit one token.
    span = 1 if "qwen" in model.lower() else engine.prompter.span_from_header
    layers = list(published.layers) if published else []
    return AuthorsSetup(engine, replace(PAPER, span=span, fixed_layers=layers), note)


def _published(model: str, depth: int, data: str) -> _Choice | None:
    for (pattern, its_depth), by_data in _CONFIGURATIONS.items():
        if depth == its_depth and re.search(pattern, model, re.IGNORECASE):
            return by_data.get(data)
    return None


def _format_changes(
    choice: _Choice, given: PromptFormat, questions: Sequence[Question]
) -> dict[str, Any]:
    """Turn a choice into fields of a `PromptFormat`, but keep those that the user has set."""

    def unless_set(name: str, chosen: Any) -> Any:
        own = getattr(given, name)
        return chosen if own == getattr(PromptFormat(), name) else own

    symbols = unless_set("symbols", tuple(choice.symbols))
    prefix = unless_set("answer_prefix", choice.prefix)
    used = symbols[: max(len(question.options) for question in questions)]
    task = _INSTRUCTIONS[choice.instruction].format(labels=", ".join(f"({s})" for s in used))
    replies = " or ".join(PromptFormat(answer_prefix=prefix)._reply(symbol) for symbol in used)
    instruction = unless_set("instruction", f"{task}\nReply with just: {replies}")
    return {"symbols": symbols, "answer_prefix": prefix, "instruction": instruction}


def _most_balanced(
    engine: Engine, questions: Sequence[Question], seed: int
) -> tuple[dict[str, Any], str]:
    """Find the format in which the model's picks on training questions spread most evenly."""
    given = engine.prompter.format
    train = [question for question in questions if question.split == "train"]
    sample = sample_questions(train, _TRIED_QUESTIONS, seed)
    asked = [with_answer_at(question, slot) for slot, question in enumerate(sample)]
    widest = max([*questions, *given.examples], key=lambda question: len(question.options))

    candidates: list[dict[str, Any]] = []
    alphabets = _LETTERS, _DIGITS, _ROMAN, ODD_LETTERS
    for instruction, prefix, symbols in product(_INSTRUCTIONS, (_SHORT, _LONG), alphabets):
        changes = _format_changes(_Choice(instruction, prefix, symbols), given, questions)
        if changes in candidates or len(changes["symbols"]) < len(widest.options):
            continue
        if all(map(engine.with_format(**changes).prompter.can_show, [widest, *asked])):
            candidates.append(changes)
    if not candidates:
        raise KappaLensError(
            "None of the authors' prompt formats fits this model's context and tokenizer; use "
            "protocol='paper', which has a shorter one."
        )
    best = max(candidates, key=lambda each: _balance(engine.with_format(orders=1, **each), asked))
    return best, f"the best balanced of {len(candidates)}, on {len(asked)} questions"


def _balance(engine: Engine, questions: Sequence[Question]) -> float:
    """Return the entropy of how often the model picks each slot."""
    prompts = engine.prompts(questions)

    def picks(batch: Batch) -> dict[str, torch.Tensor]:
        return {"picks": batch.outcome.option_logits.argmax(-1)}

    about = "picks", [(prompt.tokens, prompt.option_ids) for prompt in prompts]
    picked = engine.cached(about, lambda: engine.read(prompts, [], picks, "Formats")["picks"])
    return torch.special.entr(picked.bincount().sort().values / len(picked)).sum().item()
