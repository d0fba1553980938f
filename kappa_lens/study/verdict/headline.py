"""Put a study's finding in a few sentences."""

from kappa_lens.maths.options import agreement
from kappa_lens.probing.kinds import KnowledgeProbe, OptionProbe
from kappa_lens.study.catalogue import title_of
from kappa_lens.study.controls.asking import Cloze
from kappa_lens.study.controls.probes import ChoicesOnly
from kappa_lens.study.methods import LABEL_FREE_KAPPA, LABEL_FREE_PROBE, PORTABLE_KAPPA
from kappa_lens.study.scores import BASE, Scores
from kappa_lens.study.verdict.phrases import no_better, subject


def describe_probe(scores: Scores, gap: str, needs_question: str, layer: int | None) -> str:
    """Set the knowledge probe against the model. `gap` and `needs_question` are its verdicts."""
    base, probe = scores.accuracy(BASE), scores.accuracy(KnowledgeProbe.name)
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


def describe_edit(scores: Scores, edit: str, is_edited: bool) -> str:
    title = title_of(edit)
    if not is_edited:
        return f"No edit helped on validation, so {title} makes none."
    if scores.overflows(edit):
        return f"Under {title} the model overflowed, so it has no score."
    gain = scores.gain(edit)
    if gain.low > 0:
        effect = "raises its accuracy to"
    elif gain.high < 0:
        effect = "lowers its accuracy to"
    else:
        effect = "brings no clear gain, at"
    finding = f"{subject(edit)} {effect} {scores.accuracy(edit):.0%}"
    if gain.low > 0 and (guess := scores.unbeaten_guess(edit)):
        return f"{finding} ({gain.in_points()}), which is {no_better(scores, guess)}."
    return f"{finding} ({gain.in_points()})."


def describe_portable(scores: Scores, is_edited: bool) -> str:
    finding = f"A probe at each option gets {scores.accuracy(OptionProbe.name):.0%}"
    for blind in scores.among([ChoicesOnly.name_for(OptionProbe)]):
        finding += f" ({scores.accuracy(blind):.0%} without the question)"
    return f"{finding}. {describe_edit(scores, PORTABLE_KAPPA.name, is_edited)}"


def describe_cloze(scores: Scores) -> str:
    return f"Scored by each option's text, the model gets {scores.accuracy(Cloze.name):.0%}."


def without_answers(scores: Scores) -> str:
    probe = scores.logits.get(LABEL_FREE_PROBE.name, scores.logits[KnowledgeProbe.name])
    before = agreement(scores.logits[BASE], probe)
    after = agreement(scores.logits[LABEL_FREE_KAPPA.name], probe)
    return (
        f"The model agrees with a label-free probe on {before:.0%} of held-out prompts, and with "
        f"its edit on {after:.0%}. Without answers, nobody can tell whether that probe is right."
    )
