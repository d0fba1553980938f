"""Score frozen probes and edits under a user's hooks, or on other questions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from kappa_lens.analysis.choosing import answered_questions
from kappa_lens.data.checks import describe_questions
from kappa_lens.data.origin import check_option_counts, require_same_stream
from kappa_lens.data.prompts import PromptFormat, fitted_format, shown_as_examples
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import Engine
from kappa_lens.maths.options import Logits
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.gap import check_slots
from kappa_lens.probing.probes import Probes, best_temperature, fitted_position, read_knowledge
from kappa_lens.study.diagnostics import check_option_finding, check_overflow
from kappa_lens.study.methods import GENERAL_PROBE, KNOWLEDGE_PROBE, OPTION_PROBE, PORTABLE_KAPPA
from kappa_lens.study.portable.fitter import PortableFitter
from kappa_lens.study.portable.option_reader import OptionReader
from kappa_lens.study.result import Study
from kappa_lens.study.saving.stored_edits import StoredEdit
from kappa_lens.study.scores import BASE, Scores
from kappa_lens.utils.adapters import Hook, describe
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.memory import DEFAULT_MEMORY


def evaluate(
    model: Any,
    fitted: Study | Probes | Edit | Mapping[str, Probes | Edit],
    questions: Iterable[Question] | None = None,
    *,
    edits: Sequence[str] | None = None,
    split: str | None = "test",
    prompt_format: PromptFormat | None = None,
    fwd_hooks: Sequence[Hook] = (),
    seed: int = 0,
    cache: bool = True,
    memory: float = DEFAULT_MEMORY,
    progress: bool = True,
) -> pd.DataFrame:
    """Score the model, each knowledge probe at its best layer, and each edit, with no refitting.

    `accuracy` is measured under `fwd_hooks`, and `difference` is its paired difference from the
    run without them; `gain` is over the model under the same hooks. Both have 95% intervals.
    The questions are by default the study's own test split. Of those that you pass, any that were
    fitted or tuned on are left out, unless `split` is None. `edits` names the edits to score, by
    default all.

    `margin` is the right option's logit less the options' mean, which shows changes too small for
    accuracy, and `option_mass` is the probability that the next token is any option's label.
    """
    parts = _only(edits, _named(fitted))
    origins = [part.origin for part in parts.values()]
    chosen = answered_questions(fitted, questions, split, origins)
    prompt_format = prompt_format or fitted_format(parts.values())
    if shown := shown_as_examples(prompt_format, chosen):
        warn(f"The prompt's examples give away the answer to {describe_questions(shown)}.")
    for origin in origins:
        require_same_stream(origin, describe(model))
    probes = {name: part for name, part in parts.items() if isinstance(part, Probes)}
    scored = {name: part for name, part in parts.items() if isinstance(part, Edit)}
    study = fitted if isinstance(fitted, Study) else None
    hook_point, position = _shared_site(probes.values())
    reads_options = any(edit.option_scorer for edit in scored.values())
    has_option_probe = study is not None and study.probes.option is not None

    new_engine = partial(
        Engine,
        model,
        prompt_format,
        hook_point=hook_point,
        position=position,
        options=has_option_probe or reads_options,
        cache=cache,
        memory=memory,
        progress=progress,
    )
    engine = new_engine(fwd_hooks=fwd_hooks)
    if fwd_hooks and engine.model.is_low_precision:
        # Were one batch to fall back under the hooks alone, its rounding would pass for an effect.
        engine = new_engine(fwd_hooks=fwd_hooks, fast=False)
    rows, logits, masses = _run(engine, chosen, probes, scored, study)
    unhooked = logits
    if fwd_hooks:
        # Hooks that change nothing make the model take the same path, and so round alike.
        idle = [(name, _copied) for name, _ in fwd_hooks]
        reference_engine = new_engine(fwd_hooks=idle, fast=engine.takes_fast_paths)
        unhooked = _run(reference_engine, chosen, probes, scored, study).logits
    warn(*dict.fromkeys(engine.notes))
    every: dict[Any, Logits] = {**logits}
    every |= {(name, "unhooked"): values for name, values in unhooked.items()}
    reference = next(iter(probes), BASE)
    temperature = best_temperature(probes[reference]) if probes else 1.0
    scores = Scores.of(rows, every, seed, reference=reference, temperature=temperature)
    warn(*check_option_counts(int(rows.n_options.max()), origins), *check_slots(rows))
    warn(*check_overflow(scores, logits))
    for edit in scored.values():
        warn(*check_option_finding(edit, rows.prompts))
    return pd.DataFrame(
        {
            "name": name,
            "questions": len(chosen),
            "accuracy": scores.accuracy(name),
            "unhooked_accuracy": scores.accuracy((name, "unhooked")),
            **scores.gain(name, (name, "unhooked")).columns("difference"),
            **scores.gain(name).columns(),
            **(scores.closeness(name) if probes else {}),
            "margin": scores.margins(name).mean().item(),
            **scores.margin_gain(name, (name, "unhooked")).columns("margin_difference"),
            "option_mass": masses[name].mean().item() if name in masses else math.nan,
        }
        for name in logits
    )


def _copied(activation: Tensor, hook: Any) -> Tensor:
    return activation.clone()


class _Pass(NamedTuple):
    """The rows, and by method the option logits and any probability of an option's label."""

    rows: Activations
    logits: dict[str, Logits]
    option_masses: dict[str, Tensor]


