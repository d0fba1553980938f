"""Check a study for what a reader should know before trusting it. Each check yields warnings."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch

from kappa_lens.data.checks import content_warnings, describe_questions
from kappa_lens.data.origin import check_option_counts
from kappa_lens.data.prompts import Prompt, questions_of
from kappa_lens.data.questions import Question
from kappa_lens.data.splits import FEW_TESTED
from kappa_lens.edits.base import Edit
from kappa_lens.edits.kappa import PAPER_THRESHOLD, Recipe
from kappa_lens.engine import question_at_end
from kappa_lens.maths.intervals import FEW_CLUSTERS
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.gap import check_slots
from kappa_lens.probing.probes import Probes
from kappa_lens.report.captions import capitalised
from kappa_lens.report.saved_edits import FILES
from kappa_lens.study.catalogue import title_of
from kappa_lens.study.fold import Fold
from kappa_lens.study.methods import LAYER_COUNTS
from kappa_lens.study.runner import StudyRunner
from kappa_lens.study.scores import Scores
from kappa_lens.study.verdict.case import Case

ONLY_OWN = (
    "Your hooks may rely on your own prompts, so the portable edit was fitted without the general "
    "set, and may lower accuracy on other questions."
)


def check_folds(
    runner: StudyRunner, folds: Sequence[Fold], scores: Scores, may_fold: bool = False
) -> Iterator[str]:
    """Yield every warning about some finished folds. With `may_fold`, it may advise `--folds`."""
    data, first = runner.data, folds[0]
    yield from content_warnings(data.questions)
    yield from _check_test(scores.rows, runner.engine.prompter.format.symbols, may_fold)
    yield from check_slots(scores.rows)
    yield from _check_precision(scores.rows)
    yield from check_overflow(scores, scores.among(first.tested))
    yield from _check_layers(first.probes, runner.recipes[first.probes.recipe])
    yield from _check_answers(data.questions, data.has_labels)
    notes = [*data.notes, *runner.notes]
    for edit in first.edits.values():
        notes += check_option_finding(edit, scores.rows.prompts)
    for fold in folds:
        most = int(fold.scores.rows.n_options.max())
        notes += [*check_option_counts(most, [fold.probes.origin]), *fold.notes]
    yield from dict.fromkeys([*notes, *folds[-1].activations.warnings])


def check_overflow(scores: Scores, names: Iterable[str]) -> Iterator[str]:
    for name in filter(scores.overflows, names):
        yield (
            f"Under {name} the model gave NaN or infinite logits on {scores.overflows(name)} of "
            f"{len(scores.rows)} prompts, so it has no score; use float32 or bfloat16 in place of "
            "float16, or a weaker edit."
        )


def check_option_finding(edit: Edit, prompts: Sequence[Prompt]) -> Iterator[str]:
    """Warn where an edit that must find the options itself misses those of a prompt."""
    if edit.option_scorer is None:
        return
    missed, reasons = {}, Counter[str]()
    for prompt in prompts:
        found = question_at_end(edit.option_scorer.locator, prompt)
        if isinstance(found, str) or found.ends != prompt.option_ends:
            missed[id(prompt.question)] = prompt.question
            reasons[found if isinstance(found, str) else "It finds other ends to the options."] += 1
    if missed:
        ((commonest, _),) = reasons.most_common(1)
        yield (
            "Portable KAPPA stands back, or misreads the options, in "
            f"{describe_questions([*missed.values()])}, and is scored so. {commonest}"
        )


def _check_answers(questions: Sequence[Question], has_labels: bool) -> Iterator[str]:
    if unanswered := sum(question.answer is None for question in questions):
        yield (
            f"{unanswered} of {len(questions)} questions have no answer. Accuracies cover only "
            "test questions that have one."
        )
    if not has_labels:
        yield (
            "The knowledge probe and every setting come from label-free guesses. CAA, "
            "recalibration and the controls need answers, so they were left out."
        )


def _check_test(test: Activations, symbols: Sequence[str], may_fold: bool) -> Iterator[str]:
    advice = "add questions" + (", or test them all with --folds 5 (folds=5)" if may_fold else "")
    n_questions = len(questions_of(test.prompts))
    if (n_clusters := len(set(test.clusters))) < FEW_CLUSTERS:
        yield (
            f"Too few questions: only {n_clusters} independent questions or groups were tested. "
            f"The intervals are widened for that, and are rough; {advice}."
        )
    elif n_questions < FEW_TESTED:
        yield (
            f"Only {n_questions} questions were tested, so small differences cannot be seen; "
            f"{advice}."
        )
    picks = test.option_logits.argmax(-1).bincount()
    if (share := picks.max().item() / len(test)) >= 0.8:
        yield (
            f"The model picks {symbols[int(picks.argmax())]} on {share:.0%} of prompts, so its "
            "accuracy mostly reflects a bias towards that symbol."
        )
    if test.option_mass is not None and (mass := test.option_mass.mean().item()) < 0.5:
        yield (
            f"The model puts only {mass:.0%} of its probability on the option tokens, so they may "
            "not be its real answer; try another answer prefix or an instruction-tuned model."
        )


def _check_precision(test: Activations) -> Iterator[str]:
    if (dtype := test.origin["dtype"]) in ("bfloat16", "float16"):
        top = test.option_logits.topk(2).values
        step = top[:, 0].abs().log2().floor().exp2() * torch.finfo(getattr(torch, dtype)).eps
        close = (top[:, 0] - top[:, 1] <= step).double().mean().item()
        yield (
            f"The model ran in {dtype}. On {close:.0%} of test prompts its two likeliest options "
            "lie within one rounding step, so float32 may choose otherwise."
        )


def check_saved_edits(folds: Sequence[Fold], names: Iterable[str]) -> Iterator[str]:
    """Warn where the scores rest on other folds' edits, while the saved one is empty."""
    for name in names:
        is_made = [bool(fold.edits[name].layers) for fold in folds if name in fold.edits]
        if any(is_made) and not is_made[0]:
            yield (
                f"{capitalised(title_of(name))} made an edit in {sum(is_made)} of {len(folds)} "
                f"folds, but none in the first, whose edits are saved. So {FILES[name]} is empty, "
                "and does not give the reported score; for an edit to keep, run without folds."
            )


def check_side_effects(case: Case, text_kl: float) -> Iterator[str]:
    """Warn where the paper's edit garbles text. `text_kl` is the first fold's."""
    if not text_kl > 1:
        return
    whose = "" if case.n_folds == 1 else "the first fold's "
    warning = (
        f"Applied to every token of ordinary text, {whose}{title_of(case.edit)} "
        f"({FILES[case.edit]}) distorts it badly (KL {text_kl:.1f} nats a token); use it only in "
        "prompts like the study's, and without start=."
    )
    if case.edit_to_use != case.edit:
        warning += f" This is not about study.edit, which is {title_of(case.edit_to_use)}."
    yield warning


def _check_layers(probes: Probes, recipe: Recipe) -> Iterator[str]:
    depth = len(probes.validation)
    for count in LAYER_COUNTS:
        if count > depth:
            yield f"The model has only {depth} layers, so kappa-{count} edits all of them."
        elif recipe.unmet_rule(probes, count):
            yield (
                f"For kappa-{count}, no layers pass the paper's rule of {PAPER_THRESHOLD:.0%} "
                "prediction accuracy, so those with the best knowledge accuracy were taken."
            )
