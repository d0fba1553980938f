"""Portable KAPPA alone, without a study, from one question set or several."""

from collections.abc import Iterable, Sequence
from typing import Any

from kappa_lens._engine.engine import Engine
from kappa_lens._engine.jacobian import mean_jacobian
from kappa_lens._engine.model import Hook
from kappa_lens._engine.steering import Place
from kappa_lens._errors import KappaLensError, warn
from kappa_lens._option_probe import fit_option_probe
from kappa_lens._origin import record_of
from kappa_lens._portable import PortableKappa
from kappa_lens._prompts import PromptFormat, questions_of
from kappa_lens._questions.question import Question
from kappa_lens._resources import processes
from kappa_lens._resources.budget import DEFAULT_MEMORY
from kappa_lens._study.cautions import about_finding
from kappa_lens._study.plan import Plan, checked_layers, checked_numbers
from kappa_lens._study.portable import ALPHAS, PortableSweep
from kappa_lens._study.selection import choose_weight, trials_of


def fit_portable(
    model: Any,
    questions: Iterable[Question],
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
    """One edit for all the sets, fitted on their training questions and tuned on validation.

    Each set is split as a study would split it, and its test questions are left for `evaluate`.
    The sets may differ in their numbers of options. `layers` and `alphas` are those to try; the
    other arguments are `run_study`'s.
    """
    sets = (questions, *more_questions)
    plans = [Plan.of(source, prompt_format=prompt_format, seed=seed) for source in sets]
    used = [question for plan in plans for question in plan.questions if question.split != "test"]
    engine = Engine(
        model,
        prompt_format,
        options=True,
        fwd_hooks=fwd_hooks,
        cache=cache,
        memory=memory,
        progress=progress,
    )
    depth = engine.model.n_layers
    layers = checked_layers(layers, depth)
    if min(strengths := checked_numbers("alphas", alphas) or ALPHAS) <= 0:
        raise KappaLensError(f"alphas is {alphas}; give a list of numbers above 0.")

    prompts = engine.prompts(used)
    engine.prepare(prompts, [Place([min(layers or [depth // 2])])])
    held_out = [prompt for prompt in prompts if prompt.question.split == "validation"]
    validation = engine.collect(held_out, "Collecting validation", keep=True)
    train = engine.collect(prompts).split("train")
    readers, by_layer = processes.on_first(lambda: fit_option_probe(train, validation, progress))

    fitted_on = questions_of(train.prompts)
    origin = {**train.origin, **record_of(fitted_on, questions_of(held_out))}
    jacobian = mean_jacobian(engine, fitted_on)
    sweep = PortableSweep(engine, jacobian, layers, strengths)
    candidates = sweep.candidates(readers, by_layer, fitted_on, origin)
    outcomes = engine.steer(held_out, candidates, "Tuning", paired=False)
    trials = trials_of(candidates, validation, iter(outcomes))
    edit = choose_weight(trials, validation.clusters).candidate
    assert isinstance(edit, PortableKappa)
    notes = [*(note for plan in plans for note in plan.notes), *train.warnings, *engine.notes]
    if not edit.layers:
        notes.append("No edit helped on validation, so this one is empty.")
    warn(*dict.fromkeys([*notes, *about_finding(edit._locator, held_out)]))
    return edit
