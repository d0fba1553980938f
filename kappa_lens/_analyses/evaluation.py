"""Score frozen probes and edits under a user's hooks, or on other questions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from kappa_lens._activations import Activations
from kappa_lens._edits import Edit
from kappa_lens._engine.engine import Engine
from kappa_lens._engine.model import Hook, describe
from kappa_lens._errors import KappaLensError, warn
from kappa_lens._maths.options import Logits
from kappa_lens._measures import about_slots
from kappa_lens._origin import about_options, about_overlap, require_same_stream, select_split
from kappa_lens._portable import PortableKappa
from kappa_lens._probes import Probes, fitted_position, read_knowledge
from kappa_lens._prompts import PromptFormat, fitted_format, questions_of, shown_as_examples
from kappa_lens._questions.checks import some_of
from kappa_lens._questions.question import Question
from kappa_lens._resources.budget import DEFAULT_MEMORY
from kappa_lens._study.cautions import about_finding, about_overflow
from kappa_lens._study.result import Study
from kappa_lens._study.scores import Scores


def evaluate(
    model: Any,
    fitted: Study | Probes | Edit | Mapping[str, Probes | Edit],
    questions: Iterable[Question] | None = None,
    *,
    split: str | None = "test",
    prompt_format: PromptFormat | None = None,
    fwd_hooks: Sequence[Hook] = (),
    seed: int = 0,
    cache: bool = True,
    memory: float = DEFAULT_MEMORY,
    progress: bool = True,
) -> pd.DataFrame:
    """One row for the model, each knowledge probe (at its best layer) and each edit. No refitting.

    `accuracy` is measured under `fwd_hooks`, and `difference` is its paired difference from the
    run without them; `gain` is over the model under the same hooks. Both have 95% intervals.
    The questions are by default the study's own test split. Of those that you pass, any that were
    fitted or tuned on are left out, unless `split` is None.
    """
    parts = _named(fitted)
    origins = [part.origin for part in parts.values()]
    if questions is not None:
        chosen = select_split(questions, split, origins)
    elif isinstance(fitted, Study):
        chosen = select_split(questions_of(fitted.activations.prompts), split, [])
        warn(*about_overlap(chosen if split == "test" else [], origins))
    else:
        raise KappaLensError("Only a Study brings its own questions; pass questions too.")
    if unknown := sum(question.answer is None for question in chosen):
        raise KappaLensError(f"{unknown} questions have no answer; evaluate needs the answer key.")
    prompt_format = prompt_format or fitted_format(parts.values())
    if shown := shown_as_examples(prompt_format, chosen):
        warn(f"The prompt's examples give away the answer to {some_of(shown)}.")
    probes = {name: part for name, part in parts.items() if isinstance(part, Probes)}
    edits = {name: part for name, part in parts.items() if isinstance(part, Edit)}
    points = {(part.hook_point, fitted_position(part, "evaluate")) for part in probes.values()}
    if len(points) > 1:
        raise KappaLensError(
            "evaluate needs probes that share one hook point and position; call it once for each."
        )
    hook_point, position = points.pop() if points else ("resid_post", -1)
    has_option_probe = isinstance(fitted, Study) and fitted.probes.option is not None
    reads_options = has_option_probe or any(isinstance(e, PortableKappa) for e in edits.values())
    for origin in origins:
        require_same_stream(origin, describe(model))

    def run(hooks: Sequence[Hook]) -> tuple[Activations, dict[str, Logits]]:
        engine = Engine(
            model,
            prompt_format,
            fwd_hooks=hooks,
            hook_point=hook_point,
            position=position,
            options=reads_options,
            fast=not fwd_hooks,  # hooks take the plain path, so the run without them must too
            cache=cache,
            memory=memory,
            progress=progress,
        )
        prompts = engine.prompts(chosen)
        outcomes = engine.steer(prompts, list(edits.values()), "Evaluating")
        rows = engine.collect(prompts, "Evaluating")
        read = {name: read_knowledge(part, rows) for name, part in probes.items()}
        edited = {name: o.option_logits for name, o in zip(edits, outcomes, strict=True)}
        logits = {"base": rows.option_logits} | read | edited
        if has_option_probe:
            logits["option_probe"] = probes["knowledge_probe"].read_options(rows)
        return rows, logits

    rows, logits = run(fwd_hooks)
    unhooked = run([])[1] if fwd_hooks else logits
    twins: dict[Any, Logits] = {(name, "unhooked"): values for name, values in unhooked.items()}
    scores = Scores(rows, logits | twins, seed, reference=next(iter(probes), "base"))
    warn(*about_options(int(rows.n_options.max()), origins), *about_slots(rows))
    warn(*about_overflow(scores, logits))
    for edit in edits.values():
        if isinstance(edit, PortableKappa):
            warn(*about_finding(edit._locator, rows.prompts))
    return pd.DataFrame(
        {"name": name, "questions": len(chosen), "accuracy": scores.accuracy(name)}
        | {"unhooked_accuracy": scores.accuracy((name, "unhooked"))}
        | scores.gain(name, (name, "unhooked")).columns("difference")
        | scores.gain(name).columns()
        | (scores.closeness(name) if probes else {})
        for name in logits
    )


def _named(fitted: Any) -> dict[str, Probes | Edit]:
    if isinstance(fitted, Study):
        return {"knowledge_probe": fitted.probes, **fitted.edits}
    if isinstance(fitted, Probes):
        return {"knowledge_probe": fitted}
    if isinstance(fitted, PortableKappa):
        return {"kappa-portable": fitted}
    if isinstance(fitted, Edit):
        return {type(fitted).__name__.lower(): fitted}
    usable = isinstance(fitted, Mapping) and "base" not in fitted
    if usable and all(isinstance(part, Probes | Edit) for part in fitted.values()):
        return dict(fitted)
    raise KappaLensError(
        "Pass a Study, Probes, an edit, or a dict of probes and edits with names other than 'base'."
    )
