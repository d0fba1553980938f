"""Everything about a study that can be settled and checked before a model is loaded."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from kappa_lens.data.checks import some_of
from kappa_lens.data.prompts import PromptFormat, shown_as_examples
from kappa_lens.data.questions import Question
from kappa_lens.data.splits import (
    assign_splits,
    cross_validation,
    redealt,
    require_enough,
    with_ids,
    without_leaks,
)
from kappa_lens.edits.base import Method
from kappa_lens.edits.baselines import BASELINES, NEED_ANSWERS
from kappa_lens.probing.probes import require_recipe
from kappa_lens.study.extras import checked_extras
from kappa_lens.utils.errors import KappaLensError

LAYER_COUNTS = (1, 3, 6)
# The paper's four symbols, then others for questions with more options.
ODD_LETTERS = tuple(dict.fromkeys([*"QKEU", *reversed(PromptFormat().symbols)]))
_AUTHORS = "paper:authors"
_PORTABLE_NAMES = {
    "option_probe",
    "kappa-portable",
    "choices_only_option",
    "shuffled_label_option",
} | {"general_probe"}
_TAKEN = {
    *("base", "knowledge_probe", "kappa", *(f"kappa-{count}" for count in LAYER_COUNTS)),
    *("chance", "choices_only", "shuffled_label", "random_edit", "longest_option", "bag_of_words"),
    *("label_free_probe", "kappa-label-free", "mlp_probe", "kappa-mlp"),
    *("choices_only_mlp", "shuffled_label_mlp"),
    *("id", "rotation", "text", "answer", "options", "group", "category"),
}


@dataclass(frozen=True)
class Plan:
    """A study, without its model. `Plan.of` makes one, and `run_study` describes the fields.

    Attributes:
        questions: With the first fold's splits.
        splits: For each fold, each question's split.
        repeats: The same under each further seed.
        notes: What was changed about the questions.
        is_keyed: Whether every question that is fitted or tuned on has an answer.
        sweep: `first_layers`, `alphas` and `betas`, or None where the recipe decides.
        follows_authors: Whether the format and `placing` are still to be taken from the paper's
            authors, which needs the model.
        placing: Where the paper's recipe edits, as entries for its probes' `origin`.
    """

    questions: Sequence[Question] = field(repr=False)
    splits: Sequence[Sequence[str]] = field(repr=False)
    repeats: Mapping[int, Sequence[Sequence[str]]] = field(repr=False)
    name: str
    source_warnings: Sequence[str]
    notes: Sequence[str]
    has_labels: bool
    prompt_format: PromptFormat
    recipe: str
    label_free: bool
    mlp: bool
    portable: bool
    baselines: Sequence[str]
    methods: Mapping[str, Method]
    controls: bool
    extras: Sequence[str]
    sweep: Mapping[str, Any]
    seed: int
    follows_authors: bool
    placing: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        source: Iterable[Question],
        *,
        recipe: str | None = None,
        protocol: str | None = None,
        prompt_format: PromptFormat | None = None,
        label_free: bool = False,
        mlp: bool = False,
        portable: bool = False,
        baselines: Sequence[str] = (),
        methods: Mapping[str, Method] | None = None,
        controls: bool = False,
        extras: Sequence[str] = (),
        folds: int | None = None,
        seed: int = 0,
        seeds: int | Sequence[int] | None = None,
        **sweep: Sequence[float] | None,
    ) -> "Plan":
        name, methods = getattr(source, "name", "questions"), methods or {}
        prompt_format = protocol_format(protocol, name, prompt_format)
        require_recipe(recipe := recipe or ("paper" if protocol else "default"))
        _check_methods(baselines, methods)
        questions, notes = _without_examples(with_ids(source), prompt_format)
        _check_questions(questions, prompt_format, label_free, mlp)
        splits = _splits(questions, folds, seed)
        if folds is None:
            dealt = [replace(q, split=s) for q, s in zip(questions, splits[0], strict=True)]
            questions, leaks = without_leaks(dealt)
            splits, notes = [[str(question.split) for question in questions]], notes + leaks
        has_labels = _has_labels(questions, splits)
        repeats = {n: _splits(questions, folds, n, like=splits[0]) for n in _seeds(seeds, seed)}
        if has_labels and not all(_has_labels(questions, other) for other in repeats.values()):
            raise KappaLensError(
                "New splits would fit on test questions that have no answer; add their answers, "
                "leave them out, or drop --seeds."
            )
        possible = [name for name in BASELINES if has_labels or name not in NEED_ANSWERS]
        return cls(
            questions=[replace(q, split=s) for q, s in zip(questions, splits[0], strict=True)],
            splits=splits,
            repeats=repeats,
            name=name,
            source_warnings=getattr(source, "warnings", ()),
            notes=notes,
            has_labels=has_labels,
            prompt_format=prompt_format,
            recipe=recipe,
            label_free=label_free,
            mlp=mlp,
            portable=portable and has_labels and _PORTABLE_NAMES.isdisjoint(methods),
            baselines=[name for name in possible if name in baselines],
            methods=dict(methods),
            controls=controls,
            extras=checked_extras(extras, questions, splits, has_labels, controls, methods),
            sweep={name: checked_numbers(name, values) for name, values in sweep.items()},
            seed=int(seed),
            follows_authors=protocol == _AUTHORS,
        )

    @property
    def edit(self) -> str:
        """The method whose edit is `study.kappa`, and which the verdict is about."""
        return "kappa-label-free" if self.label_free else "kappa"

    @property
    def reads_options(self) -> bool:
        return self.portable or self.label_free

    @property
    def has_controls(self) -> bool:
        return self.controls and self.has_labels

    @property
    def rivals(self) -> list[str]:
        return [*self.baselines, *self.methods]


def protocol_format(protocol: str | None, data: str, given: PromptFormat | None) -> PromptFormat:
    """`given`, with the paper's symbols and option orders unless it sets its own."""
    given, default = given or PromptFormat(), PromptFormat()
    if protocol is None:
        return given
    if protocol not in ("paper", _AUTHORS):
        raise KappaLensError(f"Unknown protocol {protocol!r}; use 'paper' or {_AUTHORS!r}.")
    if protocol == _AUTHORS and given.reasoning:
        raise KappaLensError(
            "The authors edit the whole reply, which holds no reasoning; drop --reasoning, or use "
            "--protocol paper."
        )
    if protocol == "paper" and given.symbols == default.symbols:
        given = replace(given, symbols=ODD_LETTERS)
    # The authors' code shows GSM8k and PubMedQA in several orders too.
    shown_as_given = data == "arc-challenge" or (
        protocol == "paper" and data in ("gsm8k", "pubmedqa")
    )
    return replace(given, orders=given.orders or (1 if shown_as_given else 8))


