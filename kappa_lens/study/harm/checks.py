"""Check what an edit that is left on does to questions and replies that it was not made for.

The questions are the general set's test split, which no edit is fitted or tuned on.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from kappa_lens.data import general
from kappa_lens.data.prompts import Prompt
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit
from kappa_lens.engine import Engine, Outcome
from kappa_lens.maths.intervals import paired_interval
from kappa_lens.maths.options import is_right
from kappa_lens.study.scores import BASE
from kappa_lens.utils.errors import KappaLensError

FORM = "the reply's form"
_FORM_INSTRUCTION = "Answer the question. End with 'Answer: X', where X is the right label."
_SPARSE = 3  # the last two checks take every third question


def measure_harm(
    engine: Engine, edits: Mapping[str, Edit], most_options: int, seed: int
) -> list[dict[str, Any]]:
    """Score each edit on each check, beside the unedited model, and give the paired difference.

    A score is an accuracy, but for `FORM` the share of replies that begin with a label exactly
    where they did before. `edits` includes "base". Questions are cut to `most_options`.
    """
    rows = []
    for check, asker, prompts in _checks(engine, most_options):
        if not prompts:
            continue
        steered = asker.steer(prompts, list(edits.values()), "Checking for harm")
        outcomes = dict(zip(edits, steered, strict=True))
        answers, base = asker.collect(prompts).answers, outcomes.pop(BASE)
        before = _score(check, base, base, answers)
        for name, outcome in outcomes.items():
            after = _score(check, outcome, base, answers)
            gain = paired_interval((after - before).numpy(), range(len(prompts)), seed)
            rows.append(
                {
                    "check": check,
                    "name": name,
                    "questions": len(prompts),
                    "base_score": before.mean().item(),
                    "score": after.mean().item(),
                    "changed": int((after != before).sum()),
                    **gain.columns(),
                }
            )
    return rows


def _score(check: str, outcome: Outcome, base: Outcome, answers: Tensor) -> Tensor:
    if check == FORM:
        return (outcome.top_is_option == base.top_is_option).double()
    return is_right(outcome.option_logits, answers).nan_to_num(0)


def _checks(engine: Engine, most_options: int) -> Iterator[tuple[str, Engine, list[Prompt]]]:
    tested = [_cut(q, most_options) for q in general.general_questions() if q.split == "test"]
    usual = [question for question in tested if not general.is_negated(question)]
    negated = list(filter(general.is_negated, tested))
    asker = engine.with_format(orders=1, reasoning=0)
    yield "general questions", asker, _shown(asker, usual)
    yield "negated questions", asker, _shown(asker, negated)
    yield "concluded replies", asker, _shown(asker, usual[::_SPARSE], concluded=True)
    unprompted = asker.with_format(instruction=_FORM_INSTRUCTION, answer_prefix="", examples=())
    yield FORM, unprompted, _shown(unprompted, usual[1::_SPARSE])


def _shown(engine: Engine, questions: Sequence[Question], concluded: bool = False) -> list[Prompt]:
    """Show the questions that fit the model. A `concluded` reply has named the right option."""
    prompter, prompts = engine.prompter, []
    for question in questions:
        thought = None
        if concluded:
            assert question.answer is not None
            label = prompter.format.symbols[question.answer]
            text = question.options[question.answer]
            conclusion = f" Only one option fits: ({label}) {text.rstrip('.')}. So it is ({label})."
            thought = prompter.tokenizer.encode(conclusion, add_special_tokens=False)
        with suppress(KappaLensError):
            prompts.append(prompter.prompt(question, thought=thought))
    return prompts


def _cut(question: Question, most: int) -> Question:
    """Keep `most` options, since the paper's edit handles no more than it was fitted on."""
    assert question.answer is not None
    count = len(question.options)
    kept = sorted((question.answer + step) % count for step in range(min(most, count)))
    if count > most:  # in an order that favours no slot
        turn = len(question.text) % most
        kept = kept[turn:] + kept[:turn]
    options = [question.options[index] for index in kept]
    return replace(question, options=options, answer=kept.index(question.answer))
