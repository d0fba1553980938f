"""Score an edit with lm-evaluation-harness, on a plain Hugging Face model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any

from datasets import Dataset, DatasetDict

from kappa_lens.data.prompter import Prompter
from kappa_lens.data.prompts import Prompt, fitted_format
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit
from kappa_lens.utils.errors import KappaLensError


def require_harness(edit: Edit) -> None:
    """Refuse early if the harness is missing, or cannot score this edit."""
    if fitted_format([edit]).reasoning:
        raise KappaLensError("The harness writes no reasoning; score this edit with kl.evaluate.")
    try:
        import lm_eval  # noqa: F401
    except ImportError as error:
        raise KappaLensError(
            'lm-evaluation-harness is not installed; run `pip install "lm-eval>=0.4.13"`.'
        ) from error


def harness_accuracies(
    model: Any, tokenizer: Any, edit: Edit, questions: Sequence[Question]
) -> dict[str, float]:
    """Return the harness's `acc` over every rotation, without and with the edit."""
    from lm_eval import evaluate
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    context = getattr(model.config.get_text_config(), "max_position_embeddings", 2048)
    prompter = Prompter(
        tokenizer, fitted_format([edit]), context, edit.origin.get("prepend_bos", True)
    )
    by_count = defaultdict(list)
    for prompt in prompter.prompts(questions):
        by_count[len(prompt.option_ids)].append(prompt)
    wrapped = HFLM(model, tokenizer=tokenizer, batch_size=8, add_bos_token=False)
    right: dict[str, list[float]] = {"base": [], "kappa": []}
    for count, prompts in by_count.items():
        for name in right:
            task = ConfigurableTask(config=_task(prompts, tokenizer))
            with edit.applied(model, n_options=count) if name == "kappa" else nullcontext():
                found = evaluate(wrapped, {"questions": task}, bootstrap_iters=0)
            right[name] += map(_correct, found["samples"]["questions"])
    return {name: fmean(scores) for name, scores in right.items()}


def _correct(sample: dict[str, Any]) -> float:
    """Return a sample's score. NaN is refused, which the harness would take for option one."""
    if not all(math.isfinite(log_probability) for log_probability, _ in sample["filtered_resps"]):
        raise KappaLensError("The model gave NaN or infinite logits; use float32 or bfloat16.")
    return sample["acc"]


def _task(prompts: Sequence[Prompt], tokenizer: Any) -> dict[str, Any]:
    rows = [_row(prompt, tokenizer) for prompt in prompts]
    return {
        "task": "questions",
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "symbols",
        "doc_to_target": "answer",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def _row(prompt: Prompt, tokenizer: Any) -> dict[str, Any]:
    text = tokenizer.decode(prompt.tokens)
    # Decoded in place, because SentencePiece drops a lone token's leading space.
    answered = [tokenizer.decode([*prompt.tokens, token]) for token in prompt.option_ids]
    symbols = [whole[len(text) :] for whole in answered]
    return {"prompt": text, "symbols": symbols, "answer": prompt.answer}
