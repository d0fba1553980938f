"""`fit_portable`: fit portable KAPPA alone, without a study."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kappa_lens.data.prompts import Prompt, PromptFormat, questions_of
from kappa_lens.data.questions import Question
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import Engine
from kappa_lens.study.config import StudyConfig, checked_layers, checked_numbers
from kappa_lens.study.data import StudyData
from kappa_lens.study.diagnostics import ONLY_OWN, check_option_finding
from kappa_lens.study.portable.fitter import PortableFitter
from kappa_lens.study.portable.in_stream import ALPHAS, moved_in_stream
from kappa_lens.study.portable.option_reader import OptionTokens, reading_layers
from kappa_lens.study.portable.weighing import GENERAL, gain_record
from kappa_lens.study.selection import choose_weight, results_of
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.memory import DEFAULT_MEMORY

_ENOUGH_PROMPTS = 256  # of a set's training split; past that, more rotations add little


def fit_portable(
    model: Any,
    questions: Iterable[Question] | None = None,
    *more_questions: Iterable[Question],
    prompt_format: PromptFormat | None = None,
    layers: Sequence[int] | None = None,
    alphas: Sequence[float] | None = None,
    fwd_hooks: Sequence[Hook] = (),
    seed: int = 0,
    cache: bool = True,
    memory: float = DEFAULT_MEMORY,
    progress: bool = True,
) -> PortableKappa:
    """Fit an edit that can be left on, on the built-in general set and on any sets of yours.

    Each of your sets is split as a study would split it, and its test questions are left for
    `evaluate`. With `layers`, the edit writes to the residual stream after the best of those, in
    place of choosing among the labels. `alphas` are the reader's weights to try, in place of
    fitting one. The other arguments are `run_study`'s.
    """
    sources = [source for source in (questions, *more_questions) if source is not None]
    config = StudyConfig(prompt_format=prompt_format, seed=seed)
    own_sets = [StudyData.of(source, config) for source in sources]
    engine = Engine(
        model,
        prompt_format,
        options=True,
        fwd_hooks=fwd_hooks,
        cache=cache,
        memory=memory,
        progress=progress,
    )
    layers = checked_layers(layers, engine.model.n_layers)
    strengths = checked_numbers("alphas", alphas) or []
    if any(strength <= 0 for strength in strengths):
        raise KappaLensError(f"alphas is {alphas}; give a list of numbers above 0.")

    read_at = [n for n in reading_layers(engine.model.n_layers) if not layers or n <= layers[0]]
    users = [question for data in own_sets for question in data.questions]
    fitter = PortableFitter(engine, read_at or layers[:1], users)
    shown = [fitter.read(_prompts(engine, data)) for data in own_sets]
    sets = {
        name: (rows.split("train"), rows.split("validation"))
        for name, rows in zip(_names(own_sets), shown, strict=True)
    }
    # A user's hooks may rely on the user's own prompts.
    with_general = not (own_sets and engine.model.user_points)
    edit = fitter.fit(sets, () if layers else strengths, with_general)
    if layers:
        if not sets and (rows := fitter.general):
            sets = {GENERAL: (rows.split("train"), rows.split("validation"))}
        edit = _best_in_stream(engine, edit, layers, strengths or ALPHAS, sets)

    notes = [note for data in own_sets for note in data.notes] + engine.notes
    notes += [] if with_general else [ONLY_OWN]
    for rows in shown:
        notes += [*engine.prompter.notes(rows.prompts), *check_option_finding(edit, rows.prompts)]
    if not edit.layers:
        notes.append("No edit helped on validation, so this one is empty.")
    warn(*dict.fromkeys(notes))
    return edit


def _prompts(engine: Engine, data: StudyData) -> Sequence[Prompt]:
    used = [question for question in data.questions if question.split != "test"]
    rotations = math.ceil(_ENOUGH_PROMPTS / sum(question.split == "train" for question in used))
    return engine.reasoned([p for p in engine.prompter.prompts(used) if p.rotation < rotations])


def _names(sets: Sequence[StudyData]) -> list[str]:
    names = [data.name for data in sets]
    return [name if names.count(name) == 1 else f"{name} {n}" for n, name in enumerate(names, 1)]


def _best_in_stream(
    engine: Engine,
    edit: PortableKappa,
    layers: Sequence[int],
    alphas: Sequence[float],
    sets: Mapping[str, tuple[OptionTokens, OptionTokens]],
) -> PortableKappa:
    """Choose a layer and α by trying each on the model, since later layers act on the write."""
    questions = [q for train, _ in sets.values() for q in questions_of(train.prompts)]
    moved = moved_in_stream(engine, edit, layers, questions)
    candidates = [replace(moved[0], alpha=0.0)]
    candidates += [replace(each, alpha=float(alpha)) for each in moved for alpha in alphas]
    prompts = [prompt for _, validation in sets.values() for prompt in validation.prompts]
    outcomes = engine.steer(prompts, candidates, "Tuning", paired=False)
    rows = engine.collect(prompts)
    results = results_of(candidates, rows, iter(outcomes))
    best = choose_weight(results, rows.clusters)
    assert isinstance(best.candidate, PortableKappa)
    record = {" and ".join(sets): gain_record(best.correct - results[0].correct, rows)}
    return replace(best.candidate, validation=record if best.candidate.layers else {})
