"""A study's finding in a few sentences."""

from kappa_lens.maths.options import agreement
from kappa_lens.study.scores import Control, Scores
from kappa_lens.study.verdict.phrases import TITLES, no_better, opening


def about_probe(scores: Scores, gap: str, needs_question: str, layer: int | None) -> str:
    """`gap` and `needs_question` are the knowledge probe's verdicts."""
    base, probe = map(scores.accuracy, ("base", "knowledge_probe"))
    model = scores.rows.origin["model"].rstrip("/").rpartition("/")[2]
    finding = (
        f"{model} answers {base:.0%} of held-out prompts correctly, and a linear probe "
        f"{'' if layer is None else f'at layer {layer} '}gets {probe:.0%}"
    )
    if gap != "yes":
        return f"{finding}, which shows no clear gap."
    if needs_question == "no":
        return f"{finding}, but the options alone give as much."
    if needs_question == "partly":
        return f"{finding}, though the options alone give some answers away."
    return f"{finding}."


def about_edit(scores: Scores, edit: str, is_edited: bool) -> str:
    title = TITLES[edit]
    if not is_edited:
        return f"No edit helped on validation, so {title} makes none."
    if scores.overflows(edit):
        return f"Under {title} the model overflowed, so it has no score."
    gain = scores.gain(edit)
    effect = "raises its accuracy to" if gain.low > 0 else "brings no clear gain, at"
    effect = "lowers its accuracy to" if gain.high < 0 else effect
    finding = f"{opening(title)} {effect} {scores.accuracy(edit):.0%}"
    if gain.low > 0 and (guess := scores.unbeaten_guess(edit)):
        return f"{finding} ({gain.in_points()}), which is {no_better(scores, guess)}."
    return f"{finding} ({gain.in_points()})."


def about_portable(scores: Scores, is_edited: bool) -> str:
    finding = f"A probe at each option gets {scores.accuracy('option_probe'):.0%}"
    for blind in scores.controls(["choices_only_option"]):
        finding += f" ({scores.accuracy(blind):.0%} without the question)"
    return f"{finding}. {about_edit(scores, 'kappa-portable', is_edited)}"


def about_cloze(scores: Scores) -> str:
    return f"Scored by each option's text, the model gets {scores.accuracy(Control('cloze')):.0%}."


def without_answers(scores: Scores) -> str:
    probe = scores.logits.get("label_free_probe", scores.logits["knowledge_probe"])
    before, after = (agreement(scores.logits[n], probe) for n in ("base", "kappa-label-free"))
    return (
        f"The model agrees with a label-free probe on {before:.0%} of held-out prompts, and with "
        f"its edit on {after:.0%}. Without answers, nobody can tell whether that probe is right."
    )
