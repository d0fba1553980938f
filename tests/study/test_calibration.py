"""Many studies of a linear stand-in for a model, where the truth is known."""

from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import kappa_lens as kl
from kappa_lens.edits.kappa import paper_first_layer
from kappa_lens.engine import Outcome
from kappa_lens.probing.kinds import KnowledgeProbe
from kappa_lens.study.data import StudyData
from kappa_lens.study.fold import joined
from kappa_lens.study.harm.robustness import Robustness
from kappa_lens.study.methods import KAPPA, KNOWLEDGE_PROBE, UNEDITED, kappa_method
from kappa_lens.study.runner import StudyRunner
from kappa_lens.study.scores import Result
from kappa_lens.study.selection import choose
from kappa_lens.study.verdict.answers import Case, verdict

N_QUESTIONS, N_OPTIONS, FEATURES = 150, 4, 3
READOUT = torch.eye(N_OPTIONS * FEATURES)[:, 1::FEATURES]
DESIGNS = {
    "rotations": {},
    "folds": {"folds": 3},
    "the paper's orders": {"protocol": "paper"},
    "unrotated": {"prompt_format": kl.PromptFormat(orders=1)},
    "unrotated folds": {"prompt_format": kl.PromptFormat(orders=1), "folds": 3},
}


class LinearEngine:
    """Its residual lists the shown options' features. Only `signal` marks the right option."""

    model, progress = SimpleNamespace(n_layers=1), False

    def __init__(self, data, seed, signal):
        generator = torch.Generator().manual_seed(seed)
        features = torch.randn(N_QUESTIONS, N_OPTIONS, FEATURES, generator=generator)
        features[torch.arange(N_QUESTIONS), [q.answer for q in data.questions], 0] += signal
        self.all_prompts = [
            kl.Prompt(question, rotation, list(order), (), (), "")
            for question in data.questions
            for rotation, order in enumerate(data.prompt_format._orders(question))
        ]
        self.row_of = {id(prompt): row for row, prompt in enumerate(self.all_prompts)}
        ids = torch.tensor([int(prompt.question.id) for prompt in self.all_prompts])
        orders = torch.tensor([prompt.order for prompt in self.all_prompts])
        residuals = features[ids[:, None], orders].flatten(1)
        answers = [prompt.answer for prompt in self.all_prompts]
        rows = kl.Activations.from_tensors(
            residuals[:, None], answers, residuals @ READOUT, groups=ids
        )
        self.rows = replace(rows, prompts=self.all_prompts, origin={"model": "linear"})

    def prompts(self, questions):
        return self.all_prompts

    def prepare(self, prompts, expected, option_layers):
        pass

    def collect(self, prompts):
        return self.rows.select([self.row_of[id(prompt)] for prompt in prompts])

    def steer(self, prompts, edits, description, **_):
        rows, outcomes = self.collect(prompts), []
        seen, ones = rows.residuals, torch.ones(len(rows))
        for edit in edits:
            shift = edit.shift(0, seen, rows.n_options, {}) if edit.layers else 0 * seen
            logits = (seen + shift)[:, 0] @ READOUT
            outcomes.append(Outcome(logits, rows.option_logits, ones, ones > 0, shift.norm(dim=-1)))
        return outcomes


def linear_study(design, seed, signal):
    """In the file the right answer comes first in half of the questions, and else anywhere."""
    generator = torch.Generator().manual_seed(seed + 10**6)
    keys = torch.randint(-N_OPTIONS, N_OPTIONS, (N_QUESTIONS,), generator=generator).clamp(min=0)
    questions = [kl.Question(f"Q{i}", list("wxyz"), key) for i, key in enumerate(keys.tolist())]
    config = kl.StudyConfig(seed=seed, recipe="default", portable=False, **DESIGNS[design])
    data = StudyData.of(questions, config)
    methods = [UNEDITED, KNOWLEDGE_PROBE, KAPPA, kappa_method(1)]
    runner = StudyRunner(LinearEngine(data, seed, signal), config, data, methods)
    folds = [runner.fold(splits) for splits in data.folds]
    edited = {"kappa" for fold in folds if fold.edits["kappa"].layers}
    found = verdict(joined(folds), Case(KnowledgeProbe, "kappa", edited), Robustness())
    return {answer["key"]: answer["answer"] for answer in found["answers"]}


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_noise_shows_a_gap_or_a_gain_in_at_most_one_study_in_twenty(design):
    verdicts = [linear_study(design, seed, signal=0) for seed in range(100)]
    assert sum(found["closed"] in ("yes", "partly") for found in verdicts) <= 5
    assert sum(found["gap"] == "yes" for found in verdicts) <= 5


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_the_same_studies_find_and_close_a_planted_gap(design):
    verdicts = [linear_study(design, seed, signal=5) for seed in range(3)]
    assert {(found["gap"], found["closed"]) for found in verdicts} == {("yes", "yes")}


def trial(right, size, mass=0.9, top=1.0):
    correct, ones = (torch.arange(200) < right).double(), torch.ones(200)
    logits, is_option = torch.zeros(200, 2), torch.arange(200) < 200 * top
    outcome = Outcome(logits, logits, mass * ones, is_option, size * ones[:, None])
    return Result(correct, logits, outcome=outcome)


def test_selection_prefers_the_smallest_edit_within_noise_that_stays_on_the_options():
    base, weak, best = trial(60, 0), trial(100, 0.1), trial(150, 2)
    near = replace(trial(148, 0.5), correct=trial(148, 0).correct.roll(20))
    off_mass, off_top = trial(190, 1, mass=0.2), trial(190, 1, top=0.5)
    assert choose([base, weak, best, near, off_mass, off_top], base, range(200)) is near
    assert choose([base, trial(60, 1), off_top], base, range(200)) is base
    assert choose([trial(190, 3, mass=0), off_mass], base, range(200)) is off_mass


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [([0.9, 0.9, 0.9, 0.8, 0.9], (1, True)), ([0.9, 0.8, 0.9, 0.8, 0.9], (3, False))],
)
def test_the_papers_layer_rule(probes, prediction, expected):
    accuracies = {
        "knowledge_accuracy": [0.3, 0.4, 0.5, 0.9, 0.8],
        "prediction_accuracy": prediction,
    }
    assert paper_first_layer(replace(probes, validation=pd.DataFrame(accuracies)), 2) == expected
