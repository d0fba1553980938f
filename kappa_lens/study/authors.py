"""`protocol="paper:authors"`: the prompt, layers and positions that the paper's authors chose.

The facts are from `configs/` in github.com/holi-lab/KAPPA, at commit 5f690f2.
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
from kappa_lens.engine import Batch, Engine
from kappa_lens.study.config import ODD_LETTERS, Plan
from kappa_lens.utils.errors import KappaLensError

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


def following_authors(engine: Engine, plan: Plan) -> tuple[Engine, Plan]:
    """Both with the authors' choices, if the plan asks for them. What the user set is kept."""
    if not plan.follows_authors:
        return engine, plan
    if choice := _published(engine.model.description["model"], engine.model.n_layers, plan.name):
        changes, how = _changes(choice, plan), "that of the authors' configuration"
    else:
        changes, how = _most_balanced(engine, plan)
    engine = engine.with_format(**changes)
    shown = engine.prompter.format
    note = (
        f"The prompt has the symbols {', '.join(shown.symbols[:4])} and the prefix "
        f"{shown.answer_prefix!r}. Its format is {how}. {_DEPARTURES}"
    )
    # On Qwen the authors' marker for the reply's header is empty, so they edit one token.
    is_qwen = "qwen" in engine.model.description["model"].lower()
    placing: dict[str, Any] = {"span": 1 if is_qwen else engine.prompter.span_from_header}
    if choice:
        placing["published_layers"] = list(choice.layers)
    return engine, replace(plan, prompt_format=shown, placing=placing, notes=[*plan.notes, note])


def _published(model: str, depth: int, data: str) -> _Choice | None:
    for (pattern, its_depth), by_data in _CONFIGURATIONS.items():
        if depth == its_depth and re.search(pattern, model, re.IGNORECASE):
            return by_data.get(data)
    return None


def _changes(choice: _Choice, plan: Plan) -> dict[str, Any]:
    given, default = plan.prompt_format, PromptFormat()

    def unless_set(name: str, chosen: Any) -> Any:
        return chosen if getattr(given, name) == getattr(default, name) else getattr(given, name)

    symbols = unless_set("symbols", tuple(choice.symbols))
    prefix = unless_set("answer_prefix", choice.prefix)
    used = symbols[: max(len(question.options) for question in plan.questions)]
    task = _INSTRUCTIONS[choice.instruction].format(labels=", ".join(f"({s})" for s in used))
    replies = " or ".join(PromptFormat(answer_prefix=prefix)._reply(symbol) for symbol in used)
    instruction = unless_set("instruction", f"{task}\nReply with just: {replies}")
    return {"symbols": symbols, "answer_prefix": prefix, "instruction": instruction}


def _most_balanced(engine: Engine, plan: Plan) -> tuple[dict[str, Any], str]:
    """The format in which the model's picks on training questions spread most evenly."""
    train = [question for question in plan.questions if question.split == "train"]
    sample = sample_questions(train, _TRIED_QUESTIONS, plan.seed)
    asked = [with_answer_at(question, slot) for slot, question in enumerate(sample)]
    widest = max([*plan.questions, *plan.prompt_format.examples], key=lambda q: len(q.options))

    candidates: list[dict[str, Any]] = []
    for choice in product(_INSTRUCTIONS, (_SHORT, _LONG), (_LETTERS, _DIGITS, _ROMAN, ODD_LETTERS)):
        changes = _changes(_Choice(*choice), plan)
        is_usable = len(changes["symbols"]) >= len(widest.options) and all(
            map(engine.with_format(**changes).prompter.can_show, [widest, *asked])
        )
        if is_usable and changes not in candidates:
            candidates.append(changes)
    if not candidates:
        raise KappaLensError(
            "None of the authors' prompt formats fits this model's context and tokenizer; use "
            "protocol='paper', which has a shorter one."
        )
    balances = [_balance(engine.with_format(orders=1, **changes), asked) for changes in candidates]
    best = candidates[balances.index(max(balances))]
    return best, f"the best balanced of {len(candidates)}, on {len(asked)} questions"


def _balance(engine: Engine, questions: Sequence[Question]) -> float:
    """The entropy of how often the model picks each slot."""
    prompts = engine.prompts(questions)

    def picks(batch: Batch) -> dict[str, torch.Tensor]:
        return {"picks": batch.outcome.option_logits.argmax(-1)}

    about = "picks", [(prompt.tokens, prompt.option_ids) for prompt in prompts]
    picked = engine.cached(about, lambda: engine.read(prompts, [], picks, "Formats")["picks"])
    return torch.special.entr(picked.bincount().sort().values / len(picked)).sum().item()
