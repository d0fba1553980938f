"""Answer whether a probe shows a gap. The other verdicts build on this one."""

from kappa_lens.probing.kinds import Probe
from kappa_lens.study.scores import BASE, Scores
from kappa_lens.study.verdict.phrases import NEGLIGIBLE, Answer, above_guessing, subject


def judge_gap(scores: Scores, probe: type[Probe]) -> Answer:
    """Set a probe against the model. One that ties with it, or loses, shows no gap."""
    gain = scores.gain(probe.name)
    reason = (
        f"{subject(probe.name)} scores {scores.accuracy(probe.name):.1%} and the model "
        f"{scores.accuracy(BASE):.1%} ({gain.in_points()})."
    )
    answer = gain.is_positive(NEGLIGIBLE)
    if answer == "unclear" and gain.value <= 0:
        return Answer("no", f"{reason} More test questions could still show one.")
    return above_guessing(scores, probe.name, Answer(answer, reason))