def _run(
    engine: Engine,
    questions: Sequence[Question],
    probes: Mapping[str, Probes],
    edits: Mapping[str, Edit],
    study: Study | None,
) -> _Pass:
    """Take the questions through the model once, for all the probes and edits."""
    general = study.general if study else None
    prompts = engine.prompts(questions)
    engine.prepare(prompts, option_layers=[general.read_layer] if general else [])
    outcomes = engine.steer(prompts, list(edits.values()), "Evaluating")
    rows = engine.collect(prompts, "Evaluating")

    logits, masses = {BASE: rows.option_logits}, {BASE: torch.as_tensor(rows.option_mass)}
    logits |= {name: read_knowledge(own, rows) for name, own in probes.items()}
    for name, outcome in zip(edits, outcomes, strict=True):
        logits[name], masses[name] = outcome.option_logits, outcome.option_mass
    if study and study.probes.option is not None:
        logits[OPTION_PROBE.name] = study.probes.read_options(rows)
    if general:
        tokens = PortableFitter(engine, [general.read_layer]).read(prompts)
        logits[GENERAL_PROBE.name] = OptionReader.of(general).scores(tokens)
    return _Pass(rows, logits, masses)


def _shared_site(probes: Iterable[Probes]) -> tuple[str, int]:
    """Return the hook point and the position that all the probes read."""
    sites = {(each.hook_point, fitted_position(each, "evaluate")) for each in probes}
    if len(sites) > 1:
        raise KappaLensError(
            "evaluate needs probes that share one hook point and position; call it once for each."
        )
    return sites.pop() if sites else ("resid_post", -1)


def _only(edits: Sequence[str] | None, parts: dict[str, Probes | Edit]) -> dict[str, Probes | Edit]:
    """Keep the probes, and those edits that are named."""
    known = [name for name, part in parts.items() if isinstance(part, Edit)]
    if edits is None:
        return parts
    wanted = [edits] if isinstance(edits, str | Edit | Mapping) else list(edits)
    if unknown := [name for name in wanted if name not in known]:
        raise KappaLensError(
            f"There is no edit named {unknown[0]!r}; choose among {known}, or pass edits of your "
            "own as the second argument."
        )
    return {name: part for name, part in parts.items() if name in wanted or name not in known}


def _named(fitted: Any) -> dict[str, Probes | Edit]:
    """Turn whatever `evaluate` was given into probes and edits by name."""
    if isinstance(fitted, Study):
        edits = {name: e for name, e in fitted.edits.items() if not isinstance(e, StoredEdit)}
        if stored := [name for name in fitted.edits if name not in edits]:
            warn(
                f"The study has only the data of the edits {stored}, so they are left out.", depth=2
            )
        return {KNOWLEDGE_PROBE.name: fitted.probes, **edits}
    if isinstance(fitted, Probes):
        return {KNOWLEDGE_PROBE.name: fitted}
    if isinstance(fitted, PortableKappa):
        return {PORTABLE_KAPPA.name: fitted}
    if isinstance(fitted, Edit):
        return {type(fitted).__name__.lower(): fitted}
    usable = isinstance(fitted, Mapping) and "base" not in fitted
    if usable and all(isinstance(part, Probes | Edit) for part in fitted.values()):
        return dict(fitted)
    raise KappaLensError(
        "Pass a Study, Probes, an edit, or a dict of probes and edits with names other than 'base'."
    )
