"""The verdicts, on made-up scores."""

from dataclasses import replace

import pytest
import torch

import kappa_lens as kl
from kappa_lens.probing.kinds import KnowledgeProbe
from kappa_lens.study.harm.robustness import Robustness
from kappa_lens.study.scores import Scores
from kappa_lens.study.verdict.answers import Case, verdict
from kappa_lens.study.verdict.decomposition import GapDecomposition

COUNT = 400
USUAL = {"base": 0.3, "knowledge_probe": 0.9, "kappa": 0.9, "cyclic": 0.3}
CONTROLS = ["choices_only", "untrained_model", "model_plus_shortcut", "shortcut", "cloze"]
CONTROLS += ["longest_option"]


def judged(texts=COUNT, edited=("kappa",), **accuracies):
    """The verdict on methods with those accuracies. Controls are at chance unless named."""
    answers = torch.arange(COUNT) % 4
    questions = [kl.Question(f"Q{n % texts}", list("wxyz"), n % 4, id=n) for n in range(COUNT)]
    rows = replace(
        kl.Activations.from_tensors(torch.zeros(COUNT, 1, 1), answers, torch.zeros(COUNT, 4)),
        prompts=[kl.Prompt(question, 0, [0, 1, 2, 3], (), (), "") for question in questions],
        origin={"model": "made up"},
    )
    given = USUAL | dict.fromkeys([*CONTROLS, "other_format_blind"], 0.25) | accuracies
    given["other_format"] = given["cloze"]
    rank = torch.arange(COUNT) % texts / texts  # so that repeated texts are right together
    logits = {name: torch.eye(4)[(answers + (rank >= share)) % 4] for name, share in given.items()}
    scores, case = Scores.of(rows, logits, 0), Case(KnowledgeProbe, "kappa", edited, ["cyclic"])
    account = GapDecomposition(scores, KnowledgeProbe, "cloze")
    found = verdict(scores, case, Robustness(), account)["answers"]
    return {item["key"]: item["answer"] for item in found}, account.record()


@pytest.mark.parametrize(
    ("accuracies", "answer", "said_held_taught"),
    [
        ({"cloze": 0.8}, "yes", (0.5, 0.1, 0)),
        ({"cloze": 0.45}, "partly", (0.15, 0.45, 0)),
        ({"cloze": 0.45, "untrained_model": 0.6}, "partly", (0.15, 0.15, 0.3)),
        ({"label_free_probe": 0.8}, "yes", (0, 0.6, 0)),
        ({"untrained_model": 0.9}, "no", (0, 0, 0.6)),
        ({"model_plus_shortcut": 0.9}, "no", (0, 0, 0.6)),
        ({}, "unclear", (0, 0.6, 0)),  # beating every control is not yet evidence
        ({"cloze": 0.8, "other_format_blind": 0.8}, "unclear", (0, 0.6, 0)),
        ({"cloze": 0.8, "texts": 5}, "unclear", (0, 0.6, 0)),
    ],
)
def test_only_a_witness_without_labels_shows_that_the_model_knew(
    accuracies, answer, said_held_taught
):
    answers, account = judged(**accuracies)
    assert list(answers)[-2:] == ["harm", "knew"]
    assert answers["knew"] == answer
    parts = account["said"], account["activations_only"], account["taught"]
    assert parts == pytest.approx(said_held_taught)
    assert sum(parts) == pytest.approx(account["gap"])


@pytest.mark.parametrize("rival", ["choices_only", "model_plus_shortcut", "cloze"])
def test_kappa_does_not_beat_the_cheaper_fixes_where_a_control_does_as_well(rival):
    assert judged()[0]["beats_baselines"] == "yes"
    assert judged(**{rival: 0.895})[0]["beats_baselines"] != "yes"


def test_without_a_clear_gap_nothing_is_closed_or_known():
    answers, _ = judged(knowledge_probe=0.305, cloze=0.6)
    assert answers["gap"] != "yes"
    assert not {"yes", "partly"} & set(answers.values())


@pytest.mark.parametrize(
    ("key", "accuracies", "expected"),
    [
        ("gap", {}, "yes"),
        ("gap", {"knowledge_probe": 0.305}, "no"),
        ("gap", {"knowledge_probe": 0.2}, "no"),
        ("gap", {"base": 0.1, "knowledge_probe": 0.26}, "unclear"),  # which is only chance
        ("needs_question", {}, "yes"),
        ("needs_question", {"choices_only": 0.6}, "partly"),
        ("needs_question", {"choices_only": 0.9}, "no"),
        ("needs_question", {"longest_option": 0.9}, "partly"),  # a shortcut that it does not take
        ("closed", {}, "yes"),
        ("closed", {"kappa": 0.6}, "partly"),
        ("closed", {"kappa": 0.305}, "no"),
        ("closed", {"edited": ()}, "no"),
        ("beats_baselines", {}, "yes"),
        ("beats_baselines", {"cyclic": 0.95}, "no"),
        ("harm", {}, "not checked"),
    ],
)
def test_each_verdict_follows_its_rule(key, accuracies, expected):
    assert judged(**accuracies)[0][key] == expected
