"""Put a study's finding in two sentences. They follow the verdicts, so they cannot differ."""

from collections.abc import Mapping

from kappa_lens.maths.options import agreement
from kappa_lens.probing.kinds import KnowledgeProbe
from kappa_lens.study.methods import LABEL_FREE_PROBE
from kappa_lens.study.scores import BASE, Scores
from kappa_lens.study.verdict.case import Case
from kappa_lens.study.verdict.phrases import Answer, no_better, no_edit, overflowed, subject


def headline(scores: Scores, case: Case, answers: Mapping[str, Answer]) -> str:
    """Return a sentence on the judged probe, and one on the edit that passes its answer on."""
    verdicts = {key: each.answer for key, each in answers.items()}
    return f"{_describe_probe(scores, case, verdicts)} {_describe_edit(scores, case, verdicts)}"


def headline_without_answers(scores: Scores, case: Case) -> str:
    probe = scores.logits.get(LABEL_FREE_PROBE.name, scores.logits[KnowledgeProbe.name])
    finding = (
        f"Without answers nobody can tell whether the label-free probe is right, but the model "
        f"agrees with it on {agreement(scores.logits[BASE], probe):.1%} of held-out prompts."
    )
    if case.edit not in case.edited:
        return f"{finding} {no_edit(case.edit)}"
    if scores.overflows(case.edit):
        return f"{finding} {overflowed(case.edit)}"
    after = agreement(scores.logits[case.edit], probe)
    return f"{finding} {subject(case.edit)} brings that to {after:.1%}."


def _describe_probe(scores: Scores, case: Case, verdicts: Mapping[str, str]) -> str:
    model = scores.rows.origin["model"].rstrip("/").rpartition("/")[2]
    where = "" if case.layer is None else f" at layer {case.layer}"
    finding = (
        f"{model} answers {scores.accuracy(BASE):.1%} of held-out prompts correctly, and "
        f"{case.probe.title}{where} gets {scores.accuracy(case.probe.name):.1%}"
    )
    if verdicts["gap"] == "no":
        return f"{finding}, which shows no gap."
    if verdicts["gap"] == "unclear":
        return f"{finding}, which shows no clear gap."
    if verdicts["needs_question"] == "no":
        return f"{finding}, but the options alone give as much."
    if verdicts["knew"] == "no":
        return f"{finding}, but the labels alone teach about as much."
    if verdicts["needs_question"] == "partly":
        return f"{finding}, though the options alone give some answers away."
    return f"{finding}."


def _describe_edit(scores: Scores, case: Case, verdicts: Mapping[str, str]) -> str:
    edit = case.judged_edit
    if edit not in case.edited:
        return no_edit(edit)
    if scores.overflows(edit):
        return overflowed(edit)

    gain = scores.gain(edit)
    score = f"{scores.accuracy(edit):.1%} ({gain.in_points()})"
    if gain.high < 0:
        return f"{subject(edit)} lowers the model's accuracy to {score}."
    if gain.low <= 0:
        return f"{subject(edit)} brings no clear gain, at {score}."

    finding = f"{subject(edit)} raises the model's accuracy to {score}"
    if guess := scores.unbeaten_guess(edit):
        return f"{finding}, which is {no_better(scores, guess)}."
    if verdicts["gap"] != "yes":
        return f"{finding}, though the probe shows no gap that would explain it."
    if verdicts["beats_baselines"] in ("no", "unclear"):
        return f"{finding}, but does not clearly beat the cheaper fixes."
    return f"{finding}."
