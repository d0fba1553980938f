"""How validation weighs the reader against the model, on planted scores."""

from dataclasses import replace

import pytest
import tiny
import torch
from sklearn.linear_model import LogisticRegression

import kappa_lens as kl
from kappa_lens.data.prompter import Prompter
from kappa_lens.probing.fit_site import FitSite
from kappa_lens.study.portable.option_reader import OptionTokens, fit_reader
from kappa_lens.study.portable.weighing import GENERAL, weighed
from kappa_lens.utils.disk.activation_store import ActivationStore

PROMPTER = Prompter(tiny.tokenizer(), kl.PromptFormat(), tiny.CONTEXT, True, finds_options=True)
USUAL, NEGATED = "Which is item {}?", "Which is NOT item {}?"
WORDS, NUMBERS, UNSURE = ["this", "that"], ["5", "6"], ["this", "that", "Cannot tell"]


def planted(*parts, seed=0):
    """Each part is a text, its options, and the reader's and the model's lead for the right one."""
    generator = torch.Generator().manual_seed(seed)
    prompts, residuals, logits = [], [], []
    for text, options, reader, model in parts:
        for n in range(120):
            question = kl.Question(text.format(len(prompts)), options, n % len(options))
            prompts.append(PROMPTER.prompt(question))
            right = torch.eye(3)[question.answer]
            residuals.append(torch.randn(1, 3, 2, tiny.WIDTH, generator=generator))
            residuals[-1][0, :, 1, 0] += reader * right
            logits.append(torch.randn(3, generator=generator) + model * right)
            logits[-1][len(options) :] = -torch.inf
    return OptionTokens(
        prompts, [2], ActivationStore.of(torch.stack(residuals)), torch.stack(logits)
    )


@pytest.fixture(scope="module")
def edit(portable):
    first = torch.eye(tiny.WIDTH)[0]
    return replace(portable, read_layer=2, reader=0 * first, next_reader=first)


def test_the_reader_finds_what_was_planted_at_the_next_token():
    train, validation = (planted(*[(USUAL, WORDS, 3, 0)] * 3, seed=seed) for seed in (0, 1))
    reader = fit_reader([train], [validation], FitSite())
    assert reader.vectors[1, 0] > 0.8 * reader.vectors.norm()


def test_the_weights_are_logistic_regressions(edit):
    rows = planted((USUAL, WORDS, 2, 1), (USUAL, WORDS, 2, 1))
    found = weighed(edit, {GENERAL: rows})
    both = torch.stack([rows.residuals.layer(0)[:, :2, 1, 0], rows.option_logits[:, :2]], -1)
    referee = LogisticRegression(fit_intercept=False, tol=1e-9)
    referee.fit(both.diff(dim=1)[:, 0], rows.answers, [1 / len(rows) / 1e-3] * len(rows))
    assert [found.alpha, found.model_weight] == pytest.approx(referee.coef_[0].tolist(), abs=0.01)
    assert found.validation[GENERAL]["gain_low"] > 0
    assert "validation gain on the general set: +" in repr(found)
    assert "95% interval" in repr(found)


def test_a_model_that_knows_better_is_left_alone(edit):
    assert not weighed(edit, {GENERAL: planted((USUAL, WORDS, 1, 6))}).layers


def test_a_set_that_misleads_the_model_does_not_silence_it_on_others(edit):
    own, general = planted((USUAL, WORDS, 4, -3)), planted((USUAL, WORDS, 2, 1), seed=1)
    assert weighed(edit, {"own": own}).model_weight == 0
    found = weighed(edit, {"own": own, GENERAL: general})
    assert found.model_weight == weighed(edit, {GENERAL: general}).model_weight > 0.5
    assert found.validation["own"]["gain_low"] > 0


def test_a_gain_on_one_set_may_not_cost_another(edit):
    own, general = planted((USUAL, WORDS, 6, -2)), planted((USUAL, WORDS, 0, 3), seed=1)
    assert weighed(edit, {"own": own}).layers
    assert not weighed(edit, {"own": own, GENERAL: general}).layers


@pytest.mark.parametrize(("lead", "avoided"), [(-3, True), (3, False)])
@pytest.mark.parametrize(
    ("kind", "text", "options"), [("negated", NEGATED, WORDS), ("numeric", USUAL, NUMBERS)]
)
def test_it_avoids_the_kinds_on_which_it_loses(edit, kind, text, options, lead, avoided):
    rows = planted(*[(USUAL, WORDS, 3, 0)] * 4, (text, options, lead, 0.5))
    found = weighed(edit, {GENERAL: rows})
    assert found.layers
    assert (kind in found.avoids) == avoided


def test_only_the_users_questions_let_it_overrule_cannot_tell(edit):
    rows = planted((USUAL, UNSURE, 3, 0))
    assert "cannot tell" in weighed(edit, {GENERAL: rows}).avoids
    assert "cannot tell" not in weighed(edit, {"own": rows}).avoids
