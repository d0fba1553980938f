"""Interventions, and the sets of prompts whose batches they replay."""

from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

from kappa_lens.engine import Engine, Intervention
from kappa_lens.engine.batches.prefix_tree import PrefixTree
from kappa_lens.engine.fast_paths import Repeats
from kappa_lens.engine.replay import options

QUESTIONS = tiny.questions(3)
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def as_hook(intervention):
    def hook(activation, hook):
        tail = activation[:, -intervention.span :]
        tail[:] = intervention.function(tail.flatten(2)).view(tail.shape)

    return intervention.hook_name, hook


@pytest.mark.parametrize("fast", [True, False])
def test_each_copy_gets_its_own_interventions_in_order(model, fast):
    double = Intervention("blocks.1.hook_resid_post", 3, lambda tail: 2 * tail)
    roll = Intervention("blocks.1.hook_resid_post", 1, lambda tail: tail + tail.roll(1, -1) + 1)
    mute = Intervention("blocks.2.attn.hook_z", 2, torch.zeros_like)
    lists = [[double, roll], [roll, double], [mute], [double, mute]]

    def readout(batch):
        calls = [lists] if batch.max_copies(3) >= len(lists) else [[own] for own in lists]
        return {"logits": torch.cat(list(map(batch.replay, calls))).transpose(0, 1)}

    engine = Engine(model, fast=fast, progress=False)
    prompts = engine.prompts(QUESTIONS)
    found = engine.read(prompts, [], readout, "", spans=[3] * len(prompts))["logits"]
    for prompt, by_copy in zip(prompts, found, strict=True):
        expected = [tiny.last_logits(model, prompt.tokens, [*map(as_hook, own)]) for own in lists]
        assert_close(list(by_copy), expected, **CLOSE)
        assert not torch.allclose(expected[0], expected[1], **CLOSE)


def test_a_reading_sees_the_first_pass_before_a_change_and_the_replay_after(model):
    def readout(batch):
        seen = []
        names = [f"blocks.{layer}.hook_resid_post" for layer in range(3)]
        readings = [Intervention(name, 1, seen.append, only_reads=True) for name in names]
        batch.replay([[Intervention(names[1], 1, torch.neg), *readings]])
        first_pass = [batch.read_last(name) for name in names]
        return {"seen": torch.cat(seen, 1), "first": torch.cat(first_pass, 1)}

    engine = Engine(model, progress=False)
    prompts = engine.prompts(QUESTIONS)
    found = engine.read(prompts, [], readout, "", spans=[1] * len(prompts))
    assert found["seen"][:, 0].equal(found["first"][:, 0])
    assert found["seen"][:, 1].equal(-found["first"][:, 1])
    assert not torch.allclose(found["seen"][:, 2], found["first"][:, 2], atol=0.1)


def test_options_are_found_once_for_all_candidates(model, portable, monkeypatch):
    searched, search = [], options.question_at_end
    monkeypatch.setattr(options, "question_at_end", lambda *a: searched.append(a) or search(*a))
    engine = Engine(model, options=True, progress=False)
    prompts = engine.prompts(QUESTIONS)
    engine.steer(prompts, [replace(portable, alpha=alpha) for alpha in (1.0, 2.0, 3.0)], "")
    assert len(searched) == len(prompts)


def test_prompts_are_known_by_their_content(model, runs):
    engine = Engine(model, progress=False)
    whole = engine.collect(engine.prompts(QUESTIONS))
    runs.clear()
    part = engine.collect(engine.prompts(QUESTIONS[:1]))
    assert not runs
    assert part.residuals.equal(whole.residuals[: len(part)])


def test_known_prompts_may_be_repeated_or_mixed_with_new_ones(model, kappa):
    engine = Engine(model, progress=False)
    known, new = engine.prompts(QUESTIONS[:1]), engine.prompts(QUESTIONS[1:2])
    engine.collect(known)
    for prompts in ([*known, *new], [*known, *known]):
        (outcome,) = engine.steer(prompts, [kappa], "")
        for prompt, logits in zip(prompts, outcome.option_logits, strict=True):
            expected = tiny.option_logits(model, prompt, kappa)
            assert_close(logits[: len(expected)], expected, atol=2e-3, rtol=2e-3)


def test_a_prefix_tree_shares_only_common_beginnings():
    rows = [[5, 6, 7], [5, 8, 7], [5, 6], []]
    tree = PrefixTree(rows)
    assert [tree.tokens[path].tolist() for path in tree.paths] == rows
    assert [path.tolist() for path in tree.paths] == [[0, 1, 2], [0, 3, 4], [0, 1], []]
    repeats = Repeats.among(rows)
    assert repeats.nodes.tolist() == [[0, 1, 2], [0, 3, 4], [5, 0, 1], [5, 5, 5]]
    assert repeats.first_places.tolist() == [0, 1, 2, 4, 5, 6]
