"""Say which of a study's edits to use, and how. Backticks mark names and files."""

from kappa_lens.report import formats
from kappa_lens.report.captions import Captions
from kappa_lens.report.saved_edits import (
    FILES,
    PORTABLE,
    Results,
    edit_to_use,
    empty_edits,
    methods_by_name,
    saved_edits,
    unmade_edits,
)


def advice(results: Results, captions: Captions) -> list[str]:
    """Return a paragraph on the edit to use, and one on any other that has a file."""
    saved, to_use = saved_edits(results), edit_to_use(results)
    titles = {name: captions.methods[name].heading for name in saved}
    others = [_describe_other(results, name, titles[name]) for name in saved if name != to_use]
    if to_use is None:
        return [" ".join(["There is no edit to use.", *others])] if saved else []
    sentences = [
        f"{titles[to_use]} is `study.edit`, and its file is `{FILES[to_use]}`.",
        _describe_score(results, to_use),
        _describe_scope(to_use),
        _describe_harm(results, to_use),
    ]
    return [" ".join(filter(None, sentences)), *others]


def applying_code(results: Results) -> str | None:
    """Return the lines of Python that apply the edit to use, if there is one."""
    to_use = edit_to_use(results)
    if to_use is None:
        return None
    model = repr(results["model"])
    if revision := (results.get("origin") or {}).get("revision"):
        model += f", revision={revision!r}"
    prompt = "a question and its options" if to_use == PORTABLE else "like the one under Set-up"
    lines = [
        "import kappa_lens as kl",
        f"model = kl.load_model({model})",
        f"with kl.load_edit({FILES[to_use]!r}).applied(model):",
        f"    print(model.generate(prompt, 1, do_sample=False))  # prompt: {prompt}",
    ]
    return "\n".join(lines)


def _describe_score(results: Results, name: str) -> str:
    method, folds = methods_by_name(results)[name], results.get("folds")
    saved = f"It comes from the first of {folds} folds. " if folds else ""
    if not formats.interval(method):
        return saved.strip()
    edit = "each fold's own edit" if folds else "it"
    score = (
        f"{saved}With {edit} the model scores {formats.percent(method['accuracy'])} "
        f"({formats.gain(method)} points {formats.interval(method)})"
    )
    if method["gain_high"] < 0:
        return f"{score}, which is worse than without, although validation chose it."
    if method["gain_low"] <= 0:
        return f"{score}, which is no clear gain."
    return f"{score}."


def _describe_scope(name: str) -> str:
    if name == PORTABLE:
        return "It finds a question's options itself, and only chooses among their labels."
    return "It holds only in prompts like the study's, so do not leave it on."


def _describe_harm(results: Results, name: str) -> str:
    for item in (results.get("verdict") or {}).get("answers") or []:
        if (item["key"], item.get("edit"), item["answer"]) == ("harm", name, "yes"):
            return "The checks found that it harms other prompts or text."
    return ""


def _describe_other(results: Results, name: str, title: str) -> str:
    file = f"`{FILES[name]}`"
    if name in unmade_edits(results):
        return f"{title} made no edit, so {file} is empty."
    if name in empty_edits(results):
        return f"{title} made no edit in the first fold, whose edits are saved, so {file} is empty."
    if name == PORTABLE:
        return f"{title}, which saw the answer key, is in {file}."
    return f"{title}, the paper's edit, is `study.kappa` and {file}. {_describe_scope(name)}"
