"""`kappa-lens run`."""

from dataclasses import field, fields, make_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from kappa_lens.cli.flags import DEMO_MODEL, ModelFlags, PromptFlags, ReadingFlags
from kappa_lens.study.config import StudyConfig
from kappa_lens.utils.errors import KappaLensError

# The prompt has flags of its own, and a method is Python code.
_NOT_FLAGS = ("prompt_format", "methods")
# The settings that are typed with commas between their items, and each one's kind of item.
_LISTS = {
    **dict.fromkeys(("baselines", "skip", "extras"), str),
    **{"first_layers": int, "alphas": float, "betas": float},
}


def _study_flags() -> type:
    """Make a flag of each field of `StudyConfig`, with its default and its description."""
    flags = []
    for setting in fields(StudyConfig):
        kind: Any = setting.type
        default = setting.default
        if setting.name in _NOT_FLAGS:
            continue
        if setting.name in _LISTS:
            kind, default = str | None, None
        elif setting.name == "seeds":
            kind = int | None
        elif default is False:
            kind = Annotated[bool, Parameter(negative=())]
        flags.append((setting.name, kind, field(default=default)))
    namespace = {"__doc__": StudyConfig.__doc__, "__module__": __name__}
    made = make_dataclass("StudyFlags", flags, namespace=namespace, frozen=True, kw_only=True)
    return Parameter(name="*", group="The study")(made)


StudyFlags: Any = _study_flags()
_NO_FLAGS = StudyFlags()


def run(
    data: str = "demo",
    *,
    model: str = DEMO_MODEL,
    out: Path = Path("kappa-results"),
    limit: int | None = None,
    study: StudyFlags = _NO_FLAGS,
    loading: ModelFlags = ModelFlags(),
    prompt: PromptFlags = PromptFlags(),
    reading: ReadingFlags = ReadingFlags(),
) -> None:
    """Measure the gap, close it with KAPPA, and write a report. With no flags, run the demo.

    A list is typed with commas, as in `--alphas 1,3,10`. `--baselines` also takes all or none.

    Args:
        data: A file, a folder, a benchmark's name, hf:NAME[:CONFIG], demo or general.
        model: A Hugging Face model's name, or a folder.
        out: Where report.html, the result files and the edits go.
        limit: Keep this many questions, sampled in proportion to the splits.
    """
    from kappa_lens.report.folder import check_writable
    from kappa_lens.report.saved_edits import FILES, edit_to_use

    config = _config_of(study)
    out = out.expanduser()
    check_writable(out)
    reading = replace(reading, allow_unanswered=reading.allow_unanswered or config.label_free)
    questions = reading.load(data, limit=limit, seed=config.seed)
    config = replace(config, prompt_format=prompt.format(questions, config.seed))

    from kappa_lens.study.run import check_study, run_study

    check_study(questions, config)  # before the model loads
    first_results = partial(_write_first_results, out)
    result = run_study(loading.load(model), questions, first_results=first_results, **vars(config))
    try:  # files first, since a closed pipe stops printing; the table even if writing fails
        result.write_report(out)
    finally:
        print(result)
    print(f"\nReport: {out / 'report.html'}")
    if to_use := edit_to_use(result.results):
        print(f"Edit to use: {out / FILES[to_use]}")


def _write_first_results(out: Path, study: Any) -> None:
    from kappa_lens.utils import processes
    from kappa_lens.utils.text import say

    try:
        study.write_report(out)
    except KappaLensError as error:  # the study goes on, since its own write may yet succeed
        say(f"The first results were not written. {error}")
        return
    if processes.rank() == 0:
        say(f"The first results are in {out / 'report.html'}.")


def _config_of(flags: Any) -> StudyConfig:
    settings = {name: value for name, value in vars(flags).items() if value is not None}
    for name in settings.keys() & _LISTS:
        settings[name] = _items(name, settings[name])
    if settings.get("baselines") == ["all"]:
        del settings["baselines"]
    elif settings.get("baselines") == ["none"]:
        settings["baselines"] = []
    return StudyConfig(**settings)


def _items(name: str, text: str) -> list[Any]:
    try:
        return [_LISTS[name](item.strip()) for item in text.split(",") if item.strip()]
    except ValueError:
        raise KappaLensError(
            f"--{name.replace('_', '-')} is {text!r}; give numbers with commas between them, such "
            "as 1,3."
        ) from None