def _without_examples(
    questions: list[Question], prompt_format: PromptFormat
) -> tuple[list[Question], list[str]]:
    if not (shown := shown_as_examples(prompt_format, questions)):
        return questions, []
    note = f"The prompt's examples give away the answer to {some_of(shown)}, so those are left out."
    return with_ids(question for question in questions if question not in shown), [note]


def _splits(
    questions: Sequence[Question], folds: int | None, seed: int, like: Sequence[str] = ()
) -> list[list[str]]:
    """With `like`, new ones of its sizes, even where the source has its own."""
    if not 0 <= seed < 2**32:
        raise KappaLensError(f"The seed is {seed}; give a whole number from 0 to 2³² − 1.")
    if folds is not None:
        splits = cross_validation(questions, folds, seed)
    elif like:
        splits = [redealt(questions, like, seed)]
    else:
        splits = [[str(question.split) for question in assign_splits(questions, seed)]]
    for fold in splits:
        require_enough(fold)
    return splits


def _has_labels(questions: Sequence[Question], splits: Sequence[Sequence[str]]) -> bool:
    uses = zip(questions, *splits, strict=True)
    return all(question.answer is not None or set(parts) == {"test"} for question, *parts in uses)


def _seeds(seeds: int | Sequence[int] | None, own: int) -> list[int]:
    """A count stands for the seeds that follow the study's own."""
    if seeds is None:
        return []
    following = isinstance(seeds, Integral) and [(own + 1 + n) % 2**32 for n in range(seeds)]
    given = list(seeds) if isinstance(seeds, Iterable) else following or []
    if not all(isinstance(seed, Integral) for seed in given) or not len(set(given)) >= 2:
        raise KappaLensError(
            f"seeds is {seeds!r}; a spread needs a count of 2 or more, or a list of as many seeds."
        )
    return list(map(int, given))


def _check_methods(baselines: Sequence[str], methods: Mapping[str, Method]) -> None:
    if isinstance(baselines, str) or not set(baselines) <= set(BASELINES):
        raise KappaLensError(
            f"Unknown baselines in {baselines!r}; list any of {', '.join(BASELINES)}."
        )
    if not isinstance(methods, Mapping) or not all(map(callable, methods.values())):
        raise KappaLensError("methods must map names to functions, such as {'mine': fit_mine}.")
    if taken := sorted(set(methods) & (_TAKEN | set(baselines))):
        raise KappaLensError(f"The name {taken[0]!r} is taken; give your method another.")


def _check_questions(
    questions: Sequence[Question], prompt_format: PromptFormat, label_free: bool, mlp: bool
) -> None:
    unanswered = [question.id for question in questions if question.answer is None]
    if unanswered and mlp:
        raise KappaLensError(
            "The MLP probe needs every question's answer; add them, or drop --mlp."
        )
    if unanswered and not label_free:
        raise KappaLensError(
            f"{len(unanswered)} questions have no answer (the first is {unanswered[0]}); a study "
            "needs the answer key, so add it, leave them out, or use --label-free."
        )
    widest = max(questions, key=lambda question: len(question.options))
    prompt_format.render(widest.text, widest.options)  # fails if there are too few symbols


def checked_layers(layers: Sequence[int] | None, depth: int) -> list[int]:
    """Each once and in order; none for None."""
    given = checked_numbers("layers", layers) or []
    if not all(layer in range(depth) for layer in given):
        raise KappaLensError(f"layers is {layers}; give a list of layers from 0 to {depth - 1}.")
    return sorted(set(map(int, given)))


def checked_numbers(name: str, values: Sequence[float] | None) -> list[float] | None:
    given = list(values) if isinstance(values, Iterable) else []
    are_finite = all(hasattr(value, "__float__") and math.isfinite(value) for value in given)
    plain = (value.item() if hasattr(value, "item") else value for value in given)
    is_mask = are_finite and all(isinstance(value, bool) for value in plain)  # not 0 and 1
    if values is not None and (is_mask or not (given and are_finite)):
        raise KappaLensError(f"{name} is {values!r}; give a list of finite numbers.")
    return given or None
