"""Generate and judge free answers, without and with an edit on every generated token."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from kappa_lens.analysis.judge import reference_match
from kappa_lens.data.origin import require_same_stream, select_split
from kappa_lens.data.prompts import fitted_format
from kappa_lens.data.questions import Question, content_key
from kappa_lens.edits.base import Edit
from kappa_lens.engine import Engine, perplexity
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError, require_kind, warn

Judge = Callable[[Question, str], float]

INSTRUCTION = "Answer briefly."


def generate(
    model: Any,
    edit: Edit,
    questions: Iterable[Question | str],
    *,
    split: str | None = "test",
    judge: Judge | None = None,
    instruction: str = INSTRUCTION,
    max_new_tokens: int = 64,
    fwd_hooks: Sequence[Hook] = (),
    progress: bool = True,
) -> pd.DataFrame:
    """Ask each question without its options, greedily, and put the two answers side by side.

    For `base` and `edited` there are columns `_text`, `_score`, `_repetition` (the share of
    repeated token triples), `_perplexity` (under the unedited model) and `_broken`. A broken
    text scores 0 whatever the judge says. `judge(question, text)` returns a score in [0, 1]; by
    default it compares with the reference answers. Plain strings are answered but not scored.

    As in `evaluate`, the default `split` asks the questions that are marked "test", or all where
    none is, less any that the edit was fitted or tuned on. None asks every question.

    `fwd_hooks` apply to both sides. They see a batch padded on the left, then a token at a time,
    and then each prompt with its whole reply; `hook.ctx["prompts"]` is empty.
    """
    require_kind(edit, Edit, "study.kappa")
    if not edit.layers:
        warn('This edit is empty, so both sides are the same; study.edits["kappa-1"] is not.')
    engine = Engine(model, fitted_format([edit]), fwd_hooks=fwd_hooks, progress=progress)
    asked = [questions] if isinstance(questions, str) else list(questions)
    if scored := [question for question in asked if isinstance(question, Question)]:
        kept = set(map(content_key, select_split(scored, split, [edit.origin])))
        asked = [q for q in asked if not isinstance(q, Question) or content_key(q) in kept]
    return answer_freely(engine, {"edited": edit}, asked, judge, max_new_tokens, instruction)


def answer_freely(
    engine: Engine,
    edits: Mapping[str, Edit],
    asked: Sequence[Question | str],
    judge: Judge | None,
    max_new_tokens: int,
    instruction: str = INSTRUCTION,
) -> pd.DataFrame:
    """Do `generate`'s work for several edits, each of which gets columns under its name."""
    if not asked or max_new_tokens < 1:
        raise KappaLensError("Generation needs a question, and max_new_tokens of 1 or more.")
    for edit in edits.values():
        require_same_stream(edit.origin, engine.model.description)
    prompter = engine.prompter
    ids = [getattr(q, "id", None) or str(place) for place, q in enumerate(asked)]
    texts = [q if isinstance(q, str) else q.text for q in asked]
    prompts = [
        prompter.open_prompt(id_, f"{instruction}\n{text}".lstrip(), max_new_tokens)
        for id_, text in zip(ids, texts, strict=True)
    ]
    name = getattr(judge or reference_match, "__name__", type(judge).__name__)
    frame = pd.DataFrame({"id": ids, "question": texts, "judge": name})
    for side, acting in {"base": None, **edits}.items():
        replies = engine.generate(prompts, max_new_tokens, partial(_hooks, engine, acting))
        said = pd.Series([prompter.tokenizer.decode(reply).strip() for reply in replies])
        repetition = pd.Series(map(_repetition, replies))
        surprise = pd.Series(map(partial(perplexity, engine.model), prompts, replies))
        usual = frame.get("base_perplexity", surprise).median()
        broken = (said == "") | (repetition > 0.5) | (surprise > 10 * usual)
        scores = pd.Series(map(partial(_score, judge), asked, said), dtype=float)
        columns = {"text": said, "score": scores * ~broken, "repetition": repetition}
        for column, values in (columns | {"perplexity": surprise, "broken": broken}).items():
            frame[f"{side}_{column}"] = values
    return frame


def _hooks(engine: Engine, edit: Edit | None, start: int) -> list[Hook]:
    return edit.hooks(engine.model.raw, start=start) if edit else []


def _repetition(tokens: Sequence[int]) -> float:
    triples = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(triples)) / len(triples) if triples else 0.0


def _score(judge: Judge | None, question: Question | str, text: str) -> float | None:
    if isinstance(question, str) or (judge is None and question.answer is None):
        return None
    score = (judge or reference_match)(question, text)
    if not hasattr(score, "__float__") or not 0 <= score <= 1:
        raise KappaLensError(f"The judge returned {score!r}; return a bool, or a score in [0, 1].")
    return float(score)
